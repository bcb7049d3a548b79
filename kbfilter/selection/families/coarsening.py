"""Keep the exact training states out of results.

Some atoms are training states. A sharp reading can put all the weight on one, and the result's mean and components
would then be that state to the last digit. Rounding, unlike seeded noise, cannot be undone by someone who has the seed.
"""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.selection.thresholds import MOST_CLASSES

GRAIN = 2.0**-8  # standard deviations; about the width of the narrowest density that analogues give


def coarsened(points: Array, size: int) -> Array:
    """`points` (coordinate, point) with their first `size` coordinates, the user's, rounded to multiples of `GRAIN`.

    A coordinate that takes only a few values keeps them, as they are its classes.
    """
    rounded = points.copy()
    for values in rounded[:size]:
        if len(np.unique(values)) > MOST_CLASSES:
            values[:] = GRAIN * np.rint(values / GRAIN)
    return rounded
