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
from kbfilter.core.mixture import Mixture, chain

EM_STEPS = 4
MOST_LEVELS = 8
SPLIT_COST = 1.2  # nats per added parameter; Akaike's 1, plus a little for trying three starts


class Pools(NamedTuple):
    step: Array  # (pool,) the step that each pool belongs to
    weights: Array  # (pool, atom)
    fallback: Array  # (pool, coordinate, coordinate), the covariance to assume where atoms are few


def pool_atoms(
    points: Array, weights: Array, *, blur: Array, fallback: Array, sharpness: float = 1.0, most: int = 12
) -> Mixture:
    """Fit one mixture of at most `most` components per step. Cost: O(atoms · d² · components) a step.

    points: (step or 1, coordinate, atom).
    weights: (step, atom), non-negative and summing to 1.
    blur: (coordinate,) the least standard deviation of any component.
    fallback: (coordinate,) the standard deviation to assume where a step has only an atom or two.
    sharpness: how many independent samples an atom is worth; above 1 for a lattice or quasi-random atoms.
    """
    size, atoms = points.shape[1:]
    points = np.broadcast_to(points, (len(weights), size, atoms))
    parts = blocks(len(weights), atoms * (size + 2) ** 2)
    return chain([_grow(points[rows], weights[rows], blur, fallback, sharpness, most) for rows in parts])


def _grow(points: Array, weights: Array, blur: Array, fallback: Array, sharpness: float, most: int) -> Mixture:
    steps, size, _ = points.shape
    pools = Pools(np.arange(steps), weights, np.broadcast_to(np.diag(fallback**2), (steps, size, size)))
    room = np.full(steps, most - 1)
    leaves = []
    for level in range(MOST_LEVELS + 1):
        mass = pools.weights.sum(1, dtype=np.float64)
        share = pools.weights / mass[:, None]
        atoms = points[pools.step].astype(np.float64)
        mean = atoms @ share[..., None]
        atoms -= mean
        covariance = (atoms * share[:, None]) @ atoms.mT
        count = sharpness * effective_count(share)
        tried = np.flatnonzero((count > 2 * size + 4) & (room[pools.step] > 0) & (level < MOST_LEVELS))
        gain, side, within = _split(atoms[tried], share[tried], covariance[tried], blur, count[tried])
        kept = _affordable(gain, pools.step[tried], room)
        split, side = tried[kept], side[kept]
        stays = np.delete(np.arange(len(mass)), split)
        smoothed = _at_least(covariance + _doubt(count, size)[:, None, None] * pools.fallback, blur)
        leaves.append((pools.step[stays], mass[stays], mean[stays, :, 0], smoothed[stays]))
        if not len(split):
            break
        np.subtract.at(room, pools.step[split], 1)
        halves = np.concatenate([pools.weights[split] * side, pools.weights[split] * (1 - side)])
        pools = Pools(np.tile(pools.step[split], 2), halves, np.tile(within[kept], (2, 1, 1)))
    return _gathered(steps, *(np.concatenate(column) for column in zip(*leaves, strict=True)))


def _doubt(count: Array, size: int) -> Array:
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
    white = (whitener @ atoms).clip(-1e3, 1e3).astype(np.float32)
    white_blur = (whitener * blur**2) @ whitener.mT + 1e-5 * np.eye(size)
    share = share.astype(np.float32)
    products = _products(white)
    weighted = (products * share[:, None]).mT
    total = share[:, None] @ products.mT
    side = _starts(white, share, root)
    for _ in range(EM_STEPS):
        first = side @ weighted
        moments = np.stack([first, total - first], 2).astype(np.float64)
        logs, within = _log_gaussians(moments, white_blur, count)
        odds = (logs[:, :, 0] - logs[:, :, 1]).astype(np.float32) @ products
        side = np.tanh(0.5 * odds)
        side += 1
        side *= 0.5
    second = logs[:, :, 1].astype(np.float32) @ products
    scores = (np.maximum(second, second + odds) - np.log(np.maximum(side, 1 - side))) @ share[..., None]
    rows, best = np.arange(pools), scores[..., 0].argmax(1)
    gain = count * (scores[rows, best, 0] + size / 2) - SPLIT_COST * products.shape[1]
    side = side[rows, best]
    taken = (side * share).sum(1)
    gain[np.minimum(taken, 1 - taken) < 1e-5] = -1
    return gain, side, root @ within[rows, best] @ root.mT


def _products(white: Array) -> Array:
    """(pool, product, atom): the upper triangle of (1, z)(1, z)ᵀ."""
    ones = np.ones_like(white[:, :1])
    pairs = [white[:, j : j + 1] * white[:, j:] for j in range(white.shape[1])]
    return np.concatenate([ones, white, *pairs], 1)


def _starts(white: Array, share: Array, root: Array) -> Array:
    """Three first guesses (pool, 3, atom): across the longest axis, across the skew, core against halo."""
    radius = np.einsum("pdn,pdn->pn", white, white)
    longest = np.linalg.eigh(root.mT @ root)[1][:, :, -1]
    skew = (white @ (share * radius)[..., None])[..., 0]
    skew /= np.linalg.norm(skew, axis=1, keepdims=True) + 1e-12
    along = np.stack([longest, skew], 1).astype(np.float32) @ white
    halo = radius / white.shape[1] - 1.5
    return np.stack([along[:, 0] > 0, along[:, 1] > 0.8, halo > 0], 1).astype(np.float32)


def _log_gaussians(moments: Array, blur: Array, count: Array) -> tuple[Array, Array]:
    """From the halves' sums of products (pool, start, 2, product), their log densities' coefficients."""
    size = blur.shape[-1]
    rows, columns = np.triu_indices(size)
    mass = np.maximum(moments[..., 0], 1e-6)
    mean = moments[..., 1 : 1 + size] / mass[..., None]
    covariance = np.empty((*mass.shape, size, size))
    covariance[..., rows, columns] = covariance[..., columns, rows] = moments[..., 1 + size :] / mass[..., None]
    covariance -= mean[..., None] * mean[..., None, :]
    # A half with next to no mass is rounding noise.
    covariance[mass < 1e-5], mean[mass < 1e-5] = np.eye(size), 0
    within = (mass[..., None, None] * covariance).sum(2) + 1e-5 * np.eye(size)
    doubt = _doubt(mass * count[:, None, None], size)
    covariance += doubt[..., None, None] * within[:, :, None] + blur[:, None, None]
    precision = np.linalg.inv(covariance)
    slope = (precision @ mean[..., None])[..., 0]
    blurring = np.einsum("pshde,pde->psh", precision, blur)
    level = np.log(mass) - 0.5 * (np.linalg.slogdet(covariance)[1] + (slope * mean).sum(-1) + blurring)
    curvature = precision[..., rows, columns] * np.where(rows == columns, -0.5, -1.0)
    return np.concatenate([level[..., None], slope, curvature], -1), within
