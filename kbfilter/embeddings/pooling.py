"""From weighted atoms to a density whose smoothing adapts to each mode.

One bandwidth cannot serve a narrow mode beside a wide one. So the atoms are pooled: a pool is smoothed
by a kernel shaped like its own covariance, with its atoms pulled all the way to its mean, which keeps
the first two moments. Starting from one pool, a pool splits in two (by a few steps of EM) whenever that
raises the log score by more than chance would. More atoms therefore resolve more detail, and a Gaussian
cloud stays one Gaussian. All the pools of all the steps are split together, level by level.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, blocks, effective_count
from kbfilter.embeddings.mixture import Mixture, chain

EM_STEPS = 4
MOST_LEVELS = 8
SPLIT_COST = 1.2  # nats per added parameter; Akaike's 1, plus a little for trying three starts


class Resolution(NamedTuple):
    """How finely some atoms resolve the state, and so how much detail a density may take from them."""

    blur: Array  # (coordinate,) the least standard deviation of any component
    fallback: Array  # (coordinate,) the standard deviation to assume where there are only an atom or two
    sharpness: float  # how many independent samples an atom is worth; above 1 for a lattice
    most_atoms: int  # more than this are thinned first
    slight: float = 0.03  # nats; a split that gains less is the last, as a filter's own error hides finer ones


class Pools(NamedTuple):
    step: Array  # (pool,) the step that each pool belongs to
    weights: Array  # (pool, atom)
    fallback: Array  # (pool, coordinate, coordinate), the covariance to assume where atoms are few
    is_open: Array  # (pool,) whether a further split is worth trying


def pool_atoms(points: Array, weights: Array, resolution: Resolution, most: int) -> Mixture:
    """Fit one mixture of at most `most` components per step. Cost: O(atoms · d² · components) a step.

    points: (step or 1, coordinate, atom).
    weights: (step, atom), non-negative and summing to 1.
    """
    size, atoms = points.shape[1:]
    points = np.broadcast_to(points, (len(weights), size, atoms))
    parts = blocks(len(weights), atoms * (size + 2) ** 2)
    return chain([_grow(points[rows], weights[rows], resolution, most) for rows in parts])


def _grow(points: Array, weights: Array, resolution: Resolution, most: int) -> Mixture:
    steps, size, _ = points.shape
    fallback = np.broadcast_to(np.diag(resolution.fallback**2), (steps, size, size))
    pools = Pools(np.arange(steps), weights, fallback, np.ones(steps, bool))
    room = np.full(steps, most - 1)
    leaves = []
    for level in range(MOST_LEVELS + 1):
        mass = pools.weights.sum(1, dtype=np.float64)
        share = pools.weights * (1 / mass[:, None])
        atoms = points[pools.step].astype(np.float64)
        mean = atoms @ share[..., None]
        atoms -= mean
        covariance = (atoms * share[:, None]) @ atoms.mT
        count = resolution.sharpness * effective_count(share)
        tried = np.flatnonzero(pools.is_open & (count > 2 * size + 4) & (room[pools.step] > 0) & (level < MOST_LEVELS))
        some = tried if len(tried) < len(mass) else slice(None)  # which copies nothing
        gain, side, within = _split(atoms[some], share[some], covariance[some], resolution.blur, count[some])
        kept = _affordable(gain, pools.step[tried], room)
        split, side = tried[kept], side[kept]
        stays = np.delete(np.arange(len(mass)), split)
        smoothed = _at_least(covariance + _fallback_share(count, size)[:, None, None] * pools.fallback, resolution.blur)
        leaves.append((pools.step[stays], mass[stays], mean[stays, :, 0], smoothed[stays]))
        if not len(split):
            break
        np.subtract.at(room, pools.step[split], 1)
        halves = np.concatenate([pools.weights[split] * side, pools.weights[split] * (1 - side)])
        is_open = np.tile(gain[kept] > resolution.slight * count[split], 2)
        pools = Pools(np.tile(pools.step[split], 2), halves, np.tile(within[kept], (2, 1, 1)), is_open)
    return _gathered(steps, *(np.concatenate(column) for column in zip(*leaves, strict=True)))


def _fallback_share(count: Array, size: int) -> Array:
    """The share of the fallback covariance to add: 1 for a lone atom, and soon negligible."""
    fewness = ((size + 1) / (np.maximum(count, 1) + size)) ** 2
    return np.asarray(fewness * np.minimum(100 * fewness, 1))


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


def _affordable(gain: Array, step: Array, room: Array) -> Array:
    return np.asarray((gain > 0) & (_rank_within(step, -gain) < room[step]))


def _gathered(steps: int, step: Array, mass: Array, mean: Array, covariance: Array) -> Mixture:
    slot, size = _rank_within(step, -mass), mean.shape[1]
    shape = (steps, slot.max(initial=0) + 1)
    weights, means = np.zeros(shape), np.zeros((*shape, size))
    covariances = np.tile(np.eye(size), (*shape, 1, 1))
    weights[step, slot], means[step, slot], covariances[step, slot] = mass, mean, covariance
    return Mixture(weights / weights.sum(1, keepdims=True), means, covariances)


def _split(atoms: Array, share: Array, covariance: Array, blur: Array, count: Array) -> tuple[Array, Array, Array]:
    """The best split of each pool: its net gain in nats, each atom's share in one half, the halves' covariance.

    In whitened coordinates z, a Gaussian's log density is linear in the products of (1, z), so both
    steps of EM are one matrix product.
    """
    pools, size, _ = atoms.shape
    ridge = 1e-12 * np.trace(covariance, axis1=1, axis2=2)[:, None, None] * np.eye(size)
    root = np.linalg.cholesky(covariance + np.diag(blur**2) + ridge)
    whitener = np.linalg.inv(root)
    white_blur = ((whitener * blur**2) @ whitener.mT + 1e-5 * np.eye(size)).T
    products, share = _products(whitener @ atoms), share.astype(np.float32)
    weighted = (products * share[:, None]).mT
    total = share[:, None] @ products.mT
    # Sides run from −1 to 1, as the tanh of half the log odds does.
    side = _starts(products[:, 1 : 1 + size], share, root)
    for _ in range(EM_STEPS):
        excess = side @ weighted
        logs, within = _log_gaussians(np.array([total + excess, total - excess]) / 2, white_blur, count)
        half_odds = ((logs[0] - logs[1]) / 2).astype(np.float32) @ products
        side = np.tanh(half_odds)
    # log(p + q) is the mean of the two logs, plus log 2 cosh of half their difference.
    surplus = (abs(half_odds) - np.log1p(abs(side))) @ share[..., None] + np.log(2)
    scores = surplus[..., 0] + (logs.mean(0) * total).sum(2)
    rows, best = np.arange(pools), scores.argmax(1)
    gain = count * (scores[rows, best] + size / 2) - SPLIT_COST * products.shape[1]
    side = (1 + side[rows, best]) / 2
    taken = (side * share).sum(1)
    gain[np.minimum(taken, 1 - taken) < 1e-5] = -1
    return gain, side, root @ within[rows, best] @ root.mT


def _products(white: Array) -> Array:
    """(pool, product, atom): the upper triangle of (1, z)(1, z)ᵀ, in single precision."""
    pools, size, atoms = white.shape
    rows, columns, _ = _triangle(1 + size)
    products = np.empty((pools, len(rows), atoms), np.float32)
    products[:, 0] = 1
    white.clip(-1e3, 1e3, out=products[:, 1 : 1 + size])
    for k in range(1 + size, len(rows)):
        np.multiply(products[:, rows[k]], products[:, columns[k]], out=products[:, k])
    return products


@cache
def _triangle(size: int) -> tuple[Array, Array, Array]:
    """The rows and columns of an upper triangle, and where each cell of the whole matrix is in it."""
    rows, columns = np.triu_indices(size)
    places = np.empty((size, size), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return rows, columns, places


def _starts(white: Array, share: Array, root: Array) -> Array:
    """Three first guesses (pool, 3, atom): across the longest axis, across the skew, core against halo."""
    radius = np.einsum("pdn,pdn->pn", white, white)
    longest = np.linalg.eigh(root.mT @ root)[1][:, :, -1]
    skew = (white @ (share * radius)[..., None])[..., 0]
    skew /= np.linalg.norm(skew, axis=1, keepdims=True) + 1e-12
    along = np.stack([longest, skew], 1).astype(np.float32) @ white
    margins = np.stack([along[:, 0], along[:, 1] - 0.8, radius - 1.5 * white.shape[1]], 1)
    return np.asarray((margins > 0) * np.float32(2) - 1)


def _log_gaussians(sums: Array, blur: Array, count: Array) -> tuple[Array, Array]:
    """From the halves' sums of products (2, pool, start, product), their log densities' coefficients.

    Also returns the covariance within halves (pool, start, coordinate, coordinate). Inside, the pools are
    on the last axis, where NumPy is ten times as quick as on many small matrices.
    """
    size = len(blur)
    rows, columns, places = _triangle(1 + size)
    sums = sums.transpose(3, 0, 2, 1).astype(np.float64, order="C")
    mass = np.maximum(sums[0], 1e-6)
    # A half with next to no mass is rounding noise.
    moments = np.where(mass < 1e-5, (rows == columns)[:, None, None, None], sums / mass)[places]
    mean, eye = moments[0, 1:], np.eye(size)[..., None, None]
    within = (mass * (moments[1:, 1:] - mean * mean[:, None])).sum(2) + 1e-5 * eye
    moments[1:, 1:] += _fallback_share(mass * count, size) * within[:, :, None] + blur[:, :, None, None]
    # The inverse of E (1, z)(1, z)ᵀ holds the Gaussian's whole quadratic form, plus 1.
    form, log_determinant = _inverse(moments)
    blurring = (form[1:, 1:] * blur[:, :, None, None]).sum((0, 1))
    logs = form[rows, columns] * np.where(rows == columns, -0.5, -1.0)[:, None, None, None]
    logs[0] += np.log(mass) + 0.5 * (1 - log_determinant - blurring)
    return logs.transpose(1, 3, 2, 0), within.T


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """The inverses and log determinants of positive-definite `matrices` (row, column, ...), by Gauss-Jordan."""
    inverse, log_determinant = matrices.copy(), np.zeros(matrices.shape[2:])
    for k in range(len(matrices)):
        pivot, column = abs(inverse[k, k]), inverse[:, k].copy()
        inverse[:, k], inverse[k, k] = 0, 1
        row = inverse[k] / pivot
        inverse -= column[:, None] * row
        inverse[k] = row
        log_determinant += np.log(pivot)
    return inverse, log_determinant
