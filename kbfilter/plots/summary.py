"""Pictures of a result that was saved as CSV. It holds no density, so they show its means, MAPs and boxes."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from kbfilter.core.arrays import Array, evenly
from kbfilter.plots.limits import bulk, is_vague
from kbfilter.plots.style import BLUE, ORANGE, draw_box, label_time, legend_above, plain, time_values

MOST_STEPS = 3000
BOXES = 8


def over_time(summary: xr.Dataset, state: int, truth: Array | None, ax: Axes) -> None:
    """`truth` is (time, state)."""
    rows = evenly(summary.sizes["time"], MOST_STEPS)
    own = summary.isel(state=state, time=rows)
    times = time_values(own.get_index("time"))
    path = None if truth is None else truth[rows, state]
    ax.fill_between(times, *own["state_box"].T, color=BLUE, alpha=0.25, linewidth=0, label="credible box")
    ax.plot(times, own["state_mean"], color=BLUE, linewidth=0.9, label="mean")
    ax.plot(times, own["state_map"], ".", color=ORANGE, markersize=2, markevery=1 + len(rows) // 300, label="MAP")
    if path is not None:
        ax.plot(times, path, "k.", markersize=1.5, label="truth")
    ax.set_ylim(bulk(own["state_box"].to_numpy(), own["state_mean"].to_numpy(), path))
    ax.set_ylabel(plain(own["state"].item()))
    ax.margins(x=0)
    label_time(ax, own.get_index("time"))
    legend_above(ax)


def in_plane(summary: xr.Dataset, states: list[int], truth: Array | None, ax: Axes) -> None:
    own = summary.isel(state=states)
    means, boxes = own["state_mean"].to_numpy(), own["state_box"].to_numpy()
    ax.plot(*means.T, color=BLUE, linewidth=1, label="mean")
    if truth is not None:
        ax.plot(*truth[:, states].T, "k--", linewidth=0.7, label="truth")
    sharp = np.flatnonzero(~is_vague(boxes[:, 0]) & ~is_vague(boxes[:, 1]))
    for number, step in enumerate(sharp[evenly(len(sharp), BOXES)]):
        draw_box(ax, boxes[step], "credible box" * (number == 0))
    limits = [bulk(boxes[:, k], means[:, k], None if truth is None else truth[:, j]) for k, j in enumerate(states)]
    names = [plain(name) for name in own["state"].values]
    ax.set(xlim=limits[0], ylim=limits[1], xlabel=names[0], ylabel=names[1])
    legend_above(ax)
