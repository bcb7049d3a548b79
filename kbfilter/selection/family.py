"""Candidates as data. A spec says what a candidate is, and its family builds it and names its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from kbfilter.filters.protocol import Filter
from kbfilter.selection.parts import Parts


class Spec(Protocol):
    """A frozen dataclass of settings, whose `str` is the candidate's name."""

    def __hash__(self) -> int: ...


S = TypeVar("S", bound=Spec)
Option = TypeVar("Option")


class Family(ABC, Generic[S]):
    """A kind of filter. It is made once for each `fit`, so it may keep what several of its candidates share."""

    rules: ClassVar[tuple[str, ...]] = ()
    """The values of `rule=` under which it is tried."""

    def __init__(self, parts: Parts) -> None:
        self.parts, self.examples, self.settings = parts, parts.examples, parts.settings

    @abstractmethod
    def starts(self) -> Sequence[S]:
        """First guesses, each of which may join the mix. There are none where the family does not apply."""

    @abstractmethod
    def build(self, spec: S) -> Filter[Any]: ...

    def neighbours(self, spec: S) -> Sequence[S | None]:
        """Specs one move away. Place k always holds the same move, which is repeated while it pays, or None."""
        return ()

    def finished(self, spec: S) -> S:
        """The spec to keep, where the search ran on a cheaper sketch of it."""
        return spec


def beside(value: Option, options: Sequence[Option]) -> list[Option | None]:
    """The option after `value` and the one before it."""
    padded = [None, *options, None]
    place = padded.index(value) if value in options else None
    return [None, None] if place is None else [padded[place + 1], padded[place - 1]]
