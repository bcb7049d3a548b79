"""The one way in which loops are compiled."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.registry import CPUDispatcher
from numpy.typing import ArrayLike, DTypeLike, NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

PATIENCE = 1.0  # seconds of compiling that pass without a word
# Sums may be reordered, which lets them use vector instructions. NaN and infinity keep their meaning.
_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}
_NO_TUPLES = (None, bool, int, float, NDArray[Any])


def compiled(function: Function) -> Function:
    """Compile with Numba on first use, and keep the result on disk. Each new mix of argument types compiles again.

    Numba keeps it beside the source, or else in the user's cache folder. Where it can write to neither, each process
    compiles for itself: code loaded from a folder that others can write to would not be safe to run.
    After any change to the package's source, every function compiles again.
    """
    options: dict[str, Any] = {"nogil": True, "fastmath": _FAST, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(function, **options)
    # The guard takes half a microsecond a call, so it is left off where the result is plainly no tuple.
    if isinstance(dispatcher, CPUDispatcher) and function.__annotations__.get("return", tuple) not in _NO_TUPLES:
        dispatcher.__class__ = _Interruptible
    with suppress(RuntimeError):  # there is no folder to write to
        dispatcher._cache = _PackageCache(function)  # as `cache=True` does, which has no way to name a class
    return cast(Function, dispatcher)


def plain(values: ArrayLike, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """`values` as a contiguous and writable array, since any other kind would be a new type to compile for."""
    array = np.ascontiguousarray(values, dtype)
    return array if array.flags.writeable else array.copy()


@cache
def _source_digest() -> bytes:
    """Of every module of the package."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.stem.isidentifier():  # an editor's lock file is no module, and may be a link to nowhere
            digest.update(path.read_bytes())
    return digest.digest()


class _Interruptible(CPUDispatcher):
    """Lets Ctrl-C out as itself. Calls from other compiled functions do not pass through here.

    Python handles a signal that came during the call while Numba is wrapping the resulting arrays. Numba goes on to a
    tuple's other items without looking, and Python then reports the pending exception as a `SystemError`.
    """

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return CPUDispatcher.__call__(self, *arguments, **keywords)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, SystemError):
                raise
            raise cause from None


class _CheckedFiles(IndexDataCacheFile):
    """One function's index and machine code on disk. Whatever cannot be written, read or trusted is compiled again.

    Numba writes the index before the code, and reuses file names. So after a failed write, a fresh index can point to
    stale code. Each file of code therefore holds its own key, and a checksum that covers the stamp.
    """

    def save(self, key: Any, data: Any) -> None:
        code = self._dump(data)  # type: ignore[no-untyped-call]
        super().save(key, (key, self._checksum(code), code))  # type: ignore[no-untyped-call]

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            saved_key, checksum, code = super().load(key)  # type: ignore[no-untyped-call]
            if saved_key == key and checksum == self._checksum(code):
                return pickle.loads(code)
        return None

    def _load_index(self) -> Any:
        """A damaged index counts as empty, so that the next `save` replaces it."""
        with suppress(Exception):
            return super()._load_index()  # type: ignore[no-untyped-call]
        return {}

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(repr((self._version, self._source_stamp)).encode() + code).digest()


class _PackageCache(FunctionCache):
    """Numba's cache of one function, stamped with the whole package's source.

    Numba's own stamp is of the function's file alone. But compiled code holds copies of the functions and constants
    that it takes from other files, and those would outlive an upgrade.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        stamp = (self._impl.locator.get_source_stamp(), _source_digest())
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)  # type: ignore[no-untyped-call]

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk only costs the next process some time
            super().save_overload(signature, result)  # type: ignore[no-untyped-call]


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
