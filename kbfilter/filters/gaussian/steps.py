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
LEVEL, SCALE = -2, -1  # places in a linear form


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
def linearise(
    centres: Array, spreads: Array, weights: Array, roots: Array, outputs: Array, angles: Array
) -> tuple[Array, float]:
    """Central differences (Nørgaard, Poulsen and Ravn 2000) of a model's values (output, sigma point).

    For each atom and each of the `outputs`: the slopes (w,), the bends (w,) along the atom's axes, the mean and the
    root mean square spread. Twice the sum of the squared bends is the variance that the slopes miss.
    Also returns the greatest `loss`.
    """
    count, size = roots.shape[:2]
    each, linear, worst = 2 * size + 1, np.empty((count, len(outputs), 2 * size + 2)), 0.0
    for k in range(count):
        for c, j in enumerate(outputs):
            middle = centres[j, k * each]
            level, variance = middle, (each - 1) * spreads[j, k * each] ** 2
            for axis in range(size):
                at = k * each + 1 + 2 * axis
                ahead, behind = centres[j, at] - middle, centres[j, at + 1] - middle
                if angles[j]:
                    ahead, behind = ahead - TURN * round(ahead / TURN), behind - TURN * round(behind / TURN)
                linear[k, c, axis] = (ahead - behind) / (2 * REACH)
                linear[k, c, size + axis] = (ahead + behind) / (2 * REACH**2)
                level += linear[k, c, size + axis]
                variance += spreads[j, at] ** 2 + spreads[j, at + 1] ** 2
            linear[k, c, LEVEL], linear[k, c, SCALE] = level, math.sqrt(variance / (2 * each - 2))
        for axis in range(size - 1, -1, -1):  # from slopes along the axes to slopes along the coordinates
            sharpness = 1 / roots[k, axis, axis]
            for c in range(len(outputs)):
                slope = linear[k, c, axis] = linear[k, c, axis] * sharpness
                for i in range(axis):
                    linear[k, c, i] -= slope * roots[k, axis, i]
            worst = max(worst, loss(weights, linear, k, axis))
    return linear, worst


@compiled
def loss(weights: Array, linear: Array, atom: int, axis: int) -> float:
    """The nats that linearising loses along one axis of an atom, times the root of its weight."""
    total, place = 0.0, linear.shape[2] // 2 - 1 + axis
    for c in range(linear.shape[1]):
        total += (linear[atom, c, place] / linear[atom, c, SCALE]) ** 2
    return math.sqrt(weights[atom]) * total


@compiled
def advance(
    means: Array,
    covariances: Array,
    linear: Array,
    loadings: Array,
    noise_mean: Array,
    noise: Array,
    kept: Array,
    gains: Array,
) -> tuple[Array, Array, Array]:
    """The prediction z' = kept ∘ z + gains ∘ v, where the velocity v repeats down the visible coordinates.

    A hidden coordinate gains the noise that keeps its variance at 1. Also returns cov(v, z), (atom, d, n).
    """
    count, size, seen = len(linear), linear.shape[1], linear.shape[2] // 2 - 1
    width, hidden = means.shape[1], loadings.shape[1]
    moved, after, cross = np.empty(means.shape), np.empty(covariances.shape), np.zeros((count, size, width))
    row, own, velocity = np.empty((size, seen + hidden)), np.empty((size, size)), np.empty(size)
    for k in range(count):
        for i in range(size):
            velocity[i] = linear[k, i, LEVEL] + linear[k, i, SCALE] * noise_mean[i]
            for m in range(seen + hidden):
                row[i, m] = linear[k, i, m] if m < seen else linear[k, i, SCALE] * loadings[i, m - seen]
                velocity[i] += row[i, m] * means[k, m] * (m >= seen)
                for j in range(width):
                    cross[k, i, j] += row[i, m] * covariances[k, m, j]
            for j in range(i + 1):
                total = linear[k, i, SCALE] * linear[k, j, SCALE] * noise[i, j]
                for m in range(seen + hidden):
                    total += cross[k, i, m] * row[j, m]
                for m in range(seen):
                    total += 2 * linear[k, i, seen + m] * linear[k, j, seen + m]
                own[i, j] = own[j, i] = total
        for i in range(width):
            moved[k, i] = kept[i] * means[k, i] + (gains[i] * velocity[i % size] if i < seen else 0.0)
            for j in range(width):
                after[k, i, j] = kept[i] * kept[j] * covariances[k, i, j]
            after[k, i, i] += (1 - kept[i] ** 2) * (i >= seen)
        for i in range(seen):
            moving = i % size
            for j in range(width):
                shared = gains[i] * cross[k, moving, j] * kept[j]
                after[k, i, j] += shared
                after[k, j, i] += shared
            for first in range(0, seen, size):
                for j in range(size):
                    after[k, i, first + j] += gains[i] * gains[first + j] * own[moving, j]
    return moved, after, cross


