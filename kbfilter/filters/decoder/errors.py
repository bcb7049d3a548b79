"""The decoder's errors as hidden processes, which is what ties its beliefs at different rows together.

The state is x_t = x̂_t + L_t h_t. Part of h is the error that remains with a whole history, whose lifetimes are those of
the held-out errors, and the rest is what a cold start or a gap has cost. With no prior and no known state, h keeps its
stationary distribution. Either one is a linear reading of h, so Kalman's filter and smoother carry it to other rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.compiled import plain
from kbfilter.filters.known import EXACT
from kbfilter.regression.processes import Moments, predict, update

WEAKEST_PRIOR = 0.95  # of the training variance; a prior that is wider only tilts the belief
TYPO, TYPO_SCALE = 0.01, 10.0  # the chance of a mistyped state, and the scale of its Cauchy density in deviations


@dataclass(frozen=True)
class HiddenErrors:
    """Over some rows."""

    usual: Array  # (entry, process) the loadings of an error of unit variance
    persistence: Array  # (process + entry,) of those, and then of what missing history costs
    deviations: Array  # (row, entry) of the error with a whole history
    extra: Array  # (row, entry) the standard deviation that missing history adds
    elapsed: Array  # (row,)
    known: Array | None  # (row, entry) the true errors, NaN where unknown

    def loadings(self, row: int) -> Array:
        """L_t (entry, hidden)."""
        return np.hstack([self.deviations[row, :, None] * self.usual, np.diag(self.extra[row])])

    def stationary(self) -> tuple[Array, Array]:
        """The errors' means (row, entry) and covariances (row, entry, entry), where nothing is known of h."""
        covariances = self._correlation * (self.deviations[:, None] * self.deviations[..., None])
        return np.zeros(self.extra.shape), covariances + self.extra[..., None] ** 2 * np.eye(len(self.usual))

    def at(self, row: int, belief: Moments) -> tuple[Array, Array]:
        """The mean and covariance of one row's error, under a `belief` about h."""
        loadings = self.loadings(row)
        return loadings @ belief.mean, loadings @ belief.covariance @ loadings.T

    def moments(self, beliefs: Sequence[Moments]) -> tuple[Array, Array]:
        """The same for every row."""
        means, covariances = zip(*map(self.at, range(len(beliefs)), beliefs), strict=True)
        return np.array(means), np.array(covariances)

    def filtered(self, before: Moments | None, prior: tuple[Array, Array, Array] | None) -> Iterator[Moments]:
        """The belief after each row. A `prior`, from `prior_as_readings`, is read at the first."""
        belief = before or Moments.stationary(len(self.persistence))
        work = np.empty(len(self.persistence))
        for row, elapsed in enumerate(self.elapsed.tolist()):
            belief = belief.copy()
            predict(belief.mean, belief.covariance, self.persistence**elapsed)
            if prior is not None and not row:
                for axis, value, noise in zip(*prior, strict=True):
                    update(belief.mean, belief.covariance, plain(axis @ self.loadings(0)), value, noise, work)
            if self.known is not None:
                for j in np.flatnonzero(np.isfinite(self.known[row])):
                    belief = _told(belief, self.loadings(row)[j], self.known[row, j])
            yield belief

    def pinned(self, means: Array, covariances: Array) -> tuple[Array, Array]:
        """The errors' moments, with each known state taken as exact on its own row, whatever other rows make of it."""
        if self.known is None:
            return means, covariances
        means, covariances = means.copy(), covariances.copy()
        entries, work = np.eye(means.shape[1]), np.empty(means.shape[1])
        for row, j in np.argwhere(np.isfinite(self.known)).tolist():
            update(means[row], covariances[row], entries[j], self.known[row, j], EXACT, work)
        return means, covariances

    def smoothed(self, filtered: Sequence[Moments], lag: int | None) -> list[Moments]:
        """Given the known states of later rows too: all of them, or those in the next `lag` rows."""
        if self.known is None:
            return list(filtered)
        beliefs = list(filtered)
        told = np.flatnonzero(np.isfinite(self.known).any(1)).tolist()
        for last in told[-1:] if lag is None else told:  # a later known state overwrites the rows that may see it
            first = 0 if lag is None else max(last - lag, 0)
            for row in range(last, first, -1):
                beliefs[row - 1] = self._earlier(filtered[row - 1], beliefs[row], row)
        return beliefs

    def paths(self, filtered: Sequence[Moments], count: int, rng: np.random.Generator) -> Array:
        """Errors (row, path, entry), by forward filtering and backward sampling (Frühwirth-Schnatter 1994)."""
        paths = np.empty((len(filtered), count, len(self.usual)))
        hidden = np.zeros(0)
        for row in reversed(range(len(filtered))):
            mean, covariance = filtered[row].mean, filtered[row].covariance
            if row + 1 < len(filtered):
                predicted, gain = self._link(filtered[row], row + 1)
                mean = mean + (hidden - predicted.mean) @ gain.T
                covariance = covariance - gain @ predicted.covariance @ gain.T
            root = np.linalg.cholesky((covariance + covariance.T) / 2 + 1e-9 * np.eye(len(covariance)))
            hidden = mean + rng.standard_normal((count, len(root))) @ root.T
            paths[row] = hidden @ self.loadings(row).T
        return paths

    def _earlier(self, filtered: Moments, later: Moments, row: int) -> Moments:
        """The step of Rauch, Tung and Striebel (1965), from the smoothed belief at `row` to that at the row before."""
        predicted, gain = self._link(filtered, row)
        mean = filtered.mean + gain @ (later.mean - predicted.mean)
        return Moments(mean, filtered.covariance + gain @ (later.covariance - predicted.covariance) @ gain.T)

    def _link(self, filtered: Moments, row: int) -> tuple[Moments, Array]:
        """The prediction for `row`, and the regression of the processes before it on those at it."""
        kept = self.persistence ** self.elapsed[row]
        predicted = filtered.copy()
        predict(predicted.mean, predicted.covariance, kept)
        return predicted, solve_positive(predicted.covariance, kept[:, None] * filtered.covariance).T

    @cached_property
    def _correlation(self) -> Array:
        return np.asarray(self.usual @ self.usual.T)


