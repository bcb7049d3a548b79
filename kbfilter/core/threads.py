"""The matrices here are small. A second BLAS thread makes them slower, and changes their rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_lock = Lock()
_earlier: list[list[tuple[Any, int]]] = []  # what each open `one_thread` changed


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def one_thread() -> Iterator[None]:
    """The setting is process-wide, so only the last thread to leave puts it back.

    threadpoolctl obeys only the first Python thread that ever asks, so elsewhere this may do nothing.
    """
    with _lock:
        _earlier.append([(library, count) for library in _libraries() if (count := library.get_num_threads()) != 1])
        for library, _ in _earlier[-1]:
            library.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            for library, count in _earlier.pop():
                library.set_num_threads(count)
