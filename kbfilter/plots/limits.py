"""Axis limits that follow the bulk of a density, and not its faint broad tail or its first vague steps."""

import numpy as np

from kbfilter.core.arrays import Array

VAGUE = 3.0  # times the width that three quarters of the steps keep within
MARGIN = 0.06


def is_vague(intervals: Array) -> Array:
    """(step,) from intervals (step, 2)."""
    widths = intervals[:, 1] - intervals[:, 0]
    return np.asarray(widths > VAGUE * np.quantile(widths, 0.75, method="lower"))


def bulk(intervals: Array, centres: Array, truth: Array | None = None) -> tuple[float, float]:
    """Limits for one state. They take in the truth, every interval (step, 2) that is not vague, and the `centres`
    (step,) from the first such step on."""
    is_sharp = ~is_vague(intervals)
    shown = np.r_[intervals[is_sharp].ravel(), centres[is_sharp.argmax() :], [] if truth is None else truth]
    low, high = np.nanmin(shown), np.nanmax(shown)
    margin = MARGIN * (high - low) or 1e-6 * (1 + abs(low))
    return float(low - margin), float(high + margin)
