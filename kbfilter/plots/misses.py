"""Pictures of where, in a scored run, the estimate was wrong."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.errors import InputError
from kbfilter.plots.style import BLUE, GREY, ORANGE, axes_or_new, label_time, legend_above, plain, time_values

MOST_STEPS = 3000
MOST_LABELS = 20
THIN = 0.04  # of the truth's range; a narrower interval is drawn about the truth, or it could not be seen


def errors(report: xr.Dataset, state: str | int = 0, ax: Axes | None = None) -> Axes:
    """The estimate less the truth over time, with the worst stretches shaded. Several runs lie end to end.

    The truth is inside its 90% interval wherever the line is inside the band.
    """
    ax = axes_or_new(ax, 9, 2.8)
    own = _of_state(report, state)
    runs = own["row_sequence"].to_numpy()
    starts = np.flatnonzero(np.r_[True, runs[1:] != runs[:-1]])
    index = pd.Index(own["time"].to_numpy())
    places = time_values(index) if len(starts) == 1 else own["row"].to_numpy()
    rows = evenly(len(places), MOST_STEPS)
    residuals = _misses(own)
    band = own["row_mean"].to_numpy() - own["row_interval"].to_numpy().T
    if np.isfinite(own["row_residual"]).any():
        ax.fill_between(places[rows], *band[:, rows], color=BLUE, alpha=0.2, linewidth=0, label="90% interval")
        reach = 1.15 * max(np.quantile(abs(residuals), 0.998), np.quantile(abs(band), 0.95))
        ax.set_ylim((-reach, reach) if reach else None)
    ax.plot(places[rows], residuals[rows], color=BLUE, linewidth=0.7, label="estimate − truth")
    ax.axhline(0, color="k", linewidth=0.5)
    for number in range(report.sizes["stretch"]):
        ends = places[_rows_of(report, number)[[0, -1]]]
        ax.axvspan(*ends, color=ORANGE, alpha=0.3, linewidth=0, label="worst stretches" * (number == 0))
    ax.set_ylabel("error in " + _label(own))
    ax.margins(x=0)
    if len(starts) == 1:
        label_time(ax, index)
    else:
        named = starts[evenly(len(starts), MOST_LABELS)]
        ax.set_xticks(places[named], map(plain, runs[named]), ha="left")
        ax.grid(axis="x", color=GREY, linewidth=0.5)
        ax.set_xlabel("run")
    legend_above(ax)
    return ax


def stretch(report: xr.Dataset, number: int = 0, state: str | int | None = None, ax: Axes | None = None) -> Axes:
    """The estimate and the truth around one of the worst stretches, by default in the state that was furthest out."""
    if not 0 <= number < report.sizes["stretch"]:
        raise InputError(f"the report has {report.sizes['stretch']} stretches, numbered from 0, and no {number}")
    ax = axes_or_new(ax, 5, 3)
    inside = _rows_of(report, number)
    if state is None:
        widths = report["row_interval"].diff("ci_bound").to_numpy()[inside, :, 0] + 1e-12
        misses = np.column_stack([_misses(report.isel(state=j))[inside] for j in range(report.sizes["state"])])
        state = int((abs(misses).mean(0) / widths.mean(0)).argmax())
    runs = report["row_sequence"].to_numpy()
    around = np.arange(max(inside[0] - 2 * len(inside), 0), min(inside[-1] + 2 * len(inside) + 1, len(runs)))
    around = around[runs[around] == runs[inside[0]]]
    own = _of_state(report, state).isel(row=around)
    index = pd.Index(own["time"].to_numpy())
    times = time_values(index)
    ax.axvspan(*times[inside[[0, -1]] - around[0]], color=ORANGE, alpha=0.2, linewidth=0)
    truth = own["row_truth"].to_numpy()
    is_thin = np.median(own["row_interval"].diff("ci_bound")) < THIN * np.ptp(truth)
    origin = truth * is_thin
    ax.fill_between(
        times, *(own["row_interval"].to_numpy().T - origin), color=BLUE, alpha=0.25, linewidth=0, label="90%"
    )
    ax.plot(times, own["row_mean"] - origin, color=BLUE, linewidth=1, label="mean")
    ax.plot(times, truth - origin, "k.", markersize=2, label="truth")
    ax.set_ylabel("error in " * bool(is_thin) + _label(own))
    label_time(ax, index)
    if report.sizes["sequence"] > 1:
        ax.set_xlabel(f"{ax.get_xlabel()} in run {plain(runs[inside[0]])}")
    legend_above(ax)
    return ax


def _of_state(report: xr.Dataset, state: str | int) -> xr.Dataset:
    names = list(report["state"].values)
    if state not in (*names, *range(len(names))):
        raise InputError(f"there is no state {state!r}; there are {', '.join(names)}")
    return report.isel(state=names.index(state) if isinstance(state, str) else state)


def _misses(own: xr.Dataset) -> Array:
    """One state's errors (row,). Those of a discrete state are in the places of its classes."""
    return own["row_residual"].fillna(own["row_mean"] - own["row_truth"]).to_numpy()


def _label(own: xr.Dataset) -> str:
    return plain(own["state"].item(), own["units"].item())


def _rows_of(report: xr.Dataset, number: int) -> Array:
    """One stretch's places among the scored rows."""
    own, times = report.isel(stretch=number), report["time"]
    is_inside = (times >= own["stretch_start"]) & (times <= own["stretch_end"])
    return np.flatnonzero(is_inside & (report["row_sequence"] == own["stretch_sequence"]))
