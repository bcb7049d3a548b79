"""Several series as sums of hidden first-order processes, and the Kalman filter that follows those.

    v_t = L h_t + white noise,    h_t = ρ ⊙ h_{t−1} + √(1 − ρ²) ⊙ white noise,

so every hidden process has unit variance, and any part of a step can be taken by raising ρ to that power.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.regression.persistence import split_errors

LEAST_VARIANCE = 1e-6  # of series whose variance is about 1


@stored("hidden-moments")
@dataclass(frozen=True)
class Moments:
    """A Gaussian belief about the hidden processes."""

    mean: Array  # (hidden,)
    covariance: Array  # (hidden, hidden)

    @classmethod
    def stationary(cls, size: int) -> "Moments":
        return cls(np.zeros(size), np.eye(size))

    def copy(self) -> "Moments":
        return Moments(self.mean.copy(), self.covariance.copy())


class Tracked(NamedTuple):
    """Each is (row, series)."""

    predicted: Array  # given the earlier rows, and the cells of this row that were taken first
    predicted_variances: Array
    filled: Array  # the value, or where that is missing, its mean given this row and the earlier ones
    filled_variances: Array


@stored("processes")
@dataclass(frozen=True)
class Processes:
    loadings: Array  # (series, hidden) L
    persistence: Array  # (hidden,) ρ
    noise: Array  # (series,) variances

    @classmethod
    def fit(cls, series: Array, most_factors: int) -> "Processes":
        """From `series` (row, series) about 0, in time order and with no gaps.

        The leading principal components are turned so that their steps are uncorrelated too, which parts the slow from
        the fast (min/max autocorrelation factors; Switzer and Green 1984). Each factor is then split on its own.
        """
        variances, axes = np.linalg.eigh(series.T @ series / len(series))
        deviations = np.sqrt(variances[-most_factors:].clip(LEAST_VARIANCE))
        axes = axes[:, -most_factors:]
        components = series @ axes / deviations
        steps = np.diff(components, axis=0)
        rotation = np.linalg.eigh(steps.T @ steps)[1]
        loadings, persistence = [], []
        for direction, factor in zip(((axes * deviations) @ rotation).T, (components @ rotation).T, strict=True):
            parts = split_errors(factor)
            loadings.append(np.outer(direction, np.sqrt(np.r_[parts.wandering, parts.white + LEAST_VARIANCE])))
            persistence.append(np.r_[parts.persistence, 0])
        unexplained = (series**2).mean(0) - axes**2 @ deviations**2
        return cls(plain(np.hstack(loadings)), np.concatenate(persistence), unexplained.clip(LEAST_VARIANCE))

    def track(self, belief: Moments, values: Array, elapsed: Array, order: Array) -> tuple[Tracked, Moments]:
        """Filter `values` (row, series), NaN where missing. A row's cells are taken one at a time, in this `order`.

        Cost: O(series · hidden²) a row.
        """
        belief = belief.copy()
        tracked = np.zeros((4, *values.shape))
        model = self.loadings, self.persistence, self.noise
        _track(*model, plain(values), plain(elapsed), order, belief.mean, belief.covariance, tracked)
        return Tracked(*tracked), belief


@compiled
def predict(mean: Array, covariance: Array, kept: Array) -> None:
    """In place, m ← a ⊙ m and P ← I + a (P − I) aᵀ, where a = ρ^elapsed is what is `kept` of each process."""
    for i in range(len(mean)):
        mean[i] *= kept[i]
        for j in range(len(mean)):
            covariance[i, j] *= kept[i] * kept[j]
        covariance[i, i] += 1 - kept[i] * kept[i]


@compiled
def update(
    mean: Array, covariance: Array, loading: Array, value: float, noise: float, cross: Array
) -> tuple[float, float]:
    """In place, Kalman's (1960) update by one `value` = `loading` · h + noise. A NaN changes nothing.

    Returns the mean and variance that the value had beforehand. `cross` (hidden,) is working space.
    """
    expected = 0.0
    variance = noise
    for i in range(len(mean)):
        total = 0.0
        for j in range(len(mean)):
            total += covariance[i, j] * loading[j]
        cross[i] = total
        expected += loading[i] * mean[i]
        variance += loading[i] * total
    variance = max(variance, noise)
    if not np.isnan(value):
        for i in range(len(mean)):
            gain = cross[i] / variance
            mean[i] += gain * (value - expected)
            for j in range(len(mean)):
                covariance[i, j] -= gain * cross[j]
    return expected, variance


@compiled
def _track(
    loadings: Array, persistence: Array, noise: Array, values: Array, elapsed: Array, order: Array,
    mean: Array, covariance: Array, tracked: Array,
) -> None:  # fmt: skip
    cross = np.empty(len(mean))
    kept = np.empty(len(mean))
    for t in range(len(values)):
        for i in range(len(mean)):
            kept[i] = persistence[i] if elapsed[t] == 1 else persistence[i] ** elapsed[t]
        predict(mean, covariance, kept)
        for c in order:
            tracked[0, t, c], tracked[1, t, c] = update(mean, covariance, loadings[c], values[t, c], noise[c], cross)
            tracked[2, t, c] = values[t, c]
        for c in order:
            if np.isnan(values[t, c]):
                tracked[2, t, c], tracked[3, t, c] = update(mean, covariance, loadings[c], np.nan, noise[c], cross)
