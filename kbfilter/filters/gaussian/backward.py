"""The backward pass of Gaussian atoms. With one atom it is the Rauch-Tung-Striebel smoother.

Given the next state, the state is a Gaussian mixture in closed form, so paths are drawn exactly. To smooth, the share
of each atom in that mixture is taken at the mean of each later atom (expectation correction; Barber 2006).
"""

import math
from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.embeddings.belief import Belief
from kbfilter.filters.gaussian.steps import TURN, cholesky

JUMP = 60.0  # squared standard deviations beyond the usual; a later atom this far from every prediction restarted


@dataclass(frozen=True)
class Link:
    """How each atom of one row led to its prediction for the next."""

    before: Belief
    predicted: Array  # (atom, n)
    whiteners: Array  # (atom, n, n), of the predicted covariances
    gains: Array  # (atom, n, n), from a whitened gap at the next row to the shift at this one
    angles: Array  # (n,)

    @classmethod
    def of(cls, before: Belief, means: Array, covariances: Array, cross: Array, angles: Array) -> "Link":
        """`cross` is cov(next state, state)."""
        whiteners = _inverted(cholesky(covariances, len(angles)))
        return cls(before, means, whiteners, cross.mT @ whiteners.mT, angles)

    def origins(self, later: Array) -> tuple[Array, Array, Array]:
        """For `later` points (point, n): each atom's share (atom, point), the whitened gaps (atom, point, n), and
        whether the point follows from this row at all (point,)."""
        return _origins(self.before.weights, self.predicted, self.whiteners, self.angles, plain(later))

    def smoothed(self, later: Belief) -> tuple[Array, Array, Array]:
        """The weights, means and covariances at this row."""
        assert later.covariances is not None
        shares, white, follows = self.origins(later.points.T)
        weights, gaps, within, between = _pooled(shares * later.weights + 1e-300, white, follows, later.covariances)
        change = self.whiteners @ within @ self.whiteners.mT + between
        means = self.before.points.T + (self.gains @ gaps)[..., 0]
        return weights, means, self.before.covariances + self.gains @ change @ self.gains.mT

    def earlier(self, later: Array, rng: np.random.Generator | None) -> Array:
        """A draw (point, n) of this row's state for each `later` one, or with no `rng` the likeliest."""
        shares, white, follows = self.origins(later)
        chosen, covariances = choose(shares, rng), self.before.covariances
        assert covariances is not None
        means = _shifted(self.before.points.T[chosen], self.gains, chosen, white[chosen, np.arange(len(later))])
        left = covariances - self.gains @ self.gains.mT
        if follows.all():
            return scatter(means, left, chosen, rng)
        return scatter(means, np.concatenate([covariances, left]), chosen + follows * len(left), rng)


def choose(shares: Array, rng: np.random.Generator | None) -> Array:
    """One atom for each column of `shares` (atom, point)."""
    return np.asarray(shares.argmax(0) if rng is None else (shares.cumsum(0)[:-1] < rng.random(len(shares.T))).sum(0))


def scatter(means: Array, covariances: Array, chosen: Array, rng: np.random.Generator | None) -> Array:
    """Add to each of the `means` (point, n) noise of its `chosen` covariance."""
    if rng is None:
        return means
    variances, axes = np.linalg.eigh(covariances)  # as given the next state, some directions have no variance
    return _shifted(means, axes * np.sqrt(np.maximum(variances, 0))[:, None], chosen, rng.standard_normal(means.shape))


@compiled
def _shifted(points: Array, matrices: Array, chosen: Array, steps: Array) -> Array:
    """Each of the `points` plus its `chosen` matrix times its step."""
    moved = np.empty(points.shape)
    for p in range(len(points)):
        for i in range(points.shape[1]):
            total = points[p, i]
            for j in range(points.shape[1]):
                total += matrices[chosen[p], i, j] * steps[p, j]
            moved[p, i] = total
    return moved


@compiled
def _inverted(roots: Array) -> Array:
    """Lower triangles, by forward substitution. `whiten` would not do, as a prediction may have no variance at all."""
    inverses = np.zeros(roots.shape)
    for k in range(len(roots)):
        for i in range(roots.shape[1]):
            for m in range(i):
                for j in range(m + 1):
                    inverses[k, i, j] -= roots[k, i, m] / roots[k, i, i] * inverses[k, m, j]
            inverses[k, i, i] = 1 / roots[k, i, i]
    return inverses


@compiled
def _origins(
    weights: Array, predicted: Array, whiteners: Array, angles: Array, later: Array
) -> tuple[Array, Array, Array]:
    (count, size), points = predicted.shape, len(later)
    shares, white, follows = np.empty((count, points)), np.zeros((count, points, size)), np.zeros(points, np.bool_)
    gap = np.empty(size)
    for k in range(count):
        height = math.log(weights[k] + 1e-300)
        for i in range(size):
            height += math.log(whiteners[k, i, i])
        for p in range(points):
            distance = 0.0
            for i in range(size):
                gap[i] = later[p, i] - predicted[k, i]
                gap[i] -= TURN * round(gap[i] / TURN) if angles[i] else 0.0
                for j in range(i + 1):
                    white[k, p, i] += whiteners[k, i, j] * gap[j]
                distance += white[k, p, i] ** 2
            shares[k, p], follows[p] = height - distance / 2, follows[p] or distance < 3 * size + JUMP
    for p in range(points):
        peak, total = -np.inf, 0.0
        for k in range(count):
            peak = max(peak, shares[k, p])
        for k in range(count):
            shares[k, p] = math.exp(shares[k, p] - peak) if follows[p] else weights[k]
            total += shares[k, p]
            for i in range(0 if follows[p] else size):
                white[k, p, i] = 0.0
        for k in range(count):
            shares[k, p] /= total
    return shares, white, follows


@compiled
def _pooled(masses: Array, white: Array, follows: Array, covariances: Array) -> tuple[Array, Array, Array, Array]:
    """What each atom is handed by the later ones, from `masses` (atom, later atom): its weight, their mean whitened
    gap (n, 1), their mean covariance, and the covariance of their whitened gaps less that of the prediction."""
    count, points, size = white.shape
    weights, gaps = np.zeros(count), np.zeros((count, size, 1))
    within, between = np.zeros((count, size, size)), np.zeros((count, size, size))
    for k in range(count):
        for p in range(points):
            weights[k] += masses[k, p]
        for p in range(points):
            for i in range(size):
                gaps[k, i, 0] += masses[k, p] / weights[k] * white[k, p, i]
        for p in range(points):
            share = masses[k, p] / weights[k]
            for i in range(size):
                for j in range(size):
                    within[k, i, j] += share * follows[p] * covariances[p, i, j]
                    between[k, i, j] += share * (white[k, p, i] - gaps[k, i, 0]) * (white[k, p, j] - gaps[k, j, 0])
                between[k, i, i] -= share * follows[p]
    return weights, gaps, within, between
