"""A small cache for a fitted object to keep. Unlike `functools.lru_cache`, it can be pickled along with that object."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """Threads may share one: at worst, two of them work out the same value."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: dict[Key, Value] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memo, (self._most,)  # a copy starts empty

    def get(self, key: Key, work_out: Callable[[Key], Value]) -> Value:
        if (value := self._known.get(key)) is None:
            if len(self._known) >= self._most:
                self._known.clear()
            self._known[key] = value = work_out(key)
        return value


@dataclass(slots=True, eq=False)
class Same:
    """A key that stands for one very object, such as an array, and keeps it alive."""

    held: object

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.held is self.held
