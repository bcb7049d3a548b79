"""One valid distribution per step, and everything that an analyst asks of it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.arguments import as_corner, as_count, as_path, as_points, as_probability
from kbfilter.data.frame import Frame, gathered, without_zone
from kbfilter.embeddings.classes import class_masses, log_spike_height, spikes
from kbfilter.embeddings.embedding import Embedding, as_orders
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.space import TURN, Space
from kbfilter.embeddings.units import in_user_units
from kbfilter.io import files, results
from kbfilter.posterior import matching
from kbfilter.recovery import boxes, discrepancy, marginals, masses, modes, moments
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import Stored
from kbfilter.recovery.series import Series

if TYPE_CHECKING:
    from kbfilter.plots.posterior import PosteriorPlots

NO_DIRECTION = 0.2
EMBEDDING_DRAWS = 512
SELECT_FEWER = "Select fewer steps with `isel`, or ask for fewer points"

Axes = int | Mapping[str, ArrayLike]


class Posterior:
    """A density at each step. Its moments, boxes, modes and samples all belong to that same density.

    Every result is an xarray object whose first dimension is time (after track, if there is one).
    The density is recovered on first use, so asking only for means costs nothing extra.
    """

    def __init__(
        self, series: Series, frame: Frame, settings: str = "{}", channels: Sequence[str] | None = None
    ) -> None:
        self._series, self.frame, self._settings = series, frame, settings
        self._channels = channels  # the observations' names, where they are known

    def __len__(self) -> int:
        return len(self.frame.axes["time"])

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {len(index)}" for dim, index in self.frame.axes.items())
        times = self.frame.axes["time"]
        span = f" from {times[0]} to {times[-1]}" if len(times) else ""
        return f"<Posterior ({sizes}) over {', '.join(self.states)}{span}>"

    def _repr_html_(self) -> str:
        from html import escape

        return f"<p><code>{escape(repr(self))}</code></p>{self.mean()._repr_html_()}"

    @property
    def states(self) -> tuple[str, ...]:
        return self.frame.columns.names

    @property
    def space(self) -> Space:
        return self._series.space

    @property
    def time(self) -> xr.DataArray:
        return xr.DataArray(self.frame.axes["time"].rename("time"), dims="time")

    @property
    def plot(self) -> "PosteriorPlots":
        from kbfilter.plots.posterior import PosteriorPlots  # matplotlib is slow to import

        return PosteriorPlots(self)

    def isel(self, **indexers: Any) -> "Posterior":
        """Steps by position, as in xarray. The time dimension always stays."""
        return self._take(*self.frame.select("isel", indexers))

    def sel(self, method: str | None = None, **indexers: Any) -> "Posterior":
        """Steps by label, as in xarray."""
        return self._take(*self.frame.select("sel", indexers, **({"method": method} if method else {})))

    def marginal(self, *states: str | int) -> "Posterior":
        """The posterior of some of the state's coordinates."""
        chosen = np.array([self.frame.columns.position(state, "marginal") for state in states], int)
        if len(set(chosen)) != len(chosen) or not len(chosen):
            raise InputError(f"marginal needs one or more different states, not {states}")
        frame = replace(self.frame, columns=self.frame.columns.select(chosen))
        return Posterior(self._series.marginal(chosen), frame, self._settings, self._channels)

    def embedding(self, t: int, track: int = 0) -> Embedding:
        """The weighted atoms behind the step at position `t`, under the lead filter's own kernel.

        Points come as they are, before any repair or smoothing, and a Gaussian atom as its sigma points.
        A posterior that was loaded from a file has points drawn from its density.
        """
        step = np.arange(np.prod(self.frame.shape)).reshape(-1, len(self))[track, t]
        part = self._series.take(np.array([step])).parts[0]
        points, weights = part.embeddings()
        if isinstance(part, Stored) and part.is_drawn:
            points = Density(part.mixture, self.space).quadrature(EMBEDDING_DRAWS).mT
            weights = np.full((1, EMBEDDING_DRAWS), 1 / EMBEDDING_DRAWS)
        kernel = in_user_units(part.kernel, self.space)
        used = weights[0] != 0
        return Embedding(self.space.restore(points[0].T[used]), weights[0, used], kernel).normalised()

    def mean(self) -> xr.DataArray:
        """(time, state). For an angle, the mean direction."""
        means = self.space.restore_within(self._series.mean())
        return self.frame.label(means, "state", name="state_mean", in_units=True)

    def class_probabilities(self, state: str | int = 0) -> xr.DataArray:
        """(time, class) of a state that was declared discrete, with its classes sorted.

        Every other result gives a text class as its place in this order.
        """
        columns = self.frame.columns
        if not self.space.is_discrete[j := columns.position(state, "class_probabilities")]:
            raise InputError(f"{columns.names[j]} has no classes; fit with discrete=[{columns.names[j]!r}]")
        masses = self._density.marginal(np.array([j])).each(
            lambda part, _: class_masses(part.mixture, 0, self.space.classes[j]), 64 * len(columns.classes[j])
        )
        labelled = self.frame.label(masses, "class", name="class_probability")
        return labelled.assign_coords({"class": list(columns.classes[j])})

    def covariance(self) -> xr.DataArray:
        """(time, state, state_other)."""
        scaled = self._series.covariance * np.outer(self.space.scale, self.space.scale)
        return self.frame.label(scaled, "state", "state_other", name="state_cov")

    def std(self) -> xr.DataArray:
        """(time, state)."""
        spreads = np.sqrt(np.diagonal(self._series.covariance, axis1=1, axis2=2)) * self.space.scale
        return self.frame.label(spreads, "state", name="state_sd", in_units=True)

    def moment(self, order: int | Sequence[int], central: bool = False) -> xr.DataArray:
        """One order gives each coordinate's moment (time, state); one per coordinate, a mixed moment (time,)."""
        space, orders = self.space, as_orders(order, self.space.size)
        centre = moments.mean(self._density)
        about = centre if central else np.broadcast_to(-space.centre / space.scale, centre.shape)
        wanted = [orders] if np.ndim(order) else np.diag(orders)
        found = np.array(
            [moments.moment(self._density, powers, about) * (space.scale**powers).prod() for powers in wanted]
        )
        return (
            self.frame.label(found[0], name="moment")
            if np.ndim(order)
            else self.frame.label(found.T, "state", name="moment")
        )

    def skewness(self) -> xr.DataArray:
        return (self.moment(3, central=True) / self.moment(2, central=True) ** 1.5).rename("skewness")

    def kurtosis(self) -> xr.DataArray:
        """Excess kurtosis, which is 0 for a Gaussian."""
        return (self.moment(4, central=True) / self.moment(2, central=True) ** 2 - 3).rename("kurtosis")

    def expect(self, function: Callable[[Array], ArrayLike]) -> xr.DataArray:
        """E f(x), by quadrature. `function` takes points (n, state) and returns (n,) or (n, ...)."""

        def evaluated(points: Array, _: Array) -> Array:
            flat = self.frame.columns.on_classes(self.space.restore(points)).reshape(-1, points.shape[2])
            values = np.asarray(function(flat), float)
            if values.shape[:1] != flat.shape[:1]:
                raise InputError(
                    f"the function must return one value per point, ({len(flat)}, ...), not {values.shape}"
                )
            return values.reshape(*points.shape[:2], *values.shape[1:])

        found = moments.expect(self._density, evaluated)
        return self.frame.label(found, *(f"value_{k}" for k in range(found.ndim - 1)), name="expectation")

    def entropy(self) -> xr.DataArray:
        """(time,), in nats."""
        spiked = log_spike_height(self.space) - self.space.is_discrete.sum() / 2
        return self.frame.label(moments.entropy(self._density) + spiked + self.space.log_volume, name="entropy")

    def mmd(self, other: "Posterior", kernel: Kernel | None = None) -> xr.DataArray:
        """The maximum mean discrepancy (time,) from `other`, which is 0 where the two densities are the same.

        other: a posterior of the same states at the same times, each in any order.
        kernel: on points (n, state) in the states' own units, ordered as in `self.states`. The default is Gaussian, and
            half a standard deviation of the training states wide, or half a radian. A built-in kernel is given each
            angle's period; a function of your own must be periodic itself.

        It is exact for a `GaussianKernel` on states with no angles or bounds, and otherwise by quadrature.
        """
        if not isinstance(other, Posterior):
            raise InputError(f"mmd compares with another Posterior, not a {type(other).__name__}")
        states = matching.state_order(self.frame.columns, other.frame.columns)
        steps = matching.step_order(self.frame, other.frame)
        space = matching.shared_space(self.space, other.space.select(states), self.states)
        kernel = matching.kernel_on(space, kernel, self._density)
        distances = discrepancy.mmd(self._density, other._density[steps].marginal(states), kernel, space)
        return self.frame.label(distances, name="mmd")

    def map(self) -> xr.DataArray:
        """The highest point of the density (time, state)."""
        return self._located(modes.highest_peak(self._density), name="state_map")

    def modes(self) -> xr.Dataset:
        """`location` (time, mode, state) and `mass` (time, mode), heaviest first. NaN and 0 pad the rest."""
        places, shares = modes.modes(self._density)
        return gathered({"location": self._located(places, "mode"), "mass": self.frame.label(shares, "mode")})

    def density(self, points: Any) -> xr.DataArray:
        """(time, point) at `points` (point, state)."""
        return self.frame.label(self._at(as_points(points, self.frame.columns)), "point", name="density")

    def log_density(self, path: Any) -> xr.DataArray:
        """(time,): each step's log density at its own row of `path` (time, state)."""
        logs = self._density.log_density(self.space.standardise(as_path(path, self.frame, self.space))[:, None])[:, 0]
        return self.frame.label(logs - self.space.log_volume, name="log_density")

    def grid(self, axes: Axes = 100) -> xr.DataArray:
        """The density (time, *states) on a grid: so many points a side, or `{state: coordinates}`.

        States that a mapping leaves out are integrated out. The values are never renormalised to the grid.
        """
        if isinstance(axes, Mapping) and tuple(axes) != self.states:
            marginal = self.marginal(*axes)
            return marginal.grid(dict(zip(marginal.states, axes.values(), strict=True)))
        sizes = (
            [np.size(ticks) for ticks in axes.values()]
            if isinstance(axes, Mapping)
            else [as_count(axes, "axes", 2)] * len(self.states)
        )
        require_within("numbers in one result", np.prod([*self.frame.shape, *sizes], dtype=float), SELECT_FEWER)
        lines = (
            [np.asarray(ticks, float).ravel() for ticks in axes.values()]
            if isinstance(axes, Mapping)
            else self._spanning(axes)
        )
        sizes = list(map(len, lines))
        values = self._at(np.stack(np.meshgrid(*lines, indexing="ij"), -1).reshape(-1, len(lines)))
        dims = [f"{name}_" if name in self.frame.axes else name for name in self.states]
        labelled = self.frame.label(
            values.reshape(-1, *sizes), *(f"grid_{k}" for k in range(len(dims))), name="density"
        )
        return labelled.rename({f"grid_{k}": dim for k, dim in enumerate(dims)}).assign_coords(
            dict(zip(dims, lines, strict=True))
        )

    def cdf(self, values: Any) -> xr.DataArray:
        """Each coordinate's own CDF (time, state), at one point or along a path.

        An angle's CDF starts opposite its mean direction.
        """
        space = self.space
        is_path = np.ndim(values) > 1 or (space.size == 1 and np.size(values) > 1)
        at = as_path(values, self.frame, space) if is_path else as_corner(values, self.frame.columns, np.nan, "values")
        return self.frame.label(
            marginals.marginal_cdf(self._density, space.standardise(at) + self._margins), "state", name="cdf"
        )

    def quantile(self, q: float | Sequence[float]) -> xr.DataArray:
        """(time, state), with a last dimension `quantile` if there are several."""
        levels = np.array([as_probability(level, "a quantile") for level in np.ravel(q)])
        found = marginals.marginal_quantiles(self._density, levels)
        labelled = self.frame.label(self._restored_ends(found), "state", "quantile", in_units=True)
        labelled = labelled.assign_coords(quantile=levels)
        return labelled if np.ndim(q) else labelled.isel(quantile=0)

    def probability(self, lower: Any = None, upper: Any = None) -> xr.DataArray:
        """The mass of a box (time,). Corners are numbers, `{state: value}`, or one row per step; None is open.

        An angle runs upwards from `lower`, through the seam if need be.
        """
        space, frame = self.space, self.frame
        low = space.standardise(as_corner(lower, frame.columns, -np.inf, "lower", frame.shape)) - self._margins
        high = space.standardise(as_corner(upper, frame.columns, np.inf, "upper", frame.shape)) + self._margins
        if ((high < low) & ~space.angles).any():
            raise InputError("a box's lower corner must not be above its upper corner")
        if (space.angles & (np.isinf(low) != np.isinf(high))).any():
            raise InputError("an angle needs both of its ends, or neither")
        low, high = (
            np.broadcast_to(end, (len(self._density), space.size)) for end in (low, high + TURN * (high < low))
        )
        return frame.label(masses.probability(self._density, low, high), name="probability")

    def credible_interval(self, ci_prob: float = 0.9) -> xr.DataArray:
        """Equal-tailed intervals (time, state, ci_bound), each of which holds `ci_prob` on its own.

        Where the density piles up against a bound, the interval slides up to that bound.
        """
        mass = as_probability(ci_prob, "ci_prob")
        ends = marginals.equal_intervals(self._density, mass)
        return self.frame.label(self._restored_ends(ends), "state", "ci_bound", name="state_interval", in_units=True)

    def credible_box(self, ci_prob: float = 0.9, kind: Literal["equal", "smallest"] = "equal") -> xr.DataArray:
        """Boxes (time, state, ci_bound) that hold `ci_prob` jointly. The coordinate `box_mass` gives what each holds.

        "equal" cuts the same tail off every face, unless the density piles up against a bound there.
        "smallest" searches for the least volume.
        """
        if kind not in ("equal", "smallest"):
            raise InputError(f"kind must be 'equal' or 'smallest', not {kind!r}")
        ends, held = boxes.box(self._density, as_probability(ci_prob, "ci_prob"), kind == "smallest")
        box_mass = (tuple(self.frame.axes), held.reshape(self.frame.shape))
        return self.frame.label(
            self._restored_ends(ends), "state", "ci_bound", name="state_box", in_units=True, box_mass=box_mass
        )

    def highest_density_region(self, ci_prob: float = 0.9, axes: Axes | None = None) -> xr.Dataset:
        """The smallest region that holds `ci_prob`: everywhere that the density is above `threshold` (time,).

        With one state, `pieces` (time, piece, ci_bound) lists its intervals. With `axes` as for `grid`,
        `inside` marks it on that grid.
        """
        if isinstance(axes, Mapping) and len(axes) < len(self.states):
            return self.marginal(*axes).highest_density_region(ci_prob, axes)
        mass, space = as_probability(ci_prob, "ci_prob"), self.space
        levels = modes.log_level(self._density, mass)
        region = xr.Dataset({"threshold": self.frame.label(np.exp(levels - space.log_volume))}, attrs={"ci_prob": mass})
        if space.size == 1:
            region["pieces"] = self.frame.label(
                space.restore(modes.pieces(self._density, levels)), "piece", "ci_bound", in_units=True
            )
        return region if axes is None else region.assign(inside=self.grid(axes) >= region["threshold"])

    def sample(self, count: int = 1, rng: int | np.random.Generator | None = None) -> xr.DataArray:
        """(time, sample, state). Steps are drawn independently; a model's `sample_paths` draws whole paths."""
        density, generator, size = self._density, np.random.default_rng(rng), self.space.size
        require_within("numbers in one result", as_count(count, "count") * len(density) * size, SELECT_FEWER)
        parts = (density[rows] for rows in blocks(len(density), count * (density.mixture.components + size**2)))
        drawn = [part.draw(generator.uniform(1e-16, 1, (len(part), count, 1 + size))) for part in parts]
        return self._located(np.concatenate(drawn), "sample", name="sample")

    def diagnostics(self) -> xr.Dataset:
        """How far to trust each step. docs/guide.md explains each variable."""
        return gathered(self._diagnostics())

    def summary(self, ci_prob: float = 0.9) -> xr.Dataset:
        """`state_mean`, `state_sd`, `state_cov`, `state_map`, `state_box`, `box_mass` and the diagnostics."""
        box = self.credible_box(ci_prob)
        parts = {part.name: part for part in (self.mean(), self.std(), self.covariance(), self.map(), box)}
        parts["box_mass"] = self.frame.label(box.coords.variables["box_mass"].to_numpy().ravel())
        return without_zone(
            gathered(parts | self._classes() | self._diagnostics(), ci_prob=ci_prob, settings=self._settings)
        )

    def to_dataset(self, ci_prob: float = 0.9, grid: Axes | None = None) -> xr.Dataset:
        """What `save` writes: the summary, the stored form, and with `grid` each state's marginal density."""
        stored = without_zone(results.to_variables(self._series.stored(), self.space, self.frame))
        dataset = self.summary(ci_prob).assign({name: values.variable for name, values in stored.data_vars.items()})
        if grid is not None:
            axes = grid
            if not isinstance(axes, Mapping):  # classes repeat, to fill their line
                lines = (np.sort(np.resize(line, axes)) for line in self._spanning(axes))
                axes = dict(zip(self.states, lines, strict=True))
            if set(axes) != set(self.states) or len({np.size(ticks) for ticks in axes.values()}) > 1:
                raise InputError(f"a stored grid needs equally many points for each of {', '.join(self.states)}")
            densities = np.stack([self.grid({name: axes[name]}) for name in self.states], -2)
            dataset["marginal_density"] = ((*self.frame.axes, "state", "grid"), densities)
            dataset.coords["grid_value"] = (("state", "grid"), np.array([axes[name] for name in self.states]))
        return dataset.assign_attrs(stored.attrs | files.stamp("posterior"), channels=json.dumps(self._channels))

    def save(self, path: files.PathLike, ci_prob: float = 0.9, grid: Axes | None = None) -> None:
        """To netCDF, or by the suffix to Zarr or CSV. A CSV holds only the summary, and cannot be loaded again."""
        is_flat = Path(path).suffix.lower() == ".csv"
        files.write(path, [self.summary(ci_prob) if is_flat else self.to_dataset(ci_prob, grid)])

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> "Posterior":
        stored, space, frame = results.from_variables(dataset)
        settings = json.dumps(json.loads(dataset.attrs.get("settings", "{}")))
        return cls(Series([stored], space), frame, settings, results.channel_names(dataset))

    @property
    def _density(self) -> Density:
        return self._series.density

    def _diagnostics(self) -> dict[str, xr.DataArray]:
        found = {name: self.frame.label(values) for name, values in self._series.diagnostics.items()}
        if self._channels is not None and "suspect_channel" in found:
            names = np.array([*self._channels, ""])  # the position −1 means none
            found["suspect_name"] = self.frame.label(names[self._series.diagnostics["suspect_channel"].astype(int)])
        if self.space.has_angles:
            is_undefined = self.space.angles & (abs(self._density.resultant) < NO_DIRECTION)
            found["no_mean_direction"] = self.frame.label(is_undefined, "state")
        return found

    def _take(self, steps: Array, frame: Frame) -> "Posterior":
        return Posterior(self._series.take(steps), frame, self._settings, self._channels)

    def _located(self, standard: Array, *dims: str, name: str | None = None) -> xr.DataArray:
        return self.frame.label(self._restored(standard), *dims, "state", name=name, in_units=True)

    def _restored(self, standard: Array) -> Array:
        return self.frame.columns.on_classes(self.space.restore_within(standard))

    @property
    def _margins(self) -> Array:
        """An end that lies on a class takes in the whole of it."""
        return 8 * spikes(self.space)

    def _classes(self) -> dict[str, xr.DataArray]:
        """Every discrete state's probabilities side by side, labelled "state=class"."""
        chances = {self.states[j]: self.class_probabilities(j) for j in np.flatnonzero(self.space.is_discrete).tolist()}
        if not chances:
            return {}
        labels = [f"{name}={label}" for name, own in chances.items() for label in own["class"].values]
        table = self.frame.label(np.concatenate(list(chances.values()), -1).reshape(-1, len(labels)), "state_class")
        return {"class_probability": table.assign_coords(state_class=labels)}

    def _restored_ends(self, standard: Array) -> Array:
        return self._restored(standard.mT).mT

    def _at(self, points: Array) -> Array:
        require_within("numbers in one result", np.prod(self.frame.shape, dtype=float) * len(points), SELECT_FEWER)
        logs = self._density.log_density(self.space.standardise(points)[None])
        logs -= self.space.log_volume
        return np.asarray(np.exp(logs, out=logs))

    def _spanning(self, count: int) -> list[Array]:
        low, high = marginals.span(self._density)
        lines = self.space.restore_within(np.linspace(low, high, count)).T
        return [self.frame.columns.codes(j) if self.space.is_discrete[j] else line for j, line in enumerate(lines)]
