"""The matrices here are small. A second BLAS thread makes them slower, and changes their rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_lock = Lock()
_earlier: list[list[int]] = []  # one entry per open `one_thread`; the first holds the user's own settings


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def one_thread() -> Iterator[None]:
    """The setting is process-wide, so only the last thread to leave puts it back.

    threadpoolctl obeys only the first Python thread that ever asks, so elsewhere this may do nothing.
    """
    with _lock:
        _earlier.append([library.num_threads for library in _libraries()])
        for library in _libraries():
            library.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            for library, count in zip(_libraries(), _earlier.pop(), strict=True):
                library.set_num_threads(count)
