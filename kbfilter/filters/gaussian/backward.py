"""The backward pass of Gaussian atoms. With one atom it is the Rauch-Tung-Striebel smoother.

Given the next state, the state is a Gaussian mixture in closed form, so paths are drawn exactly. To smooth, the share
of each atom in that mixture is taken at the mean of each later atom (expectation correction; Barber 2006).
"""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.space import wrap_where
from kbfilter.filters.gaussian.steps import cholesky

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
        whiteners = np.linalg.inv(cholesky(covariances, len(angles)))
        return cls(before, means, whiteners, (whiteners @ cross).mT, angles)

    def origins(self, later: Array) -> tuple[Array, Array, Array]:
        """For `later` points (point, n): each atom's share (atom, point), the whitened gaps (atom, point, n), and
        whether the point follows from this row at all (point,)."""
        white = wrap_where(self.angles, later - self.predicted[:, None]) @ self.whiteners.mT
        distances = (white**2).sum(2)
        follows = distances.min(0) < 3 * len(self.angles) + JUMP
        heights = np.log(self.whiteners.diagonal(0, 1, 2)).sum(1, keepdims=True)
        logs = np.log(self.before.weights[:, None] + 1e-300) + follows * (heights - distances / 2)
        shares = np.exp(logs - logs.max(0))
        return shares / shares.sum(0), white * follows[:, None], follows

    def smoothed(self, later: Belief) -> tuple[Array, Array, Array]:
        """The weights, means and covariances at this row."""
        assert later.covariances is not None
        shares, white, follows = self.origins(later.points.T)
        shares = shares * later.weights + 1e-300
        weights = shares.sum(1)
        shares /= weights[:, None]
        gaps, linked = (shares[:, None] @ white), shares * follows
        within = self.whiteners @ np.tensordot(linked, later.covariances, 1) @ self.whiteners.mT
        change = within + (white - gaps).mT * shares[:, None] @ (white - gaps)
        change -= linked.sum(1)[:, None, None] * np.eye(len(self.angles))
        means = self.before.points.T + (gaps @ self.gains.mT)[:, 0]
        return weights, means, self.before.covariances + self.gains @ change @ self.gains.mT

    def earlier(self, later: Array, rng: np.random.Generator | None) -> Array:
        """A draw (point, n) of this row's state for each `later` one, or with no `rng` the likeliest."""
        shares, white, follows = self.origins(later)
        chosen, points = choose(shares, rng), np.arange(len(later))
        means = self.before.points.T[chosen] + (white @ self.gains.mT)[chosen, points]
        assert self.before.covariances is not None
        left = self.before.covariances - self.gains @ self.gains.mT
        return scatter(means, np.concatenate([self.before.covariances, left]), chosen + follows * len(left), rng)


def choose(shares: Array, rng: np.random.Generator | None) -> Array:
    """One atom for each column of `shares` (atom, point)."""
    return np.asarray(shares.argmax(0) if rng is None else (shares.cumsum(0)[:-1] < rng.random(len(shares.T))).sum(0))


def scatter(means: Array, covariances: Array, chosen: Array, rng: np.random.Generator | None) -> Array:
    """Add to each of the `means` (point, n) noise of its `chosen` covariance."""
    if rng is None:
        return means
    variances, axes = np.linalg.eigh(covariances)  # as given the next state, some directions have no variance
    noise = rng.standard_normal(means.shape) * np.sqrt(variances.clip(0))[chosen]
    return np.asarray(means + (axes[chosen] @ noise[..., None])[..., 0])
