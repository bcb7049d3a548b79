"""Pictures of a posterior, reached as `posterior.plot`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.patches import Rectangle

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.errors import InputError
from kbfilter.data.arguments import as_path
from kbfilter.embeddings.space import TURN
from kbfilter.plots.plottable import Plottable
from kbfilter.plots.style import BLUE, GREY, ORANGE, SHADES, VERMILION, axes_or_new, grid_or_new, legend_above, plain

MOST_STEPS = 1000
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
        heights = self._shown.marginal(j).grid(300)
        ticks = heights[heights.dims[1]].to_numpy()
        peak = np.quantile(heights.to_numpy().max(1), 0.8)
        ax.pcolormesh(times, ticks, heights.to_numpy().T, cmap=SHADES, norm=PowerNorm(0.6, 0, peak), rasterized=True)
        is_short = len(times) <= 200
        for end, label in zip(
            self._shown.credible_box(ci_prob).to_numpy()[:, j].T, (f"{ci_prob:.0%} box", None), strict=True
        ):
            ax.plot(
                times,
                self._unbroken(end, j),
                color=GREY,
                linewidth=0.7 if is_short else 0.3,
                drawstyle="steps-mid",
                label=label,
            )
        ax.plot(times, self._shown.map()[:, j], "o", color=ORANGE, markersize=4 if is_short else 1, label="MAP")
        if truth is not None:
            ax.plot(
                times,
                self._wrapped(self._truth(truth)[self._rows, j], j),
                "kx",
                markersize=4 if is_short else 1,
                label="truth",
            )
        return self._finished(ax, j)

    def classes(self, state: State = 0, truth: Any = None, ax: Axes | None = None) -> Axes:
        """A discrete state's class probabilities over time, one band for each class."""
        ax, j = axes_or_new(ax), self._position(state)
        chances = self._shown.class_probabilities(j)
        places = np.arange(chances.sizes["class"])
        ax.pcolormesh(self._times, places, chances.to_numpy().T, cmap=SHADES, vmin=0, vmax=1, rasterized=True)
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
        for plots, colour in ([] if history is None else [(history.plot, GREY)]) + [(self, BLUE)]:
            levels = plots._shown.marginal(j).quantile([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975]).to_numpy()[:, 0]
            levels += plots._unwrapping(levels[:, 3], j)[:, None]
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
        if truth is not None:
            path = self._truth(truth)[self._rows, j]
            path = levels[:, 3] + self._wrapped(path - levels[:, 3], j, 0.0)
            ax.plot(self._times, path, "k.", markersize=3, label="truth")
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
        self._path(ax, self._shown.mean().to_numpy(), pair, color=BLUE, linewidth=1, label="mean")
        path = None if truth is None else self._truth(truth)
        if path is not None:
            self._path(ax, path[self._rows], pair, color="k", linewidth=0.7, linestyle="--", label="truth")
        for k, t in enumerate(evenly(len(self._whole), regions)):
            step = self._whole.isel(time=[t]).marginal(*pair)
            heights, threshold = step.grid(80), step.highest_density_region(ci_prob)["threshold"].item()
            ax.contourf(*self._mesh(heights[0]), [threshold, np.inf], colors=[ORANGE], alpha=0.45)
            (left, right), (bottom, top) = step.credible_box(ci_prob).to_numpy()[0]
            ax.add_patch(
                Rectangle(
                    (left, bottom),
                    right - left,
                    top - bottom,
                    fill=False,
                    color=GREY,
                    linewidth=0.7,
                    label=f"{ci_prob:.0%} box" * (k == 0),
                )
            )
            if path is not None:
                ax.plot(*(self._wrapped(path[t, j], j) for j in pair), "kx", markersize=5)
        ax.fill([], [], color=ORANGE, alpha=0.45, label=f"{ci_prob:.0%} region")
        ax.set(xlabel=self._label(pair[0]), ylabel=self._label(pair[1]))
        ax.use_sticky_edges = False
        legend_above(ax)
        return ax

    def step(self, t: int = -1, truth: Any = None, ax: Any = None) -> np.ndarray:
        """One step's marginals and pairs, on a square array of axes."""
        size, step = len(self._columns), self._whole.isel(time=[t])
        axes = grid_or_new(ax, size, size, 1.5 + 2.2 * size, 1 + 2.2 * size, sharex="col")
        point = None if truth is None else [self._wrapped(value, j) for j, value in enumerate(self._truth(truth)[t])]
        for (row, column), panel in np.ndenumerate(axes):
            if column > row:
                panel.set_axis_off()
                continue
            if column == row:
                heights = step.marginal(row).grid(200)[0]
                panel.fill_between(heights[heights.dims[0]], heights, color=BLUE, alpha=0.5)
                panel.set_yticks([])
            else:
                panel.pcolormesh(*self._mesh(step.marginal(column, row).grid(90)[0]), cmap=SHADES, rasterized=True)
            if point is not None:
                panel.plot(
                    point[column], 0 if column == row else point[row], "x", color=VERMILION, markersize=8, clip_on=False
                )
            panel.set(xlabel=self._label(column) * (row == size - 1), ylabel=self._label(row) * (column == 0 != row))
        return axes

    def diagnostics(self, ax: Any = None) -> np.ndarray:
        """Surprise, effective atoms and repaired mass over time, with the flagged steps marked."""
        found, times = self._shown.diagnostics(), self._times
        names = [name for name in ("surprise", "effective_atoms", "repaired_mass") if name in found]
        axes = grid_or_new(ax, len(names), 1, 9, 1.7 * len(names), sharex=True)[:, 0]
        for panel, name in zip(axes, names, strict=True):
            panel.plot(times, found[name], color=BLUE, linewidth=0.8)
            panel.set_ylabel(name.replace("_", " "))
        flags = (("outlier", VERMILION, "v"), ("lost", "k", "x"), ("outside_training", ORANGE, "s"))
        for k, (name, colour, marker) in enumerate(flag for flag in flags if flag[0] in found):
            flagged = times[found[name].to_numpy()]
            axes[0].plot(
                flagged,
                np.full(len(flagged), 0.95 - 0.08 * k),
                marker,
                color=colour,
                markersize=3,
                transform=axes[0].get_xaxis_transform(),
                label=name.replace("_", " "),
            )
        if "outlier" in found:
            legend_above(axes[0])
        self._label_time(axes[-1])
        return axes

    def animate(
        self, states: tuple[State, State] = (0, 1), truth: Any = None, ax: Axes | None = None, most: int = 200
    ) -> FuncAnimation:
        """The density in a plane, step by step. Show it with `to_jshtml()`, or `save("track.gif")`."""
        ax, pair, rows = axes_or_new(ax, 5, 4.5), self._pair(states), evenly(len(self._whole), most)
        frames, times = self._whole.isel(time=rows).marginal(*pair).grid(100), self._whole.frame.axes["time"][rows]
        path = np.full((len(rows), len(self._columns)), np.nan) if truth is None else self._truth(truth)[rows]
        mesh, (marker,) = ax.pcolormesh(*self._mesh(frames[0]), cmap=SHADES), ax.plot([], [], "x", color=VERMILION)
        ax.set(xlabel=self._label(pair[0]), ylabel=self._label(pair[1]))

        def draw(k: int) -> list[Any]:
            mesh.set(array=frames[k].to_numpy().T, clim=(0, frames[k].max().item()))
            marker.set_data(*([self._wrapped(path[k, j], j)] for j in pair))
            return [mesh, marker, ax.set_title(plain(f"time {times[k]}"))]

        return FuncAnimation(ax.figure.figure, draw, len(rows), interval=100)

    @property
    def _times(self) -> Array:
        times = self._shown.frame.axes["time"]
        if times.dtype.kind == "M":
            return np.asarray(pd.DatetimeIndex(times).tz_localize(None))
        if times.dtype.kind == "m":
            return np.asarray(pd.TimedeltaIndex(times).total_seconds())
        return times.to_numpy() if times.dtype.kind in "iuf" and times.is_monotonic_increasing else self._rows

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

    def _label_time(self, ax: Axes) -> None:
        ax.set_xlabel("time")
        if self._times.dtype.kind == "M":
            ax.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))

    def _finished(self, ax: Axes, j: int) -> Axes:
        ax.set_ylabel(self._label(j))
        self._label_time(ax)
        legend_above(ax)
        return ax