@compiled
def correct(
    weights: Array,
    means: Array,
    covariances: Array,
    linear: Array,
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
    count, width, seen = len(means), means.shape[1], linear.shape[2] // 2 - 1
    first = width - loadings.shape[1]
    updated, after, logs, wild = means.copy(), covariances.copy(), np.zeros(count), np.zeros(count)
    row, shared = np.zeros(width), np.empty(width)
    for k in range(count):
        for c, j in enumerate(channels):
            miss, variance = readings[0, j] - linear[k, c, LEVEL], readings[1, j]
            for m in range(seen):
                row[m] = linear[k, c, m]
                miss -= row[m] * (updated[k, m] - means[k, m])
                variance += 2 * linear[k, c, seen + m] ** 2 * min(len(channels), 3)  # as channels bend alike
            for m in range(first, width):
                row[m] = linear[k, c, SCALE] * loadings[j, m - first]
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
            log, pull, sharpness, surprise = _score(miss, max(variance, 0.0), linear[k, c, SCALE], shapes, j, power)
            logs[k], wild[k] = logs[k] + log, wild[k] + (surprise > WILD) / len(channels)
            for i in range(width):
                updated[k, i] += pull * shared[i]
                step = sharpness * shared[i]
                for m in range(width):
                    after[k, i, m] -= step * shared[m]
    peak, best, plain, total, posterior = logs.max(), 0, 1e-300, 1e-300, np.empty(count)
    for k in range(count):
        posterior[k] = weights[k] * math.exp(power * (logs[k] - peak))
        plain, total = plain + weights[k] * math.exp(logs[k] - peak), total + posterior[k]
        best = k if posterior[k] > posterior[best] else best
    for k in range(count):
        posterior[k] /= total
    return posterior, updated, after, peak + math.log(plain), wild[best]


@compiled
def _score(miss: float, variance: float, scale: float, shapes: Array, j: int, power: float) -> tuple[float, ...]:
    """The log density of a miss, minus its first two derivatives, and the miss's square in standard deviations.

    Those derivatives give the exact mean and covariance under any noise (Masreliez 1975). The noise is a mixture, with
    a Cauchy-like floor so that no one reading decides everything. A `power` below 1 widens the noise once the
    plain noise has said which of its components is at work.
    """
    usual = variance
    for k in range(shapes.shape[1]):
        usual += shapes[j, k, 0] * shapes[j, k, 2] * scale**2
    total, pull, bend = 4e-6 / (1 + min(miss**2 / usual, 1024.0) / 64) / math.sqrt(usual), 0.0, 0.0
    for k in range(shapes.shape[1]):
        weight, mean, own = shapes[j, k, 0], shapes[j, k, 1], shapes[j, k, 2]
        if not weight:
            continue
        gap, plain, spread = miss - mean * scale, variance + own * scale**2, variance + own * scale**2 / power
        density, slope = weight * math.exp(-0.5 * min(gap**2 / plain, 200.0)) / math.sqrt(TURN * plain), gap / spread
        total, pull, bend = total + density, pull + density * slope, bend + density * (1 / spread - slope**2)
    return math.log(total), pull / total, bend / total + (pull / total) ** 2, miss**2 / usual
