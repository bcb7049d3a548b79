"""The Kalman steps of Gaussian atoms: `means` (atom, n) and `covariances` (atom, n, n).

The model sees the first w coordinates. The motion's hidden errors come next, and the sensor's last.
"""

import math

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled

REACH = math.sqrt(3)  # of the sigma points, in standard deviations; it matches a Gaussian's fourth moment
TURN = 2 * math.pi
WILD = 16.0  # squared standard deviations


@compiled
def cholesky(covariances: Array, size: int) -> Array:
    """Lower factors (atom, size, size) of the leading blocks. A direction with no variance gets a trace of it."""
    roots = np.zeros((len(covariances), size, size))
    for k in range(len(covariances)):
        for i in range(size):
            for j in range(i + 1):
                rest = covariances[k, i, j]
                for m in range(j):
                    rest -= roots[k, i, m] * roots[k, j, m]
                least = 1e-12 * abs(covariances[k, i, i]) + 1e-18
                roots[k, i, j] = math.sqrt(max(rest, least)) if i == j else rest / roots[k, j, j]
    return roots


@compiled
def sigma_points(means: Array, covariances: Array, size: int) -> tuple[Array, Array]:
    """Points (size, atom × (2 size + 1)), each atom's mean and then a pair along each of its axes; and those axes."""
    roots, each = cholesky(covariances, size), 2 * size + 1
    points = np.empty((size, len(means) * each))
    for k in range(len(means)):
        for i in range(size):
            points[i, k * each] = means[k, i]
            for axis in range(size):
                points[i, k * each + 1 + 2 * axis] = means[k, i] + REACH * roots[k, i, axis]
                points[i, k * each + 2 + 2 * axis] = means[k, i] - REACH * roots[k, i, axis]
    return points, roots


@compiled
def linearise(centres: Array, spreads: Array, roots: Array, outputs: Array, angles: Array) -> tuple[Array, ...]:
    """Central differences (Nørgaard, Poulsen and Ravn 2000) of a model's values (output, sigma point).

    For each atom and each of the `outputs`: the mean, the root mean square spread, the slopes (w,), and the bends (w,)
    along the atom's axes. Twice the sum of the squared bends is the variance that the slopes miss.
    """
    count, size = roots.shape[:2]
    each, shape = 2 * size + 1, (count, len(outputs))
    levels, scales, slopes, bends = np.empty(shape), np.empty(shape), np.empty((*shape, size)), np.empty((*shape, size))
    for k in range(count):
        for c, j in enumerate(outputs):
            middle = centres[j, k * each]
            levels[k, c], variance = middle, (each - 1) * spreads[j, k * each] ** 2
            for axis in range(size - 1, -1, -1):
                at = k * each + 1 + 2 * axis
                ahead, behind = centres[j, at] - middle, centres[j, at + 1] - middle
                if angles[j]:
                    ahead, behind = ahead - TURN * round(ahead / TURN), behind - TURN * round(behind / TURN)
                bends[k, c, axis] = (ahead + behind) / (2 * REACH**2)
                levels[k, c] += bends[k, c, axis]
                variance += spreads[j, at] ** 2 + spreads[j, at + 1] ** 2
                slope = (ahead - behind) / (2 * REACH)
                for i in range(axis + 1, size):
                    slope -= slopes[k, c, i] * roots[k, i, axis]
                slopes[k, c, axis] = slope / roots[k, axis, axis]
            scales[k, c] = math.sqrt(variance / (2 * each - 2))
    return levels, scales, slopes, bends


@compiled
def advance(
    means: Array,
    covariances: Array,
    linear: tuple[Array, ...],
    loadings: Array,
    noise_mean: Array,
    noise: Array,
    kept: Array,
    gains: Array,
) -> tuple[Array, Array, Array]:
    """The prediction z' = kept ∘ z + gains ∘ v, where the velocity v repeats down the visible coordinates.

    A hidden coordinate gains the noise that keeps its variance at 1. Also returns cov(v, z), (atom, d, n).
    """
    levels, scales, slopes, bends = linear
    count, size, seen = slopes.shape
    width, hidden = means.shape[1], loadings.shape[1]
    moved, after, cross = np.empty(means.shape), np.empty(covariances.shape), np.zeros((count, size, width))
    row, own, velocity = np.empty((size, seen + hidden)), np.empty((size, size)), np.empty(size)
    for k in range(count):
        for i in range(size):
            velocity[i] = levels[k, i] + scales[k, i] * noise_mean[i]
            for m in range(seen + hidden):
                row[i, m] = slopes[k, i, m] if m < seen else scales[k, i] * loadings[i, m - seen]
                velocity[i] += row[i, m] * means[k, m] * (m >= seen)
                for j in range(width):
                    cross[k, i, j] += row[i, m] * covariances[k, m, j]
            for j in range(i + 1):
                total = scales[k, i] * scales[k, j] * noise[i, j]
                for m in range(seen + hidden):
                    total += cross[k, i, m] * row[j, m]
                for m in range(seen):
                    total += 2 * bends[k, i, m] * bends[k, j, m]
                own[i, j] = own[j, i] = total
        for i in range(width):
            moved[k, i] = kept[i] * means[k, i] + (gains[i] * velocity[i % size] if i < seen else 0.0)
            for j in range(width):
                after[k, i, j] = kept[i] * kept[j] * covariances[k, i, j]
            after[k, i, i] += (1 - kept[i] ** 2) * (i >= seen)
        for i in range(seen):
            for j in range(width):
                shared = gains[i] * cross[k, i % size, j] * kept[j]
                after[k, i, j] += shared + (gains[i] * gains[j] * own[i % size, j % size] if j < seen else 0.0)
                after[k, j, i] += shared
    return moved, after, cross


