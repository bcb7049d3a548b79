"""Colours that stay apart for colour-blind readers (Okabe and Ito's), and small helpers."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

BLUE, ORANGE, GREEN, VERMILION, PURPLE, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#777777"
CYCLE = (BLUE, ORANGE, GREEN, PURPLE, VERMILION, GREY)
SHADES = "Blues"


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
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, fontsize="small", borderaxespad=0.1)
