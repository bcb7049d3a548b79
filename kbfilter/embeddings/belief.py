"""What every filter shares: a belief, a transition that moves it, and an update that reweights it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from kbfilter.core.arrays import Array

RESTART = 1e-5
"""The chance, at each step, that the target is somewhere else altogether. It lets a lost filter recover."""


@dataclass(slots=True)  # the quickest kind to make, and a step makes two
class Belief:
    """A kernel mean embedding, in standard units. The user's state coordinates come first."""

    points: Array  # (coordinate, atom)
    weights: Array  # (atom,), summing to 1
    parents: Array | None = None  # where atoms move, the atom that each came from
    latent: tuple[Array, ...] = ()  # whatever else a rule carries, such as a covariance

    @classmethod
    def even(cls, points: Array) -> "Belief":
        return cls(points.astype(np.float32), np.full(points.shape[1], 1 / points.shape[1], np.float32))


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one run, in standard units."""

    observations: Array  # (row, channel), NaN where missing
    controls: Array  # (row, control), NaN where unknown
    elapsed: Array  # (row,) training steps since the row before; infinite where the belief starts afresh
    numbers: Array  # (row,) position in the run, which seeds the row's noise

    def __len__(self) -> int:
        return len(self.elapsed)

    def __getitem__(self, rows: slice | Array) -> "Rows":
        return Rows(self.observations[rows], self.controls[rows], self.elapsed[rows], self.numbers[rows])


class Grain(NamedTuple):
    """How finely some atoms resolve the state, and so how much detail a density may take from them."""

    blur: Array  # (coordinate,) the least standard deviation of any component
    fallback: Array  # (coordinate,) the standard deviation to assume where there are only an atom or two
    sharpness: float  # how many independent samples an atom is worth; above 1 for a lattice
    most_atoms: int  # more than this are thinned first
    slight: float = 0.03  # nats; a split that gains less is the last, as a filter's own error hides finer ones


class Transition(Protocol):
    """The kernel sum rule: from the belief at one row to the belief at the next."""

    @property
    def grain(self) -> Grain: ...

    def start(self, prior: Belief | None = None) -> Belief:
        """The training prior, or else the user's `prior` on this transition's own atoms."""

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief: ...

    def retrace(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        """Turn weights (..., atom) on the atoms that were `predicted` into weights on the atoms `before`."""

    def without(self, fold: int) -> Self:
        """As if one fold of the training rows had never been seen."""


class Update(Protocol):
    """Kernel Bayes' rule: reweight a belief's atoms by an observation."""

    @property
    def has_density(self) -> bool:
        """False where the log likelihood is only a measure of similarity."""

    def prepare(self, observations: Array) -> Sequence[Any]:
        """The work that does not depend on the belief, for many rows at once; one entry per row."""

    def apply(self, belief: Belief, evidence: Any) -> tuple[Belief, float]:
        """The new belief, and the log likelihood of the observation."""

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        """The embedding of the observation that the belief expects; NaN in channels that are not modelled."""

    def without(self, fold: int) -> Self: ...
