"""Colours that stay apart for colour-blind readers (Okabe and Ito's), and small helpers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.dates import ConciseDateFormatter
from matplotlib.patches import Rectangle

from kbfilter.core.arrays import Array

BLUE, ORANGE, GREEN, VERMILION, PURPLE, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#777777"
CYCLE = (BLUE, ORANGE, GREEN, PURPLE, VERMILION, GREY)
# From white, and never so dark that a black marker is lost on it.
SHADES = LinearSegmentedColormap.from_list("density", ["#FFFFFF", "#A6D3EE", "#4FA5DB", "#1C80C4"])


def axes_or_new(ax: Axes | None, width: float = 9, height: float = 3.4) -> Axes:
    only: Axes = grid_or_new(ax, 1, 1, width, height).item()
    return only


def grid_or_new(ax: Any, rows: int, columns: int, width: float, height: float, **sharing: Any) -> np.ndarray:
    if ax is not None:
        return np.reshape(ax, (rows, columns))
    from matplotlib import pyplot

    return np.asarray(
        pyplot.subplots(rows, columns, figsize=(width, height), layout="constrained", squeeze=False, **sharing)[1]
    )


def plain(text: object, unit: str = "") -> str:
    """A user's name as a label, never as mathematics."""
    return (f"{text} ({unit})" if unit else str(text)).replace("$", r"\$")


def legend_above(ax: Axes) -> None:
    layout = {"ncols": 5, "borderaxespad": 0.1, "columnspacing": 1.2, "handlelength": 1.5, "handletextpad": 0.5}
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", markerscale=1.5, **layout)


def colour_bar(ax: Axes, mesh: ScalarMappable, label: str, **options: Any) -> None:
    """Beside the axes, and taking none of their room, so that panels above one another stay in line."""
    width = 0.14 / (ax.get_position().width * ax.figure.figure.get_figwidth())  # of 0.14 inches
    ax.figure.colorbar(mesh, cax=ax.inset_axes((1 + width, 0, width, 1)), label=label, **options)


def draw_box(ax: Axes, box: Array, label: str) -> None:
    """`box` is (coordinate, end)."""
    ax.add_patch(Rectangle(tuple(box[:, 0]), *np.diff(box)[:, 0], fill=False, color=GREY, linewidth=0.7, label=label))


def time_values(times: "pd.Index[Any]") -> Array:
    """What to draw along a time axis. Labels that are neither dates nor rising numbers give way to row numbers."""
    if times.dtype.kind == "M":
        return np.asarray(pd.DatetimeIndex(times).tz_localize(None))
    if times.dtype.kind == "m":
        return np.asarray(pd.TimedeltaIndex(times).total_seconds())
    return times.to_numpy() if times.dtype.kind in "iuf" and times.is_monotonic_increasing else np.arange(len(times))


def label_time(ax: Axes, times: "pd.Index[Any]", attrs: Mapping[str, str] | None = None) -> None:
    """With the unit or the zone, if there is one."""
    unit = "s" if times.dtype.kind == "m" else getattr(times, "tz", None) or (attrs or {}).get("units", "")
    ax.set_xlabel(plain("time", str(unit)))
    if times.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
