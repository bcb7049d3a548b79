"""Gaussian atoms given some of their coordinates: a Kalman update with a noiseless reading of each."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.space import wrap_where
from kbfilter.filters.known import EXACT, jump


def conditioned(
    weights: Array, means: Array, covariances: Array, known: Array, angles: Array
) -> tuple[Array, Array, Array]:
    """`known` (coordinate,) is NaN where it is not. Cost: O(atoms · n² · known coordinates)."""
    given = np.flatnonzero(np.isfinite(known))
    gaps = wrap_where(angles[given], known[given] - means[:, given])
    covariances = covariances.copy()
    covariances[:, given, given] += jump(gaps, covariances[:, given, given]).min(0)
    own = covariances[:, given][..., given]
    gains = np.linalg.solve(own, covariances[:, given]).mT
    distances = np.vecdot(gaps, np.linalg.solve(own, gaps[..., None])[..., 0])
    logs = np.log(weights + 1e-300) - (distances + np.linalg.slogdet(own)[1]) / 2
    weights = np.exp((logs - logs.max()).clip(-600))
    covariances -= gains @ covariances[:, given]
    covariances[:, given] = covariances[..., given] = 0
    covariances = (covariances + covariances.mT) / 2 + EXACT * np.eye(means.shape[1])
    return weights / weights.sum(), means + (gains @ gaps[..., None])[..., 0], covariances
