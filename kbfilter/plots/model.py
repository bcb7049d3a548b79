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
from kbfilter.filters.protocol import Forecaster
from kbfilter.plots.style import BLUE, GREY, axes_or_new, legend_above, plain

MOST_DATA, MOST_DRAWS = 3000, 500


class ModelPlots:
    """The model's own draws at states from the data. Where it has learned well, the two clouds match."""

    def __init__(self, fitted: Fitted) -> None:
        self._schema, self._filter = fitted.schema, fitted.sensing or fitted.ensemble.lead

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
        drawn = np.array([self._moved(before[row], drives[row], int(row), rng) for row in rows])
        j = role.columns.position(state, "state")
        changes = [
            role.space.difference(end, start)[:, j] * role.space.scale[j]
            for start, end in ((before, after), (before[rows], drawn))
        ]
        return self._compared(
            ax, before, rows, j if against is None else against, *changes, "change in " + _label(role, j)
        )

    def sensor(
        self, states: Any, observations: Any, channel: str | int = 0, against: str | int = 0, ax: Axes | None = None
    ) -> Axes:
        """One observation `channel`, `against` one state."""
        role, rng = self._schema.observations, np.random.default_rng(0)
        runs = read_batch(states=states, observations=observations).runs
        points, readings = (np.concatenate([part.read(run) for run in runs]) for part in (self._schema.states, role))
        rows, j = self._some(points), role.columns.position(channel, "channel")
        drawn = np.array([self._sensed(points[row], int(row), rng) for row in rows])
        values = [role.space.restore(role.space.fold(part))[:, j] for part in (readings, drawn)]
        return self._compared(ax, points, rows, against, *values, _label(role, j))

    def _moved(self, state: Array, control: Array, row: int, rng: np.random.Generator) -> Array:
        rows = replace(self._empty(2), controls=np.array([control, control]), numbers=np.array([row, row + 1]))
        points, weights = self._filter.run(self._at(state), rows)[0].cloud[1:].atoms()
        return _draw(Belief(points[0], weights[0]), rng)

    def _sensed(self, state: Array, seed: int, rng: np.random.Generator) -> Array:
        if not (isinstance(self._filter, Forecaster) and self._filter.has_sensor):
            raise InputError("this rule has no model of the sensor to draw from")
        return _draw(next(self._filter.observe(self._at(state), self._empty(1), seed)), rng)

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
