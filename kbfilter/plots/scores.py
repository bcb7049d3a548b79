"""Pictures of what `evaluate` returns."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from kbfilter.plots.style import CYCLE, GREY, axes_or_new, legend_above, plain


def calibration(report: xr.Dataset, ax: Axes | None = None) -> Axes:
    """How often each box held the truth. Below the diagonal is overconfidence."""
    ax = axes_or_new(ax, 4.5, 3.8)
    ax.axline((0.5, 0.5), slope=1, color=GREY, linewidth=0.8, linestyle=":")
    for row, colour, marker in zip(report["level_coverage"], CYCLE, "os^", strict=False):
        ax.plot(report["level"], row, color=colour, marker=marker, markersize=4, label=row["estimator"].item())
    ax.set(xlabel="mass of the box", ylabel="share of rows with the truth inside")
    legend_above(ax)
    return ax


def pit(report: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Where the truth fell in each marginal. Flat is calibrated, a U is too narrow, and a hump is too wide."""
    ax = axes_or_new(ax, 4.5, 3.8)
    ax.axhline(1, color=GREY, linewidth=0.8, linestyle=":")
    lines = [
        ax.stairs(
            *np.histogram(values, 10, (0, 1), density=True), color=CYCLE[k % len(CYCLE)], linewidth=1.5, baseline=None
        )
        for k, values in enumerate(report["pit"].T)
    ]
    ax.set(xlabel="posterior CDF at the truth", ylabel="density of rows", ylim=(0, max(2, ax.get_ylim()[1])))
    ax.legend(lines, map(plain, report["state"].values), frameon=False)
    return ax
