"""How large an estimate's error is: with a whole history, and with what a cold start or a gap has cost."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.forest import Forest, fit_forest
from kbfilter.regression.sequence.learner import Runs

LEAST_SPREAD = 1e-4
SPREAD_LEAF = 30
ROUNDS = 8


@stored("decoder-spread")
@dataclass(frozen=True)
class Spread:
    """The scale of the error is c · local^a · (usual + disagreement)^b in each coordinate.

    `local` is what a forest expects from the estimate itself. The learners' disagreement grows on inputs unlike any
    in training, which is what lets the error bars widen on a bad day.
    """

    forest: Forest
    usual: Array  # (coordinate,) a typical squared disagreement
    powers: Array  # a, b
    level: Array  # (coordinate,) c

    @classmethod
    def fit(cls, runs: Runs, centres: Array, disagreements: Array, errors: Array) -> tuple["Spread", Array]:
        """Also returns the held-out scales. The powers are fitted by a gamma regression of the errors' sizes."""
        rows, sizes = runs.sample(8000), abs(errors) + LEAST_SPREAD
        typical, usual = sizes[rows].mean(0), np.median(disagreements[rows], 0) + LEAST_SPREAD**2
        roots = replace(runs, targets=np.sqrt(sizes / typical).astype(np.float32))
        forest, local = fit_forest(roots, centres.astype(np.float32), SPREAD_LEAF)
        logs = np.log(np.stack([local, usual + disagreements], 2))
        design, powers = (logs[rows] - logs[rows].mean(0)).reshape(-1, 2), np.zeros(2)
        for _ in range(8):
            ratios = sizes[rows] / np.exp(logs[rows] @ powers)
            step = design.T @ (ratios / ratios.mean(0) - 1).clip(max=10).ravel()
            powers = (powers + 0.7 * solve_positive(design.T @ design + np.eye(2), step)).clip([0, 0.1], [2.5, 0.5])
        scales = np.exp(logs @ powers)
        level = np.sqrt(((sizes / scales)[rows] ** 2).mean(0))
        return cls(forest, usual, powers, level), level * scales

    def __call__(self, centres: Array, disagreements: Array) -> Array:
        a, b = self.powers.tolist()
        return np.asarray(self.level * self.forest(centres.astype(np.float32)) ** a * (self.usual + disagreements) ** b)

    def without(self, fold: int) -> "Spread":
        return replace(self, forest=self.forest.without(fold))


@stored("decoder-ignorance")
@dataclass(frozen=True)
class Ignorance:
    """The share of the state's variance that is unknown for want of history.

    It is linear in each span's coldness, and in the variance that gaps have left unseen there. The errors of filled
    cells add up faster the more of them are neighbours, so the square of that variance counts too.
    """

    cold_costs: Array  # (span,)
    gap_costs: Array  # (2 · span, entry)

    def __call__(self, coldness: Array, unseen: Array) -> Array:
        """(row, entry), from 0 to 1."""
        from_gaps = (_with_squares(unseen)[..., None] * self.gap_costs).sum(1)
        return np.asarray(np.minimum((coldness * self.cold_costs).sum(1, keepdims=True) + from_gaps, 1))


def cold_costs(coldness: Array, losses: Array, usual: Array) -> Array:
    """(span,) from held-out squared errors (row,), of which `usual` would be made with a whole history."""
    costs = _variance_slopes(coldness[:, 1:], losses - usual, usual)
    costs /= max(costs.sum(), 1)
    return np.asarray(np.r_[1 - costs.sum(), costs])  # a row that comes far too early tells nothing


def gap_costs(unseen: Array, losses: Array, usual: float) -> Array:
    """(2 · span,) from the squared changes (row,) that gaps made to an estimate whose own squared error is `usual`."""
    return _variance_slopes(_with_squares(unseen), losses, usual)


def _variance_slopes(design: Array, excess: Array, usual: Array | float) -> Array:
    """The slopes c ≥ 0 of a variance `usual` + `design` · c, where the squared errors were `usual` + `excess`.

    This is a gamma regression by reweighted least squares, as a variance matters in proportion to itself.
    """
    expected = 0.1 * design.mean(1)
    for _ in range(ROUNDS):
        weights = 1 / (usual + expected)
        slopes = nnls(design * weights[:, None], excess * weights, maxiter=1000)[0]
        expected = (expected + design @ slopes) / 2
    return np.asarray(slopes)


def _with_squares(unseen: Array) -> Array:
    return np.concatenate([unseen, unseen**2], 1)
