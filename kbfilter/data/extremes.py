"""Standard units that a few extreme values cannot set."""

import numpy as np

from kbfilter.core.arrays import Array

REACH = 5.0  # widths beyond the middle 98% of a column


def winsorised(table: Array) -> Array:
    """A copy (row, column) with its far values drawn in, to measure a centre and a scale on.

    In units that an overload code such as 9.9e37 had set, the other readings would be lost to rounding.
    """
    drawn_in = table.copy()
    for column in drawn_in.T:
        known = np.sort(column[np.isfinite(column)])
        trimmed = 1 + len(known) // 100
        if len(known) >= 8 * trimmed and known[trimmed] < known[-1 - trimmed]:
            low = known[trimmed]
            high = known[-1 - trimmed]
            column.clip(low - REACH * (high - low), high + REACH * (high - low), out=column)
    return drawn_in
