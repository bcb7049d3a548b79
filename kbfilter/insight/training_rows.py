"""The rows that a model kept from its training, for the calls that need them."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.fitted import Fitted
from kbfilter.filters.series.blend import follows_series
from kbfilter.models.kept import KeptRows


def kept_rows(fitted: Fitted, purpose: str) -> KeptRows:
    """Or else an error that says why there are none. `purpose` is the name of the call."""
    if fitted.training is not None:
        return fitted.training
    if follows_series(fitted.ensemble.lead):
        raise InputError(f"{purpose} is for a model with true states; a plain series has components and a backtest")
    raise InputError(
        f"{purpose} needs the training rows, and this model was saved without them or by an earlier kbfilter; "
        "fit it again"
    )


def run_numbers(elapsed: Array) -> Array:
    """(row,) which run each row is in."""
    return np.isinf(elapsed).cumsum()
