"""The one way in which loops are compiled."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numpy.typing import ArrayLike, DTypeLike, NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

PATIENCE = 1.0  # seconds of compiling that pass without a word
# Sums may be reordered, which lets them use vector instructions. NaN and infinity keep their meaning.
_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}


def compiled(function: Function) -> Function:
    """Compile with Numba on first use, and keep the result on disk. Each new mix of argument types compiles again.

    Numba keeps it beside the source, or else in the user's cache folder. Where it can write to neither, each process
    compiles for itself: code loaded from a folder that others can write to would not be safe to run.
    The cache watches only a function's own file. After editing one that other files call, touch those too.
    """
    options: dict[str, Any] = {"nogil": True, "fastmath": _FAST, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:
        return cast(Function, numba.njit(function, **options))


def plain(values: ArrayLike, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """`values` as a contiguous and writable array, since any other kind would be a new type to compile for."""
    array = np.ascontiguousarray(values, dtype)
    return array if array.flags.writeable else array.copy()


class _Notice(event.Listener):
    """Tells someone at a terminal, once, why the program has stalled. Loading from the cache raises no event."""

    def __init__(self) -> None:
        self.starts: list[float] = []  # compiling a function compiles those that it calls
        self.spent, self.has_spoken = 0.0, False

    def on_start(self, _: event.Event) -> None:
        self.starts.append(perf_counter())

    def on_end(self, ended: event.Event) -> None:
        taken = perf_counter() - self.starts.pop()
        if self.has_spoken or not str(ended.data["dispatcher"].py_func.__module__).startswith("kbfilter."):
            return
        if self.spent + taken > PATIENCE and sys.stderr and sys.stderr.isatty():
            print("kbfilter: compiling for this machine, which can take half a minute", file=sys.stderr)
            self.has_spoken = True
        if not self.starts:
            self.spent += taken


event.register("numba:compile", _Notice())  # type: ignore[no-untyped-call]
