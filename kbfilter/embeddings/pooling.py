"""From weighted atoms to a density whose smoothing adapts to each mode.

One bandwidth cannot serve a narrow mode beside a wide one. So the atoms are pooled: a pool is smoothed
by a kernel shaped like its own covariance, with its atoms pulled all the way to its mean, which keeps
the first two moments. Starting from one pool, a pool splits in two (by a few steps of EM) whenever that
raises the log score by more than chance would. More atoms therefore resolve more detail, and a Gaussian
cloud stays one Gaussian. All the pools of all the steps are split together, level by level.
"""

from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, blocks, effective_count
from kbfilter.core.compiled import compiled, plain
from kbfilter.embeddings.mixture import Mixture, chain
from kbfilter.embeddings.splitting import best_splits, fallback_share

MOST_LEVELS = 8
FAINT = 1e-12  # an atom with less of a pool's weight is left out
LANES = 32  # loops over atoms are padded to a multiple of this, so that they end on a whole vector


class Resolution(NamedTuple):
    """How finely some atoms resolve the state, and so how much detail a density may take from them."""

    blur: Array  # (coordinate,) the least standard deviation of any component
    fallback: Array  # (coordinate,) the standard deviation to assume where there are only an atom or two
    sharpness: float  # how many independent samples an atom is worth; above 1 for a lattice
    most_atoms: int  # more than this are thinned first
    slight: float = 0.03  # nats; a split that gains less is the last, as a filter's own error hides finer ones


class Pools(NamedTuple):
    """Each pool is a reweighting of one set of atoms, whose positions are measured from `origin`."""

    step: Array  # (pool,) the step that each pool belongs to
    source: Array  # (pool,) its set of atoms
    weights: Array  # (pool, atom), as shares of `mass`
    mass: Array  # (pool,)
    origin: Array  # (pool, coordinate)
    fallback: Array  # (pool, coordinate, coordinate), the covariance to assume where atoms are few
    is_open: Array  # (pool,) whether a further split is worth trying


def pool_atoms(points: Array, weights: Array, resolution: Resolution, most: int) -> Mixture:
    """Fit one mixture of at most `most` components per step. Cost: O(atoms · d² · components) a step.

    points: (step or 1, coordinate, atom).
    weights: (step, atom), non-negative and summing to 1.
    """
    size, atoms = points.shape[1:]
    parts = blocks(len(weights), (size + 2) * (atoms + 20 * size), cells=500_000)
    return chain(
        [_grow(points[rows] if len(points) > 1 else points, weights[rows], resolution, most) for rows in parts]
    )


def _grow(points: Array, weights: Array, resolution: Resolution, most: int) -> Mixture:
    steps, size = np.arange(len(weights)), points.shape[1]
    fallback, ones = np.tile(np.diag(resolution.fallback**2), (len(steps), 1, 1)), np.ones(len(steps))
    pools = Pools(steps, steps % len(points), weights, ones, np.zeros((len(steps), size)), fallback, ones > 0)
    room, leaves = np.full(len(steps), most - 1), []
    for level in range(MOST_LEVELS + 1):
        points, shares, used, mass, mean, covariance = _centred(points, pools)
        count = resolution.sharpness * effective_count(shares).astype(float)
        tried = np.flatnonzero(pools.is_open & (count > 2 * size + 4) & (room[pools.step] > 0) & (level < MOST_LEVELS))
        some = tried if len(tried) < len(mass) else slice(None)  # which copies nothing
        gain, side, within = best_splits(
            points[some], shares[some], used[some], covariance[some], resolution.blur, count[some]
        )
        kept = np.flatnonzero((gain > 0) & (_rank_within(pools.step[tried], -gain) < room[pools.step[tried]]))
        split = tried[kept]
        stays = np.delete(np.arange(len(mass)), split)
        smoothed = covariance + fallback_share(count, size)[:, None, None] * pools.fallback
        leaves.append((pools.step[stays], mass[stays], mean[stays], smoothed[stays]))
        if not len(split):
            break
        np.subtract.at(room, pools.step[split], 1)
        halves = np.concatenate([shares[split] * side[kept], shares[split] * (1 - side[kept])])
        split, kept = np.concatenate([split, split]), np.concatenate([kept, kept])
        is_open = gain[kept] > resolution.slight * count[split]
        pools = Pools(pools.step[split], split, halves, mass[split], mean[split], within[kept], is_open)
    step, mass, mean, covariance = (np.concatenate(column) for column in zip(*leaves, strict=True))
    slot = _rank_within(step, -mass)
    pooled = Mixture.blank(len(steps), slot.max(initial=0) + 1, size)
    pooled.weights[step, slot], pooled.means[step, slot] = mass / np.bincount(step, mass)[step], mean
    pooled.covariances[step, slot] = _at_least(covariance, resolution.blur)
    return pooled


def _centred(points: Array, pools: Pools) -> tuple[Array, ...]:
    """Each pool's atoms about its mean, their shares and how many there are; its mass, mean and covariance."""
    count, size, width = len(pools.step), points.shape[1], -(-points.shape[2] // LANES) * LANES
    gaps, shares = np.zeros((count, size, width), np.float32), np.zeros((count, width), np.float32)
    used, mass = np.empty(count, np.intp), np.empty(count)
    mean, covariance = np.empty((count, size)), np.empty((count, size, size))
    atoms = plain(points, np.float32), plain(pools.source, np.intp), plain(pools.weights, np.float32)
    _pack(*atoms, gaps, shares, used, mass, mean, covariance)
    filled = used.max(initial=LANES)
    return gaps[..., :filled], shares[:, :filled], used, pools.mass * mass, pools.origin + mean, covariance


@compiled
def _pack(
    points: Array, source: Array, weights: Array,
    gaps: Array, shares: Array, used: Array, masses: Array, means: Array, covariances: Array,
) -> None:  # fmt: skip
    for pool in range(len(source)):
        count, mass, own = 0, 0.0, source[pool]
        for atom in range(weights.shape[1]):
            if weights[pool, atom] > FAINT:
                shares[pool, count] = weights[pool, atom]
                for j in range(points.shape[1]):
                    gaps[pool, j, count] = points[own, j, atom]
                mass += weights[pool, atom]
                count += 1
        used[pool], masses[pool] = -(-count // LANES) * LANES, mass
        for j in range(points.shape[1]):
            total = 0.0
            for atom in range(count):
                total += np.float64(shares[pool, atom]) * gaps[pool, j, atom]
            means[pool, j] = mean = total / mass
            for atom in range(count):
                gaps[pool, j, atom] -= mean
            for k in range(j + 1):
                total = 0.0
                for atom in range(count):
                    total += np.float64(shares[pool, atom]) * gaps[pool, j, atom] * gaps[pool, k, atom]
                covariances[pool, j, k] = covariances[pool, k, j] = total / mass
        for atom in range(count):
            shares[pool, atom] /= mass


def _at_least(covariance: Array, blur: Array) -> Array:
    frame = np.outer(blur, blur)
    variances, axes = np.linalg.eigh(covariance / frame)
    least = np.maximum(1.0, 1e-12 * variances[:, -1:])
    return np.asarray((axes * np.maximum(variances, least)[:, None]) @ axes.mT * frame)


def _rank_within(groups: Array, keys: Array) -> Array:
    """The position of each entry within its group, by rising key."""
    order = np.lexsort((keys, groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks
