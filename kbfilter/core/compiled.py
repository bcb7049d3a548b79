"""The one way in which loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, which lets them use vector instructions. NaN and infinity keep their meaning.
_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}


def compiled(function: Function) -> Function:
    """Compile with Numba on first use, and keep the result on disk. Each new mix of argument types compiles again."""
    return cast(Function, numba.njit(function, cache=True, nogil=True, fastmath=_FAST, error_model="numpy"))
