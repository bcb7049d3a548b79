"""The matrices here are small. A second BLAS thread makes them slower, and changes their rounding."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_lock = Lock()
_calls = 0  # that are under way, in any thread
_earlier: dict[Any, int] = {}  # each library's threads before those calls


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The setting is process-wide, so only the last call to end puts it back."""
    global _calls
    with _lock:
        _calls += 1
        counts = {library: count for library in _blas().lib_controllers if (count := library.get_num_threads()) != 1}
        _set(dict.fromkeys(counts, 1))
        _earlier.update({library: count for library, count in counts.items() if library.get_num_threads() == 1})
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _set(_earlier)
                _earlier.clear()


def _set(counts: Mapping[Any, int]) -> None:
    for library, count in counts.items():
        library.set_num_threads(count)
    if counts:
        # threadpoolctl now obeys this thread alone. Leaving a limit lifts that, unless the user has one open here.
        with _blas().select(user_api=[]).limit():
            pass