def _told(belief: Moments, loading: Array, error: float) -> Moments:
    """After an exact reading of h that may be a typo. The two outcomes are merged by their moments.

    With innovation ν of variance S, gain K and a probability p of no typo, the mean gains p K ν and the covariance
    (p (1 − p) ν² − p S) K Kᵀ, as in probabilistic data association (Bar-Shalom and Tse 1975).
    """
    cross = belief.covariance @ loading
    variance = loading @ cross + EXACT
    innovation = error - loading @ belief.mean
    square = innovation**2 / variance
    if_right = (1 - TYPO) * 3 / 8 * (1 + square / 4) ** -2.5  # Student's t with 4 degrees of freedom
    if_typo = TYPO * TYPO_SCALE / (np.pi * (TYPO_SCALE**2 + square))
    chance = if_right / (if_right + if_typo)
    growth = chance * ((1 - chance) * square - 1) / variance
    return Moments(
        belief.mean + chance * innovation / variance * cross, belief.covariance + growth * np.outer(cross, cross)
    )


def prior_as_readings(prior: Moments, training: Moments) -> tuple[Array, Array, Array]:
    """Readings that turn the `training` distribution into the `prior`: their axes (reading, entry), values and noises.

    A regression's belief already holds the training distribution, so Bayes' rule multiplies it by the ratio of the two.
    Along the axes that whiten one and leave the other with variances λ and means μ, that ratio is the likelihood of
    a reading μ / (1 − λ) with noise λ / (1 − λ).
    """
    whitener = np.linalg.inv(np.linalg.cholesky(training.covariance))
    variances, rotation = np.linalg.eigh(whitener @ prior.covariance @ whitener.T)
    axes = rotation.T @ whitener
    variances = variances.clip(EXACT, WEAKEST_PRIOR)
    values = axes @ training.mean + axes @ (prior.mean - training.mean) / (1 - variances)
    return axes, values, variances / (1 - variances)
