"""Pictures of a posterior, reached as `posterior.plot`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.errors import InputError
from kbfilter.data.arguments import as_path
from kbfilter.embeddings.space import TURN
from kbfilter.plots.diagnostics import draw_diagnostics
from kbfilter.plots.limits import bulk, is_vague
from kbfilter.plots.plottable import Plottable
from kbfilter.plots.style import (
    BLUE,
    GREY,
    ORANGE,
    SHADES,
    VERMILION,
    axes_or_new,
    colour_bar,
    draw_box,
    grid_or_new,
    label_time,
    legend_above,
    plain,
    time_values,
)

MOST_STEPS, FEW_STEPS = 1000, 120
DENSITY_CELLS, CELL_DRAWS = 400, 500
THIN = 0.025  # of the axis, below which a typical box would be hidden by markers at every step
BULK = 0.96  # of each step's mass, which the axes take in
STEP_MARGIN = 0.25  # of that width, on each side of a single step
State = str | int


class PosteriorPlots:
    """`truth` is the true path (time, state). Long results are drawn at 1,000 evenly spaced steps."""

    def __init__(self, posterior: Plottable) -> None:
        if len(posterior.frame.axes) > 1 or not len(posterior):
            raise InputError("a plot needs one track with at least one step; pick one with sel(track=...)")
        self._whole, self._columns = posterior, posterior.frame.columns
        self._rows = evenly(len(posterior), MOST_STEPS)
        self._shown = posterior if len(posterior) <= MOST_STEPS else posterior.isel(time=self._rows)

    def __call__(self, state: State = 0, truth: Any = None, ci_prob: float = 0.9, ax: Axes | None = None) -> Axes:
        return self.density(state, truth, ci_prob, ax)

    def density(self, state: State = 0, truth: Any = None, ci_prob: float = 0.9, ax: Axes | None = None) -> Axes:
        """One state's density over time, with the MAP and that state's side of the joint credible box."""
        ax, j, times = axes_or_new(ax), self._position(state), self._times
        if self._whole.space.is_discrete[j]:
            return self.classes(j, truth, ax)
        marginal = self._shown.marginal(j)
        path = None if truth is None else self._wrapped(self._truth(truth)[self._rows, j], j)
        (ticks,) = self._axes(marginal, (j,), [path], DENSITY_CELLS).values()
        box = self._shown.credible_box(ci_prob).to_numpy()[:, j]
        is_thin = np.median(np.diff(box)) < THIN * np.ptp(ticks)
        heights = _cell_means(marginal, ticks) if is_thin else marginal.grid({marginal.states[0]: ticks}).to_numpy()
        shades = PowerNorm(0.6, 0, np.quantile(heights.max(1), 0.6))
        mesh = ax.pcolormesh(times, ticks, heights.T, cmap=SHADES, norm=shades, rasterized=True)
        colour_bar(ax, mesh, plain("density", self._columns.units[j] and f"per {self._columns.units[j]}"), extend="max")
        is_short = len(times) <= FEW_STEPS
        for end, label in zip(box.T, (f"{ci_prob:.0%} box", None), strict=True):
            width = 0.6 if is_short and not is_thin else 0.25
            ax.plot(times, self._unbroken(end, j), color=GREY, linewidth=width, drawstyle="steps-mid", label=label)
        # Small markers, and fewer of them on a long result or a thin density, leave it in view.
        stride = 1 + len(times) // (FEW_STEPS // 2 if is_thin else 2 * FEW_STEPS)
        marks: dict[str, Any] = {"markersize": 3.5 if is_short or is_thin else 2.5, "markevery": stride}
        ax.plot(times, self._shown.map()[:, j], "o", color=ORANGE, markeredgewidth=0, label="MAP", **marks)
        if path is not None:
            ax.plot(times, path, "kx", markeredgewidth=0.6, label="truth", **marks)
        ax.set_ylim(ticks[0], ticks[-1])
        return self._finished(ax, j)

    def classes(self, state: State = 0, truth: Any = None, ax: Axes | None = None) -> Axes:
        """A discrete state's class probabilities over time, one band for each class."""
        ax, j = axes_or_new(ax), self._position(state)
        chances = self._shown.class_probabilities(j)
        places = np.arange(chances.sizes["class"])
        mesh = ax.pcolormesh(self._times, places, chances.to_numpy().T, cmap=SHADES, vmin=0, vmax=1, rasterized=True)
        colour_bar(ax, mesh, "probability")
        ax.plot(self._times, chances.to_numpy().argmax(1), "o", color=ORANGE, markersize=2, label="likeliest")
        if truth is not None:
            true = np.interp(self._truth(truth)[self._rows, j], self._columns.codes(j), places)
            ax.plot(self._times, true + 0.15, "kx", markersize=2, label="truth")
        ax.set_yticks(places, [plain(str(label)) for label in self._columns.classes[j]])
        return self._finished(ax, j)

    def fan(
        self, state: State = 0, truth: Any = None, history: Plottable | None = None, ax: Axes | None = None
    ) -> Axes:
        """Nested credible intervals about the median. For a forecast, `history` is the posterior before it."""
        ax, j = axes_or_new(ax), self._position(state)
        shown = []
        for plots, colour in ([] if history is None else [(history.plot, GREY)]) + [(self, BLUE)]:
            levels = plots._shown.marginal(j).quantile([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975]).to_numpy()[:, 0]
            levels += plots._unwrapping(levels[:, 3], j)[:, None]
            shown.append(levels)
            for k, mass in enumerate(("95%", "80%", "50%")):
                ax.fill_between(
                    plots._times,
                    levels[:, k],
                    levels[:, -1 - k],
                    color=colour,
                    alpha=0.15 + 0.1 * k,
                    linewidth=0,
                    label=mass * (plots is self),
                )
            ax.plot(plots._times, levels[:, 3], color=colour, linewidth=1.2, label="median" * (plots is self))
        path = None
        if truth is not None:
            path = self._truth(truth)[self._rows, j]
            path = levels[:, 3] + self._wrapped(path - levels[:, 3], j, 0.0)
            ax.plot(self._times, path, "k.", markersize=3 if len(path) <= FEW_STEPS else 1.2, label="truth")
        limits = np.array([bulk(own[:, [0, -1]], own[:, 3], path) for own in shown])
        ax.set_ylim(limits.min(), limits.max())
        return self._finished(ax, j)

    def track(
        self,
        states: tuple[State, State] = (0, 1),
        truth: Any = None,
        regions: int = 8,
        ci_prob: float = 0.9,
        ax: Axes | None = None,
    ) -> Axes:
        """The path of the mean in a plane, with the highest-density region and the box at a few steps."""
        ax, pair = axes_or_new(ax, 6, 5.5), self._pair(states)
        plane = self._shown.marginal(*pair)
        self._path(ax, self._shown.mean().to_numpy(), pair, color=BLUE, linewidth=1, label="mean")
        path = None if truth is None else self._truth(truth)[self._rows]
        if path is not None:
            self._path(ax, path, pair, color="k", linewidth=0.7, linestyle="--", label="truth")
        intervals = plane.credible_interval(BULK).to_numpy()
        sharp = np.flatnonzero(~is_vague(intervals[:, 0]) & ~is_vague(intervals[:, 1]))
        for k, t in enumerate(sharp[(2 * np.arange(regions) + 1) * len(sharp) // (2 * regions)] if len(sharp) else ()):
            step = plane.isel(time=[t])
            heights = step.grid(self._axes(step, pair, [None, None], 80, STEP_MARGIN))
            threshold = step.highest_density_region(ci_prob)["threshold"].item()
            ax.contourf(*self._mesh(heights[0]), [threshold, np.inf], colors=[ORANGE], alpha=0.45)
            draw_box(ax, step.credible_box(ci_prob).to_numpy()[0], f"{ci_prob:.0%} box" * (k == 0))
            if path is not None:
                ax.plot(*(self._wrapped(path[t, j], j) for j in pair), "kx", markersize=4)
        limits = self._axes(plane, pair, [None if path is None else path[:, j] for j in pair], 2)
        ax.set(**{name: ends[[0, -1]] for name, ends in zip(("xlim", "ylim"), limits.values(), strict=True)})
        if self._columns.units[pair[0]] == self._columns.units[pair[1]] != "":
            ax.set_aspect("equal")
        ax.fill([], [], color=ORANGE, alpha=0.45, label=f"{ci_prob:.0%} region")
        ax.set(xlabel=self._label(pair[0]), ylabel=self._label(pair[1]))
        legend_above(ax)
        return ax

    def step(self, t: int = -1, truth: Any = None, ax: Any = None) -> np.ndarray:
        """One step's marginals and pairs, on a square array of axes."""
        size, step = len(self._columns), self._whole.isel(time=[t])
        axes = grid_or_new(ax, size, size, 1.5 + 2.2 * size, 1 + 2.2 * size, sharex="col")
        point = None if truth is None else [self._wrapped(value, j) for j, value in enumerate(self._truth(truth)[t])]
        lines = self._axes(step, range(size), point or [None] * size, 120, STEP_MARGIN)
        names = self._columns.names
        for (row, column), panel in np.ndenumerate(axes):
            if column > row:
                panel.set_axis_off()
                continue
            if column == row:
                heights = step.grid({names[row]: lines[names[row]]})[0]
                panel.fill_between(heights[heights.dims[0]], heights, color=BLUE, alpha=0.5)
                panel.set_yticks([])
            else:
                heights = step.grid({names[j]: lines[names[j]] for j in (column, row)})[0]
                mesh = panel.pcolormesh(*self._mesh(heights / heights.max()), cmap=SHADES, vmin=0, rasterized=True)
                if (row, column) == (1, 0):
                    axes[0, -1].figure.colorbar(
                        mesh, cax=axes[0, -1].inset_axes((0.3, 0.1, 0.07, 0.8)), label="density / its peak"
                    )
            if point is not None:
                panel.plot(
                    point[column], 0 if column == row else point[row], "x", color=VERMILION, markersize=8, clip_on=False
                )
            panel.set(xlabel=self._label(column) * (row == size - 1), ylabel=self._label(row) * (column == 0 != row))
        return axes

    def diagnostics(self, ax: Any = None) -> np.ndarray:
        """Surprise, effective atoms and repaired mass over time, with the flagged steps marked.

        A panel whose value never changes is left out.
        """
        return draw_diagnostics(self._shown.diagnostics(), ax)

    def animate(
        self, states: tuple[State, State] = (0, 1), truth: Any = None, ax: Axes | None = None, most: int = 200
    ) -> FuncAnimation:
        """The density in a plane, step by step. Show it with `to_jshtml()`, or `save("track.gif")`."""
        ax, pair, rows = axes_or_new(ax, 5, 4.5), self._pair(states), evenly(len(self._whole), most)
        plane, times = self._whole.isel(time=rows).marginal(*pair), self._whole.frame.axes["time"][rows]
        path = np.full((len(rows), len(self._columns)), np.nan) if truth is None else self._truth(truth)[rows]
        frames = plane.grid(self._axes(plane, pair, [self._wrapped(path[:, j], j) for j in pair], 100))
        mesh = ax.pcolormesh(*self._mesh(frames[0]), cmap=SHADES, vmin=0, vmax=1)
        colour_bar(ax, mesh, "density / its peak")
        (marker,) = ax.plot([], [], "x", color=VERMILION)
        ax.set(xlabel=self._label(pair[0]), ylabel=self._label(pair[1]))

        def draw(k: int) -> list[Any]:
            mesh.set_array(frames[k].to_numpy().T / (frames[k].max().item() or 1))
            marker.set_data(*([self._wrapped(path[k, j], j)] for j in pair))
            return [mesh, marker, ax.set_title(plain(f"time {times[k]}"))]

        return FuncAnimation(ax.figure.figure, draw, len(rows), interval=100)

    @property
    def _times(self) -> Array:
        return time_values(self._whole.frame.axes["time"])[self._rows]

    def _axes(
        self, marginal: Plottable, states: Sequence[int], truths: Sequence[Any], count: int, margin: float = 0.0
    ) -> dict[str, Array]:
        """Grid lines over the bulk of the `marginal` of some `states`, and over each one's true values, if any."""
        space, lines = self._whole.space, {}
        intervals, means = marginal.credible_interval(BULK).to_numpy(), marginal.mean().to_numpy()
        for k, (j, truth) in enumerate(zip(states, truths, strict=True)):
            low, high = bulk(intervals[:, k], means[:, k], None if truth is None else np.ravel(truth))
            ends = np.array([low - margin * (high - low), high + margin * (high - low)])
            if space.angles[j] and (abs(ends - space.centre[j]) > self._period(j) / 2).any():
                ends = space.centre[j] + self._period(j) * np.array([-0.5, 0.5])
            ends = ends.clip(space.limits[0][j], space.limits[1][j])
            line = np.linspace(ends[0], ends[1], count)
            lines[self._columns.names[j]] = self._columns.codes(j) if space.is_discrete[j] else line
        return lines

    def _position(self, state: State) -> int:
        return self._columns.position(state, "the plot")

    def _pair(self, states: tuple[State, State]) -> tuple[int, int]:
        if len(self._columns) < 2:
            raise InputError("this plot needs two state coordinates")
        return self._position(states[0]), self._position(states[1])

    def _label(self, j: int) -> str:
        return plain(self._columns.names[j], self._columns.units[j])

    def _truth(self, truth: Any) -> Array:
        return as_path(truth, self._whole.frame, self._whole.space)

    def _period(self, j: int) -> float:
        space = self._whole.space
        return float(TURN * space.scale[j]) if space.angles[j] else 0.0

    def _wrapped(self, values: Any, j: int, centre: float | None = None) -> Any:
        period, centre = self._period(j), self._whole.space.centre[j] if centre is None else centre
        return values - period * np.rint((values - centre) / period) if period else values

    def _unbroken(self, values: Array, j: int) -> Array:
        """Wrapped, with a gap wherever a line would jump across the seam."""
        values = self._wrapped(values, j)
        return np.where(abs(np.diff(values, prepend=values[:1])) > (self._period(j) / 2 or np.inf), np.nan, values)

    def _unwrapping(self, values: Array, j: int) -> Array:
        return np.unwrap(values, period=self._period(j)) - values if self._period(j) else 0 * values

    def _path(self, ax: Axes, path: Array, pair: tuple[int, int], **style: Any) -> None:
        ax.plot(*(self._unbroken(path[:, j], j) for j in pair), **style)

    @staticmethod
    def _mesh(heights: Any) -> tuple[Array, Array, Array]:
        return heights[heights.dims[0]].to_numpy(), heights[heights.dims[1]].to_numpy(), heights.to_numpy().T

    def _finished(self, ax: Axes, j: int) -> Axes:
        ax.set_ylabel(self._label(j))
        label_time(ax, self._whole.frame.axes["time"], self._whole.frame.time_attrs)
        legend_above(ax)
        return ax


def _cell_means(marginal: Plottable, ticks: Array) -> Array:
    """The density (time, tick) averaged over each cell, from draws, as one this thin can fall between the ticks."""
    spacing = ticks[1] - ticks[0]
    edges = np.r_[ticks, ticks[-1] + spacing] - spacing / 2
    draws = marginal.sample(CELL_DRAWS, 0).to_numpy()[..., 0]
    return np.asarray(np.array([np.histogram(own, edges)[0] for own in draws]) / (CELL_DRAWS * spacing))
