"""Split a series of errors into jitter, white noise and slowly wandering parts.

The Allan variance at a scale m is half the mean square difference of neighbouring means of m rows. Each kind of
error has its own curve of it, and curves add, so the parts are a non-negative regression (the generalised method of
wavelet moments; Guerrier et al. 2013). Unlike a likelihood one row ahead, it sees a small drift that adds up.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from kbfilter.core.arrays import Array

LIFETIMES = np.array([1.5, 4, 12, 40, 120, 400, 1200])  # rows
MOST_PARTS = 2
PART_PRICE = 3.0  # nats
MOST_FREEDOM = 200  # of any one scale, so that the shortest do not decide everything
LEAST_WHITE = 0.01  # of the variance at the shortest scale


class Parts(NamedTuple):
    """Variances. The wandering parts are first-order processes, e_t = ρ e_{t−1} + noise."""

    jitter: float  # of a white noise whose differences are in the series
    white: float
    wandering: Array
    persistence: Array  # ρ for each wandering part


def split_errors(errors: Array, with_jitter: bool = False) -> Parts:
    """`errors` (row,) is NaN where missing. Cost: O(rows · log rows)."""
    seen = np.flatnonzero(np.isfinite(errors))
    values = errors[seen]
    scales = 2 ** np.arange(max(len(values) // 8, 1).bit_length())
    if len(scales) < 3 or not values.any():
        return Parts(0.0, float(np.mean(values**2)) if len(values) else 1.0, np.zeros(0), np.zeros(0))
    sums = np.r_[0, values.cumsum()]
    # The plain mean square comes last, as it alone sees what is slower than every scale.
    found = np.array([np.mean((sums[2 * m :] - 2 * sums[m:-m] + sums[: -2 * m]) ** 2) / (2 * m * m) for m in scales])
    found, freedom = np.r_[found, np.mean(values**2)], np.r_[np.minimum(len(values) / scales, MOST_FREEDOM), 30]
    persistence = np.exp(-1 / LIFETIMES[len(values) > LIFETIMES])
    wandering = [np.r_[_allan_variance(rho, scales), 1] for rho in persistence]
    curves = np.array([np.r_[3 / scales**2, 2] * with_jitter, np.r_[1 / scales, 1], *wandering]).T

    def fitted(used: list[int]) -> tuple[float, Array]:
        """Maximum likelihood, where each Allan variance is a scaled chi-square."""
        expected, variances = found + 1e-9 * found.max(), np.zeros(curves.shape[1])
        for _ in range(3):
            weights = np.sqrt(freedom) / expected
            variances[used] = nnls(curves[:, used] * weights[:, None], found * weights)[0]
            expected = curves @ variances + 1e-9 * found.max()
        return float(freedom @ (found / expected + np.log(expected))) / 2, variances

    cost, variances = fitted(list(range(curves.shape[1])))
    while optional := [k for k in np.flatnonzero(variances).tolist() if k != 1]:
        without = [fitted([1, *(other for other in optional if other != k)]) for k in optional]
        simpler = min(without, key=lambda fit: fit[0])
        if simpler[0] > cost + PART_PRICE and np.count_nonzero(variances[2:]) <= MOST_PARTS:
            break
        cost, variances = simpler
    used, spacing = variances[2:] > 0, np.median(np.diff(seen))
    white = max(variances[1], LEAST_WHITE * found[0])
    return Parts(variances[0], white, variances[2:][used], persistence[used] ** (1 / spacing))


def _allan_variance(rho: float, scales: Array) -> Array:
    """Of a first-order process of unit variance."""
    ends = rho * (3 - 4 * rho**scales + rho ** (2 * scales))
    return np.asarray((scales * (1 - rho**2) - ends) / (scales * (1 - rho)) ** 2)
