"""The panels of a result's diagnostics."""

from typing import Any

import numpy as np
import xarray as xr

from kbfilter.core.arrays import evenly
from kbfilter.plots.style import BLUE, ORANGE, VERMILION, grid_or_new, label_time, legend_above, time_values

MOST_STEPS = 3000
PANELS = {"surprise": "surprise (sd)", "effective_atoms": "effective atoms", "repaired_mass": "repaired mass"}
FLAGS = (("outlier", VERMILION, "v"), ("lost", "k", "x"), ("outside_training", ORANGE, "s"))


def informative(found: xr.Dataset) -> list[str]:
    """The panels whose value changes, and the first in any case, as it carries the flags."""
    names = [name for name in PANELS if name in found]
    return names[:1] + [name for name in names[1:] if found[name].max() - found[name].min() > 1e-6]


def draw_diagnostics(found: xr.Dataset, ax: Any = None) -> np.ndarray:
    """Given an axis for every panel, it draws those that say nothing too."""
    names = informative(found)
    if ax is not None and np.size(ax) != len(names):
        names = [name for name in PANELS if name in found]
    axes = grid_or_new(ax, len(names), 1, 9, 0.8 + 1.5 * len(names), sharex=True)[:, 0]
    times = time_values(found.get_index("time"))
    rows = evenly(len(times), MOST_STEPS)
    for panel, name in zip(axes, names, strict=True):
        line = ".-" if found[name].isnull().any() else "-"  # a line alone would hide a value between two gaps
        panel.plot(times[rows], found[name][rows], line, color=BLUE, linewidth=0.8, markersize=2)
        panel.set_ylabel(PANELS[name])
    raised = [flag for flag in FLAGS if flag[0] in found and found[flag[0]].any()]
    for place, (name, colour, marker) in enumerate(raised):
        flagged = times[found[name].to_numpy().astype(bool)]
        heights = np.full(len(flagged), 0.95 - 0.08 * place)
        style = {"color": colour, "markersize": 3, "label": name.replace("_", " ")}
        axes[0].plot(flagged, heights, marker, transform=axes[0].get_xaxis_transform(), **style)
    if raised:
        legend_above(axes[0])
    label_time(axes[-1], found.get_index("time"), found["time"].attrs)
    return axes
