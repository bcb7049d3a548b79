"""Pictures of what `importance`, `learning_curve` and `check` return."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, TwoSlopeNorm
from matplotlib.ticker import NullLocator

from kbfilter.core.arrays import evenly
from kbfilter.core.errors import InputError
from kbfilter.plots.style import BLUE, GREY, axes_or_new, colour_bar, label_time, legend_above, plain, time_values

MOST_CHANNELS = 24
MOST_STEPS = 1000
# Greys up to the limit, and reds beyond it.
DISTANCES = ListedColormap(["#FFFFFF", "#F2F2F2", "#E3E3E3", "#D0D0D0", "#FDBE85", "#FD8D3C", "#D94701", "#8C2D04"])


def importance(found: xr.Dataset, metric: str = "rmse_ratio", ax: Axes | None = None) -> Axes:
    """What a fit loses without each channel, greatest first, with two standard errors. `metric` may be "nll_gain"."""
    labels = {"rmse_ratio": "RMSE without the channel / RMSE with it", "nll_gain": "NLL added without it (nats a row)"}
    _require_among(metric, labels)
    shown = found.sortby(metric).tail(channel=MOST_CHANNELS)
    places = np.arange(shown.sizes["channel"])
    ax = axes_or_new(ax, 5.5, 1.2 + 0.28 * len(places))
    no_loss = float(metric == "rmse_ratio")
    ax.barh(places, shown[metric] - no_loss, left=no_loss, color=BLUE, xerr=2 * shown[f"{metric}_sd"], ecolor="k")
    ax.axvline(no_loss, color=GREY, linewidth=0.8)
    ax.set_yticks(places, map(plain, shown["channel"].values))
    ax.set_xlabel(labels[metric])
    return ax


def learning_curve(curve: xr.Dataset, metric: str = "rmse", ax: Axes | None = None) -> Axes:
    """The held-out score against the number of training rows. `metric` may be "nll"."""
    labels = {"rmse": plain("held-out RMSE", curve["rmse"].attrs.get("units", "")), "nll": "held-out NLL (nats a row)"}
    _require_among(metric, labels)
    ax = axes_or_new(ax, 5, 3.4)
    ax.plot(curve["rows"], curve[metric], "o-", color=BLUE, label="kbfilter")
    ax.set(xscale="log", xlabel="training rows", ylabel=labels[metric])
    ax.set_xticks(curve["rows"], [f"{rows:,}" for rows in curve["rows"].values])
    ax.xaxis.set_minor_locator(NullLocator())
    if metric == "rmse":
        ax.set_ylim(0, 1.1 * float(curve[metric].max()) or None)
    return ax


def check(found: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Each channel's distance from the training runs over time, furthest first. Colour starts at the limit."""
    rows = evenly(found.sizes["time"], MOST_STEPS)
    shown = found.sortby("distance").tail(channel=MOST_CHANNELS)
    places = np.arange(shown.sizes["channel"])
    ax = axes_or_new(ax, 9, 1.5 + 0.25 * len(places))
    index = found.get_index("time")
    times = time_values(index)
    distances = shown["row_distance"].to_numpy()[rows].T
    mesh = ax.pcolormesh(times[rows], places, distances, cmap=DISTANCES, norm=TwoSlopeNorm(1, 0, 3), rasterized=True)
    colour_bar(ax, mesh, "distance (limit = 1)", extend="max", ticks=[0, 1, 2, 3])
    if found["is_stale"]:
        onset = times[int(index.isin(found["since"].expand_dims("row").to_series()).argmax())]
        ax.axvline(onset, color="k", linestyle="--", linewidth=1, label="unlike training from here")
        legend_above(ax)
    ax.set_yticks(places, map(plain, shown["channel"].values))
    label_time(ax, index, found["time"].attrs)
    return ax


def _require_among(metric: str, labels: dict[str, str]) -> None:
    if metric not in labels:
        raise InputError(f"metric must be {' or '.join(map(repr, labels))}, not {metric!r}")
