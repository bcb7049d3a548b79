"""What a model has learned, drawn over the data. Reached as `model.plot`."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.errors import InputError
from kbfilter.data.batches import read_batch
from kbfilter.data.fitted import Fitted
from kbfilter.data.schema import Role
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.space import wrap
from kbfilter.filters.points.analogue import Analogues
from kbfilter.filters.points.lattice import Lattice
from kbfilter.filters.protocol import Forecaster
from kbfilter.plots.style import BLUE, GREY, axes_or_new, legend_above, plain

MOST_DATA, MOST_DRAWS = 3000, 500
CURVE_POINTS = 60
NEIGHBOURS = 0.08  # the share of the training states that stand for the other coordinates at a point of a curve


class ModelPlots:
    """The model's motion and sensor beside the data. Where it has learned well, the two match."""

    def __init__(self, fitted: Fitted) -> None:
        self._schema, self._filter = fitted.schema, fitted.sensing or fitted.ensemble.lead
        self._states = fitted.ensemble.region.states
        # Analogues move any state that they are given to the nearest training state.
        self._is_on_examples = isinstance(getattr(self._filter, "transition", None), Analogues)

    def motion(
        self,
        states: Any,
        controls: Any = None,
        state: str | int = 0,
        against: str | int | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Each step's change in one `state`, `against` where it started."""
        role, rng = self._schema.states, np.random.default_rng(0)
        runs = read_batch(states=states, controls=controls).runs
        paths = [role.read(run) for run in runs]
        before, after = np.concatenate([path[:-1] for path in paths]), np.concatenate([path[1:] for path in paths])
        drives = np.concatenate([self._schema.controls.read(run)[1:] for run in runs])
        rows = self._some(before)
        origins, drawn = np.stack([self._moved(before[row], drives[row], int(row), rng) for row in rows], 1)
        j = role.columns.position(state, "state")
        changes = [
            role.space.difference(end, start)[:, j] * role.space.scale[j]
            for start, end in ((before, after), (origins, drawn))
        ]
        return self._compared(
            ax, before, rows, j if against is None else against, *changes, "change in " + _label(role, j)
        )

    def sensor(
        self,
        states: Any = None,
        observations: Any = None,
        channel: str | int = 0,
        against: str | int = 0,
        ax: Axes | None = None,
    ) -> Axes:
        """The tuning curve of one `channel` `against` one state: the reading that the model expects, and its 90% band.

        Any `states` and `observations` are drawn under it. The other states are as they were in training near each
        point of the curve, so their effect widens the band.
        """
        if not (isinstance(self._filter, Forecaster) and self._filter.has_sensor):
            raise InputError("this rule has no model of the sensor to draw from")
        role, state_role = self._schema.observations, self._schema.states
        j, k = role.columns.position(channel, "channel"), state_role.columns.position(against, "against")
        ax = axes_or_new(ax, 5.5, 4)
        if states is not None or observations is not None:
            runs = read_batch(states=states, observations=observations).runs
            points, readings = (np.concatenate([part.read(run) for run in runs]) for part in (state_role, role))
            shown = scattered(len(points), MOST_DATA)
            data = state_role.space.restore(points)[shown, k], role.space.restore(readings)[shown, j]
            ax.plot(*data, ".", color=GREY, alpha=0.35, markersize=4, markeredgewidth=0, label="data")
        places = np.unique(self._states[:, k])
        is_curve = len(places) > CURVE_POINTS
        if is_curve:
            first, last = np.quantile(self._states[:, k], [0.002, 0.998])
            places = np.linspace(first, last, CURVE_POINTS)
        starts = [self._near(place, k) for place in places]
        levels = np.array([self._sensed(start, j) for start in starts])
        if is_curve and isinstance(getattr(self._filter, "transition", None), Lattice):  # it moves them onto its grid
            taken = np.array([self._filter.run(start, self._empty(1))[0].cloud.mean()[0, k] for start in starts])
            places = places + wrap(taken - places) if state_role.space.angles[k] else taken
        levels[1:][role.space.angles[j] & (abs(np.diff(levels[:, 0])) > np.pi)] = np.nan  # no line across the seam
        mean, low, high = levels.T * role.space.scale[j] + role.space.centre[j]
        if role.space.centre[j] == 0 and role.space.scale[j] == 1 and not role.space.angles[j]:
            mean, low = mean.clip(0), low.clip(0)  # counts, which alone are left unscaled
        along = places * state_role.space.scale[k] + state_role.space.centre[k]
        if is_curve:
            ax.fill_between(along, low, high, color=BLUE, alpha=0.2, linewidth=0, label="90% of readings")
        else:
            ax.vlines(along, low, high, color=BLUE, alpha=0.3, linewidth=12, label="90% of readings")
        ax.plot(along, mean, "-" if is_curve else "o", color=BLUE, linewidth=1.8, label="learned curve")
        if state_role.space.is_discrete[k]:
            ax.set_xticks(state_role.columns.codes(k), map(plain, state_role.columns.classes[k]))
        ax.set(xlabel=_label(state_role, k), ylabel=_label(role, j))
        legend_above(ax)
        return ax

    def _moved(self, state: Array, control: Array, row: int, rng: np.random.Generator) -> Array:
        """Where the filter takes the `state` to be, and one draw of where it goes next."""
        rows = replace(self._empty(2), controls=np.array([control, control]), numbers=np.array([row, row + 1]))
        cloud = self._filter.run(self._at(state), rows)[0].cloud
        points, weights = cloud[1:].atoms()
        origin = cloud[:1].mean()[0] if self._is_on_examples else state
        return np.array([origin, _draw(Belief(points[0], weights[0]), rng)])

    def _near(self, place: float, state: int) -> Any:
        """The filter, started with one `state` at `place` and the others as they were near it in training."""
        gaps = abs(self._states[:, state] - place)
        points = self._states[gaps <= np.quantile(gaps, NEIGHBOURS)]
        if not self._is_on_examples:
            points[:, state] = place
        return self._filter.start(Belief.even(points.T))

    def _sensed(self, start: Any, channel: int) -> Array:
        """The mean reading from there, and the ends of its central 90%."""
        assert isinstance(self._filter, Forecaster)
        draws = next(self._filter.observe(start, self._empty(1), 0))
        readings, weights = draws.points[channel].astype(float), draws.weights.clip(0).astype(float)
        if np.isnan(readings).any():
            raise InputError(f"the model of the sensor leaves out {self._schema.observations.columns.names[channel]}")
        if self._schema.observations.space.angles[channel]:
            mean = np.angle(np.exp(1j * readings) @ weights)
            readings = mean + wrap(readings - mean)
        else:
            mean = np.average(readings, weights=weights)
        return np.array([mean, *np.quantile(readings, [0.05, 0.95], weights=weights, method="inverted_cdf")])

    def _at(self, state: Array) -> Any:
        return self._filter.start(Belief.even(state[:, None]))

    def _empty(self, count: int) -> Rows:
        widths = self._schema.observations.space.size, self._schema.controls.space.size
        return Rows.empty(count, *widths)

    @staticmethod
    def _some(points: Array) -> Array:
        known = np.flatnonzero(np.isfinite(points).all(1))
        return np.asarray(known[scattered(len(known), MOST_DRAWS)])

    def _compared(self, ax: Axes | None, points: Array, rows: Array, against: str | int, *rest: Any) -> Axes:
        (data, drawn, label), role, ax = rest, self._schema.states, axes_or_new(ax, 5.5, 4)
        k, shown = role.columns.position(against, "against"), scattered(len(points), MOST_DATA)
        along = role.space.restore(points)[:, k]
        ax.plot(along[shown], data[shown], ".", color=GREY, alpha=0.35, markersize=4, label="data")
        ax.plot(along[rows], drawn, "+", color=BLUE, markersize=4, label="drawn from the model")
        ax.set(xlabel=_label(role, k), ylabel=label)
        legend_above(ax)
        return ax


def _draw(belief: Belief, rng: np.random.Generator) -> Array:
    chances = belief.weights.clip(0).astype(float)
    return np.asarray(belief.points[:, rng.choice(len(chances), p=chances / chances.sum())])


def _label(role: Role, j: int) -> str:
    return plain(role.columns.names[j], role.columns.units[j])
