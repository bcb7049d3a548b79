"""What the learners share: their training rows, their interface, and how alternatives are averaged.

A learner holds one model for each fold, fitted without that fold, and answers with their mean. So nothing is fitted
a second time on all the rows, and the noise of any one fit is averaged away.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from scipy.optimize import nnls

from kbfilter.core.arrays import Array
from kbfilter.regression.ridge import FOLDS

Model = TypeVar("Model", covariant=True)


class Learner(Protocol):
    def __call__(self, inputs: Array, fresh: Array, memory: Array | None) -> tuple[Array, Array]:
        """Estimates (row, output) from `inputs` (row, channel), and the memory with which to take the next rows."""

    def without(self, fold: int) -> Self: ...

    @property
    def products(self) -> int:
        """Roughly the multiplications that a row takes."""


class Fit(NamedTuple, Generic[Model]):
    model: Model
    held_out: Array  # (row, output), each row estimated without its own fold


@dataclass(frozen=True)
class Runs:
    """Training runs, end to end."""

    inputs: Array  # (row, channel), in single precision and with no gaps
    fresh: Array  # (row,) where a run starts
    targets: Array  # (row, output), in single precision
    weights: Array  # (row,) from 0, where the target is unknown, to 1
    stakes: Array  # (row,) the same, for judging between fits
    folds: Array  # (row,)

    def sample(self, most: int) -> Array:
        """At most so many rows in random order, each kept with the chance that its weight gives."""
        rng = np.random.default_rng(0)
        return rng.permutation(np.flatnonzero(rng.random(len(self.weights)) < self.weights))[:most]

    def splits(self, most: int) -> Iterator[tuple[Array, Array]]:
        """For each fold, a sample of the rows outside it, and all the rows inside it."""
        rows = self.sample(len(self.weights))
        return ((rows[self.folds[rows] != fold][:most], own) for fold, own in enumerate(self.members))

    @cached_property
    def members(self) -> list[Array]:
        """The rows of each fold."""
        return [np.flatnonzero(self.folds == fold) for fold in range(FOLDS)]

    @cached_property
    def ages(self) -> Array:
        """(row,) how many rows of its run came before."""
        rows = np.arange(len(self.fresh))
        return np.asarray(rows - np.maximum.accumulate(rows * self.fresh))

    def losses(self, estimates: Array) -> Array:
        """Mean squared errors (..., output) of `estimates` (..., row, output)."""
        return np.asarray(self.stakes @ (estimates - self.targets) ** 2 / self.stakes.sum() + 1e-12)

    def error_products(self, estimates: Array) -> Array:
        """(learner, learner) mean products of the errors of `estimates` (learner, row, output)."""
        errors = ((estimates - self.targets) * np.sqrt(self.stakes)[:, None]).reshape(len(estimates), -1).astype(float)
        return np.asarray(errors @ errors.T / self.stakes.sum() + 1e-12)


def shares_by_loss(losses: Array, sharpness: float) -> Array:
    """Shares along the first axis, in proportion to loss^−sharpness. Near ties are averaged, and not decided."""
    shares = (losses.min(0) / losses) ** sharpness
    return np.asarray(shares / shares.sum(0))


def shares_by_covariance(products: Array) -> Array:
    """The shares w ≥ 0 whose average errs least, wᵀ G w, where G holds the mean `products` of the errors."""
    root = np.linalg.cholesky(products / products.diagonal().min())
    shares = nnls(root.T, np.linalg.solve(root, np.ones(len(root))))[0]
    return np.asarray(shares / shares.sum())


def by_fold(inputs: Array, matrices: Array) -> Array:
    """`inputs` (row, fold or 1, m) times `matrices` (fold, m, n). Row by row, so no row's rounding feels another."""
    return np.asarray(inputs[:, :, None] @ matrices)[:, :, 0]


def with_ones(values: Array) -> Array:
    """Append a constant along the last axis, so that a matrix can hold an intercept."""
    longer = np.ones((*values.shape[:-1], values.shape[-1] + 1), values.dtype)
    longer[..., :-1] = values
    return longer