@compiled
def correct(
    weights: Array,
    means: Array,
    covariances: Array,
    linear: tuple[Array, ...],
    channels: Array,
    readings: Array,
    angles: Array,
    loadings: Array,
    shapes: Array,
    power: float,
) -> tuple[Array, Array, Array, float, float]:
    """Bayes' rule, one channel at a time. `readings` is (2, every channel): the values, and any extra noise.

    Returns the new atoms, the log likelihood, and the share of the channels that were wild for the best atom.
    """
    levels, scales, slopes, bends = linear
    count, width, seen, first = len(means), means.shape[1], slopes.shape[2], means.shape[1] - loadings.shape[1]
    updated, after, logs, wild = means.copy(), covariances.copy(), np.zeros(count), np.zeros(count)
    row, shared = np.zeros(width), np.empty(width)
    for k in range(count):
        for c, j in enumerate(channels):
            miss, variance = readings[0, j] - levels[k, c], readings[1, j]
            for m in range(seen):
                row[m] = slopes[k, c, m]
                miss -= row[m] * (updated[k, m] - means[k, m])
                variance += 2 * bends[k, c, m] ** 2 * min(len(channels), 3)  # the channels' bends are not independent
            for m in range(first, width):
                row[m] = scales[k, c] * loadings[j, m - first]
                miss -= row[m] * updated[k, m]
            if angles[j]:
                miss -= TURN * round(miss / TURN)
            for i in range(width):
                shared[i] = 0.0
            for m in range(width):
                for i in range(width if row[m] else 0):
                    shared[i] += row[m] * after[k, m, i]
            for m in range(width):
                variance += row[m] * shared[m]
            log, pull, sharpness, surprise = _score(miss, max(variance, 0.0), scales[k, c], shapes[j], power)
            logs[k], wild[k] = logs[k] + log, wild[k] + (surprise > WILD) / len(channels)
            for i in range(width):
                updated[k, i] += pull * shared[i]
                for m in range(width):
                    after[k, i, m] -= sharpness * shared[i] * shared[m]
    peak, best, plain, total, posterior = logs.max(), 0, 1e-300, 1e-300, np.empty(count)
    for k in range(count):
        posterior[k] = weights[k] * math.exp(power * (logs[k] - peak))
        plain, total = plain + weights[k] * math.exp(logs[k] - peak), total + posterior[k]
        best = k if posterior[k] > posterior[best] else best
    for k in range(count):
        posterior[k] /= total
    return posterior, updated, after, peak + math.log(plain), wild[best]


@compiled
def _score(miss: float, variance: float, scale: float, shape: Array, power: float) -> tuple[float, float, float, float]:
    """The log density of a miss, minus its first two derivatives, and the miss's square in standard deviations.

    Those derivatives give the exact mean and covariance under any noise (Masreliez 1975). The noise is a mixture, with
    a Cauchy-like floor so that no one reading decides everything. A `power` below 1 widens the noise once the
    plain noise has said which of its components is at work.
    """
    usual = variance
    for weight, _, own in shape:
        usual += weight * own * scale**2
    total, pull, bend = 4e-6 / (1 + min(miss**2 / usual, 1024.0) / 64) / math.sqrt(usual), 0.0, 0.0
    for weight, mean, own in shape:
        gap, plain, spread = miss - mean * scale, variance + own * scale**2, variance + own * scale**2 / power
        density, slope = weight * math.exp(-0.5 * min(gap**2 / plain, 200.0)) / math.sqrt(TURN * plain), gap / spread
        total, pull, bend = total + density, pull + density * slope, bend + density * (1 / spread - slope**2)
    return math.log(total), pull / total, bend / total + (pull / total) ** 2, miss**2 / usual
