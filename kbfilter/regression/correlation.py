"""The correlation between many channels, from few rows.

A sample correlation has too large a spread of eigenvalues, and the small ones are then trusted far too much. So keep
its axes, and measure the variance along each on rows that did not choose them. This is nonlinear shrinkage by
cross-validation. Folds of whole stretches make it hold for errors that persist, too.
"""

import numpy as np
from scipy.optimize import isotonic_regression

from kbfilter.core.arrays import Array
from kbfilter.regression.ridge import FOLDS

LEAST_VARIANCE = 0.01


def correlations(scores: Array, folds: Array) -> Array | None:
    """(fold + 1, channel, channel), without each fold and then from every row; None if chance explains them all.

    `scores` is (channel, row), NaN where missing. Cost: O(channels² · (rows + channels)).
    """
    whole, together = _pairwise(scores)
    apart = ~np.eye(len(whole), dtype=bool) & (together > 2)
    if (whole**2 * together)[apart].sum() < 1.5 * apart.sum() + 20:
        return None
    axes = [np.linalg.eigh(_pairwise(scores[:, folds != fold])[0])[1] for fold in range(FOLDS)]
    held = [(own * (_pairwise(scores[:, folds == fold])[0] @ own)).sum(0) for fold, own in enumerate(axes)]
    variances = isotonic_regression(np.average(held, 0, np.bincount(folds, minlength=FOLDS))).x.clip(LEAST_VARIANCE)
    covariances = np.array([(own * variances) @ own.T for own in (*axes, np.linalg.eigh(whole)[1])])
    spreads = np.sqrt(covariances.diagonal(0, 1, 2))
    return np.asarray(covariances / (spreads[:, None] * spreads[..., None]))


def _pairwise(scores: Array) -> tuple[Array, Array]:
    """Each pair's correlation about 0 over the rows that have both, and the number of those rows."""
    present, known = np.isfinite(scores).astype(float), np.nan_to_num(scores)
    together, energy = present @ present.T, known**2 @ present.T
    raw = known @ known.T / np.sqrt(np.maximum(energy * energy.T, 1e-12)) * (together > 2)
    np.fill_diagonal(raw, 1)
    return raw, together
