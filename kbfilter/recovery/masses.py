"""The mass of a box, by quasi-Monte Carlo. Its cost grows with d², however many of the coordinates are folded."""

import math
from functools import cache

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.embeddings.mixture import sobol
from kbfilter.embeddings.space import TURN
from kbfilter.recovery.density import Density
from kbfilter.recovery.folding import sweep
from kbfilter.recovery.marginals import between

POINTS = 1024
FEWEST_POINTS = 16


def probability(density: Density, lower: Array, upper: Array) -> Array:
    """The mass (step,) between corners (step, coordinate). An angle runs upwards from lower to upper."""
    space = density.space
    is_whole = space.angles & ~(upper - lower < TURN)
    lower = np.where(is_whole, -np.pi, lower).clip(space.low, space.high)
    upper = np.where(is_whole, np.pi, upper).clip(lower, space.high)
    is_open = (is_whole | ((lower == space.low) & (upper == space.high))).all(0)
    if is_open.all():
        return np.ones(len(density))
    density, lower, upper = density.marginal(np.flatnonzero(~is_open)), lower[:, ~is_open], upper[:, ~is_open]
    return density.each(lambda part, steps: mass_by_conditioning(part, lower[steps], upper[steps], POINTS))


def mass_by_conditioning(density: Density, lower: Array, upper: Array, points: int) -> Array:
    """Draw one coordinate at a time inside the box, and multiply the chances of being there (Genz 1992).

    It suits a box of any mass. A component gets fewer than `points` draws where less is at stake.
    """
    weights, means, _, periods, mirrors = density.marginals
    alone = between(density, lower, upper)
    # Whatever the correlation, a component's mass lies in a range this wide. Most components need nothing more.
    stakes = weights * (alone.min(2) - np.maximum(1 - (1 - alone).sum(2), 0))
    portions = stakes / stakes.sum(1, keepdims=True).clip(1e-300)
    counts = 2 ** np.ceil(np.log2(np.maximum(points * portions, FEWEST_POINTS))) * (stakes > 1e-6)
    masses, uniforms = alone.prod(2), sobol(points, density.space.size)
    box, roots = (plain(lower), plain(upper)), plain(density.mixture.roots)
    _condition(means, roots, periods, mirrors, *box, plain(counts, np.intp), uniforms, np.empty(len(periods)), masses)
    return np.asarray((weights * masses).sum(1).clip(0, 1))


@compiled
def _condition(
    means: Array, roots: Array, periods: Array, mirrors: Array, lower: Array, upper: Array,
    counts: Array, uniforms: Array, normals: Array, masses: Array,
) -> None:  # fmt: skip
    for t in range(len(counts)):
        for k in range(counts.shape[1]):
            total = 0.0
            for n in range(counts[t, k]):
                chance = 1.0
                for j in range(len(periods)):
                    mean, spread, start, end = means[t, k, j], roots[t, k, j, j], lower[t, j], upper[t, j]
                    for i in range(j):
                        mean += roots[t, k, j, i] * normals[i]
                    inside = sweep(mean, spread, start, end, periods[j], mirrors[j], math.inf)
                    chance *= inside
                    if j + 1 < len(periods):
                        uniform = uniforms[n, j - 1] if j else (n + 0.5) / counts[t, k]
                        drawn = sweep(mean, spread, start, end, periods[j], mirrors[j], uniform * inside)
                        normals[j] = (drawn - mean) / spread
                total += chance
                masses[t, k] = total / (n + 1)


def mass_by_tails(density: Density, lower: Array, upper: Array, points: int) -> Array:
    """One less the mass beyond the faces, which suits a box that holds most of it (Owen, Maximov and Chertkov 2019).

    The tails add up to too much, as they overlap. So `points` are drawn from the tails, and each counts once over the
    number of tails that it is in. The error is a small part of what lies outside, in any number of coordinates.
    """
    (low, high), mixture = density.ends, density.mixture
    weights = mixture.weights
    tails = np.stack([between(density, low, lower), between(density, upper, high)], 1) * weights[:, None, :, None]
    faces = plain(np.stack([low, lower, upper, high], 1))
    free, outside = _normals(points, mixture.size) @ plain(mixture.roots.mT, np.float32), tails.sum((1, 2, 3))
    _discount(*density.marginals, plain(mixture.covariances), faces, plain(tails), free, outside)
    return np.asarray(1 - outside)


@cache
def _normals(count: int, size: int) -> Array:
    return plain(ndtri(sobol(count, size)), np.float32)


@compiled
def _discount(
    weights: Array, means: Array, spreads: Array, periods: Array, mirrors: Array, covariances: Array,
    faces: Array, tails: Array, free: Array, outside: Array,
) -> None:  # fmt: skip
    """Draws are evenly spaced through the `tails` (step, side, component, coordinate), whose sum is `outside`.

    Each is one of the `free` draws about a component's mean (step, component, draw, coordinate), moved along its
    regression on one coordinate until that lies in the tail.
    """
    for t in range(len(weights)):
        spacing, n, passed = outside[t] / free.shape[2], 0, 0.0
        for cell in range(2 * weights.shape[1] * len(periods)):
            j, side, k = cell % len(periods), cell // len(periods) % 2, cell // (2 * len(periods))
            while n < free.shape[2] and (n + 0.5) * spacing < passed + tails[t, side, k, j]:
                mean, spread, stop = means[t, k, j], spreads[t, k, j], ((n + 0.5) * spacing - passed) / weights[t, k]
                start, end = faces[t, 2 * side, j], faces[t, 2 * side + 1, j]
                drawn = sweep(mean, spread, start, end, periods[j], mirrors[j], stop)
                move, overlaps = (drawn - mean - free[t, k, n, j]) / (spread * spread), 0
                for i in range(len(periods)):
                    x = means[t, k, i] + free[t, k, n, i] + move * covariances[t, k, j, i]
                    direct, mirrored = x - faces[t, 1, i], 2 * mirrors[i] - x - faces[t, 1, i]
                    if periods[i]:
                        direct -= periods[i] * np.floor(direct / periods[i])
                        mirrored -= periods[i] * np.floor(mirrored / periods[i])
                    width = faces[t, 2, i] - faces[t, 1, i]
                    is_inside = (direct >= 0) & (direct <= width) | (mirrored >= 0) & (mirrored <= width)
                    overlaps += (i != j) & ~is_inside
                outside[t] -= spacing * overlaps / (1 + overlaps)
                n += 1
            passed += tails[t, side, k, j]
