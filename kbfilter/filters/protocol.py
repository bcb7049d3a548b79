"""What a filter must do to be fitted, mixed, run live and saved, and what more it may do.

Everything is in standard units: each ordinary column has mean 0 and spread 1 in training, and angles are radians.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.recovery.cloud import Cloud

State = TypeVar("State")
Given = TypeVar("Given", contravariant=True)


class Trace(NamedTuple):
    """One filter's account of some rows."""

    cloud: Cloud  # its belief after each row
    log_likelihood: Array  # (row,) of each observation given the rows before; NaN where it has no such thing


class Filter(ABC, Generic[State]):
    """Turns rows into beliefs. It never changes: all that a run remembers is in its `State`."""

    @abstractmethod
    def start(self, prior: Belief | None) -> State:
        """The state before row 0, whose belief is `prior`, or else the distribution of the training states."""

    @abstractmethod
    def run(self, state: State, rows: Rows) -> tuple[Trace, State]:
        """Take one or more rows. The result must not depend on how a run is cut into calls."""

    def without(self, fold: int) -> Self:
        """As if one fold of the training rows had never been seen, so that it can be scored on that fold."""
        return self

    @property
    def warm_up(self) -> int:
        """How many rows it needs to forget that it started cold."""
        return 25

    @property
    def cost(self) -> float:
        """Roughly the microseconds that a row takes, from its sizes. Selection prefers the cheaper of two equals."""
        return 50.0

    @property
    def has_density(self) -> bool:
        """False where the log likelihood is only a measure of similarity."""
        return True

    @property
    def has_sensor(self) -> bool:
        """Whether the readings that it expects follow from the state, and not from the earlier readings alone."""
        return isinstance(self, Forecaster)

    @property
    def heeds_extra_noise(self) -> bool:
        """Whether it adds `Rows.extra_noise` to its sensor's. If not, it loses share while there is any."""
        return False

    @property
    def heeds_known_states(self) -> bool:
        """Whether it conditions on `Rows.known`. If not, known states are refused."""
        return False

    @property
    def splits_steps(self) -> bool:
        """Whether it can move over part of a step. If not, rows between steps are refused."""
        return False

    @property
    def assumes_steering(self) -> bool:
        """Whether it reads the controls as evidence of the state. If so, it is mixed with a filter that does not."""
        return False

    @property
    def extrapolates(self) -> bool:
        """Whether it still tracks beyond the training states."""
        return False


@runtime_checkable
class Smoother(Protocol[Given]):
    """A filter with a backward pass."""

    def smooth(self, state: Given, rows: Rows, lag: int | None) -> Trace:
        """Beliefs given the later rows too: all of them, or the next `lag`."""


@runtime_checkable
class PathFinder(Protocol[Given]):
    """A filter that knows how its beliefs at different rows depend on each other."""

    def sample_paths(self, state: Given, rows: Rows, count: int, rng: np.random.Generator) -> Array:
        """(row, path, coordinate), given all the rows."""

    def most_probable_path(self, state: Given, rows: Rows) -> Array:
        """(row, coordinate)."""


@runtime_checkable
class Forecaster(Protocol[Given]):
    """A filter that models motion and sensor, so that running it on empty rows is a forecast."""

    def observe(self, state: Given, rows: Rows, seed: int) -> Iterator[Belief]:
        """The observation that it expects at each row, as point atoms; NaN in channels that it does not model."""
