"""Pictures of a series' components and of its backtest."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from kbfilter.core.errors import InputError
from kbfilter.plots.style import CYCLE, GREY, axes_or_new, grid_or_new, legend_above, plain


def components(parts: xr.DataArray, ax: Any = None) -> np.ndarray:
    """What `model.components` returns for one run: a panel for each component, and a line for each channel."""
    if set(parts.dims) != {"time", "component", "state"}:
        raise InputError(f"expected the components of one run, but these have the dimensions {parts.dims}")
    count, times = parts.sizes["component"], parts.indexes["time"]
    axes = grid_or_new(ax, count, 1, 9, 0.6 + 1.3 * count, sharex=True)[:, 0]
    for panel, part in zip(axes, parts.transpose("component", "state", "time"), strict=True):
        for k, line in enumerate(part):
            label, colour = plain(line["state"].item()), CYCLE[k % len(CYCLE)]
            panel.plot(times.to_timestamp() if hasattr(times, "to_timestamp") else times, line, colour, label=label)
        panel.set_ylabel(part["component"].item())
    legend_above(axes[0])
    return axes


def backtest(report: xr.Dataset, metric: str = "mase", ax: Axes | None = None) -> Axes:
    """One score of a series' `evaluate` against the horizon, for the model and for the naive forecasts."""
    if "horizon_scores" not in report or metric not in report["metric"]:
        raise InputError("expected the backtest of a series, and one of the metrics rmse, mase, crps and coverage")
    ax = axes_or_new(ax, 4.5, 3.8)
    if metric == "coverage":
        ax.axhline(0.9, color=GREY, linewidth=0.8, linestyle=":")
    for row, colour, marker in zip(report["horizon_scores"].sel(metric=metric), CYCLE, "os^", strict=False):
        ax.plot(report["horizon"], row, color=colour, marker=marker, markersize=4, label=row["estimator"].item())
    ax.set(xlabel="steps ahead", ylabel="coverage of the 90% interval" if metric == "coverage" else metric.upper())
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    return ax
