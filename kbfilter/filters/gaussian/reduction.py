"""Keep the Gaussian atoms few, and each narrow enough for the model to be nearly linear across it."""

import math

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.filters.gaussian.steps import TURN, cholesky, loss

SIDE_WEIGHT, SIDE_STEP = 0.2, 1.25  # three atoms that match a Gaussian's variance, and nearly its kurtosis
CURVED = 0.03  # nats that linearising may lose at one atom, times the root of its weight
SAME = 0.15  # the cost below which two atoms always merge
NEGLIGIBLE = 1e-9


@compiled
def split(
    weights: Array, means: Array, covariances: Array, roots: Array, linear: Array, most: int
) -> tuple[Array, Array, Array]:
    """Split in three the atoms across which a model bends most, along that axis, up to `most` atoms in all."""
    count, width, seen = len(weights), means.shape[1], roots.shape[1]
    losses, axes = np.zeros(count), np.zeros(count, np.int64)
    for k in range(count):
        for axis in range(seen):
            own = loss(weights, linear, k, axis)
            if own > losses[k]:
                losses[k], axes[k] = own, axis
    added = 0
    for k in range(count):
        added += 2 * (losses[k] > CURVED and count + added + 2 <= most)
    total = count + added
    masses, centres, spreads = np.empty(total), np.empty((total, width)), np.empty((total, width, width))
    white, step, spare = np.empty(seen), np.empty(width), count
    for _ in range(count):
        k = int(losses.argmax())
        losses[k], is_split = -1.0, spare < total
        for i in range(width):  # each coordinate's covariance with the axis
            for j in range(axes[k] + 1):
                white[j] = covariances[k, j, i]
                for m in range(j):
                    white[j] -= roots[k, j, m] * white[m]
                white[j] /= roots[k, j, j]
            step[i] = SIDE_STEP * white[axes[k]] * is_split
        for side in range(3 if is_split else 1):
            to = spare + side - 1 if side else k
            masses[to] = weights[k] * (SIDE_WEIGHT if side else 1 - 2 * SIDE_WEIGHT * is_split)
            for i in range(width):
                centres[to, i] = means[k, i] + (0, 1, -1)[side] * step[i]
                for j in range(width):
                    spreads[to, i, j] = covariances[k, i, j] - 2 * SIDE_WEIGHT * step[i] * step[j]
        spare += 2 * is_split
    return masses, centres, spreads


@compiled
def merge(weights: Array, means: Array, covariances: Array, angles: Array, most: int) -> tuple[Array, Array, Array]:
    """Merge atoms that are alike, and then the likest until `most` are left, keeping each group's moments.

    A light atom far from the rest is costly to merge, so a mode stays until the evidence makes it negligible.
    `angles` marks the coordinates that are compared.
    """
    count, width = means.shape
    costs, owners, left = _costs(weights, means, covariances, angles), np.arange(count), 0
    for k in range(count):
        owners[k] = k if weights[k] > NEGLIGIBLE else -1
        left += owners[k] == k
    while left > 1:
        light, heavy = divmod(costs.argmin(), count)
        if left <= most and costs[light, heavy] > SAME:
            break
        for k in range(count):
            owners[k] = heavy if owners[k] == light else owners[k]
            costs[light, k] = costs[k, light] = np.inf
        left -= 1
    masses, centres, spreads = np.zeros(left), np.zeros((left, width)), np.zeros((left, width, width))
    gap, to = np.empty(width), 0
    for owner in range(count):
        for k in range(count if owners[owner] == owner else 0):
            if owners[k] == owner:  # one pass, by Welford's recursion
                masses[to] += weights[k]
                share = weights[k] / masses[to]
                for i in range(width):
                    gap[i] = means[k, i] - centres[to, i]
                    if i < len(angles) and angles[i]:
                        gap[i] -= TURN * round(gap[i] / TURN)
                    centres[to, i] += share * gap[i]
                for i in range(width):
                    for j in range(width):
                        between = (1 - share) * gap[i] * gap[j]
                        spreads[to, i, j] += share * (covariances[k, i, j] - spreads[to, i, j] + between)
        to += owners[owner] == owner
    return masses, centres, spreads


@compiled
def _costs(weights: Array, means: Array, covariances: Array, angles: Array) -> Array:
    """(light, heavy): the root of the lighter weight times the squared distance, in the heavier atom's own spreads.

    For near atoms, that distance is the MMD under a Gaussian kernel shaped like the heavier one.
    """
    count, seen = len(weights), len(angles)
    roots, costs, white = cholesky(covariances, seen), np.full((count, count), np.inf), np.empty(seen)
    for heavy in range(count):
        for light in range(count):
            if weights[light] > NEGLIGIBLE and (weights[light], heavy) < (weights[heavy], light):
                distance = 0.0
                for i in range(seen):
                    gap = means[light, i] - means[heavy, i]
                    gap -= TURN * round(gap / TURN) if angles[i] else 0.0
                    for j in range(i):
                        gap -= roots[heavy, i, j] * white[j]
                    white[i], ratio = gap / roots[heavy, i, i], roots[light, i, i] / roots[heavy, i, i]
                    distance += white[i] ** 2 + (ratio - 1) ** 2
                costs[light, heavy] = math.sqrt(weights[light]) * min(distance, 1e300)
    return costs


@compiled
def confine(means: Array, covariances: Array, limits: Array) -> None:
    """In place, keep the leading coordinates within bounds, and no wider than they can usefully be."""
    low, high, most_variance = limits[0], limits[1], limits[2]
    for k in range(len(means)):
        for i in range(len(low)):
            means[k, i] = min(max(means[k, i], low[i]), high[i])
            if covariances[k, i, i] > most_variance[i]:
                shrink = math.sqrt(most_variance[i] / covariances[k, i, i])
                for j in range(means.shape[1]):
                    covariances[k, i, j] *= shrink
                    covariances[k, j, i] *= shrink
