"""The best way to split weighted atoms between two Gaussians, by EM (Dempster, Laird and Rubin 1977).

In whitened coordinates z, a Gaussian's log density is a quadratic form in (1, z). So one half of EM evaluates a form at
each atom and sums the products of (1, z), and the other half inverts those sums.
"""

import numpy as np

from kbfilter.core.arrays import Array, whiten
from kbfilter.core.compiled import compiled, plain

EM_STEPS = 5
TRIAL_STEPS = 2  # after these, only the best start goes on
SPLIT_COST = 1.2  # nats per added parameter; Akaike's 1, plus a little for trying three starts
LEAST = 1e-5  # a smaller share of the mass or of the variance is rounding noise
SHARP = 1e4  # log odds per standard deviation, at the edge of a first guess

single = np.float32


def fallback_share(count: Array, size: int) -> Array:
    """The share of a fallback covariance to add to that of `count` atoms: 1 for a lone atom, and soon negligible."""
    fewness = ((size + 1) / (np.maximum(count, 1) + size)) ** 2
    return np.asarray(fewness * np.minimum(100 * fewness, 1))


def best_splits(
    gaps: Array, shares: Array, used: Array, covariance: Array, blur: Array, count: Array
) -> tuple[Array, Array, Array]:
    """Each pool's gain in nats net of chance, each atom's share in one half, and the covariance within the halves.

    `gaps` (pool, coordinate, atom) have mean 0 and this `covariance` under `shares` (pool, atom), of which only the
    first `used` (pool,) are not 0. They are worth `count` (pool,) independent samples.
    """
    pools, size, atoms = gaps.shape
    if not pools:
        return count, shares, covariance
    blurred = covariance * (1 + 1e-12 * np.eye(size)) + np.diag(blur**2)
    whitener, rows = whiten(blurred), np.arange(pools)
    terms, shares = np.ones((pools, 1 + size, atoms), single), plain(shares, single)
    np.matmul(whitener.astype(single), gaps, out=terms[:, 1:])
    white_blur = np.zeros((pools, 1, 1 + size, 1 + size))
    white_blur[:, 0, 1:, 1:] = (whitener * blur**2) @ whitener.mT + LEAST * np.eye(size)
    side = np.zeros(shares.shape, single)

    def assigned(forms: Array) -> tuple[Array, Array]:
        sums, surplus = np.empty(forms.shape), np.empty(forms.shape[:2])
        _assign(plain(forms), terms, shares, plain(used, np.intp), side, sums, surplus)
        return sums, surplus

    total = 2 * assigned(np.zeros(white_blur.shape))[0]  # at even odds
    part = assigned(_first_guesses(terms[:, 1:], shares, blurred, whitener))[0]
    for step in range(1, EM_STEPS + 1):
        logs, within = _log_gaussians(np.array([part, total - part]), white_blur, count)
        part, surplus = assigned(logs[0] - logs[1])
        scores = surplus + (logs[1] * total).sum((2, 3))
        if step == TRIAL_STEPS:
            part = part[rows, scores.argmax(1), None]
    gain = count * (scores[:, 0] + size / 2) - SPLIT_COST * (size + 1) * (size + 2) / 2
    gain[abs(part[:, 0, 0, 0] - 0.5) > 0.5 - LEAST] = -1
    root = blurred @ whitener.mT
    return gain, side, root @ within[:, 0, 1:, 1:] @ root.mT


def _first_guesses(white: Array, shares: Array, covariance: Array, whitener: Array) -> Array:
    """Log odds (pool, 3, 1 + d, 1 + d) that cut across the longest axis, across the skew, and core from halo."""
    pools, size, _ = white.shape
    longest = (whitener @ np.linalg.eigh(covariance)[1][:, :, -1:])[..., 0]
    skew = (white @ (shares * np.einsum("pdn,pdn->pn", white, white))[..., None])[..., 0]
    axes = np.stack([longest, skew], 1)
    forms = np.zeros((pools, 3, 1 + size, 1 + size))
    forms[:, :2, 0, 1:] = forms[:, :2, 1:, 0] = axes / (2 * np.linalg.norm(axes, axis=2, keepdims=True) + 1e-12)
    forms[:, 2], forms[:, :, 0, 0] = np.eye(1 + size), [0, -0.8, -1.5 * size]
    return SHARP * forms


def _log_gaussians(sums: Array, blur: Array, count: Array) -> tuple[Array, Array]:
    """From the halves' sums of products (2, pool, start, 1 + d, 1 + d), their log densities as forms of that shape.

    Also returns the covariance within the halves, with a first row and column of 0.
    """
    size, eye = sums.shape[-1] - 1, np.eye(sums.shape[-1])
    mass = np.maximum(sums[..., :1, :1], LEAST / 10)
    moments = np.where(mass < LEAST, eye, sums / mass)
    within = (mass * (moments - moments[..., :1] * moments[..., :1, :])).sum(0) + LEAST * (eye - np.outer(*eye[[0, 0]]))
    whitener = whiten(moments + fallback_share(mass * count[:, None, None, None], size) * within + blur)
    # The inverse of E (1, z)(1, z)ᵀ holds the Gaussian's whole quadratic form, plus 1.
    forms = np.multiply(whitener.mT, -0.5, order="C") @ whitener
    heights = np.log(mass[..., 0, 0]) + np.einsum("...j->...", np.log(np.einsum("...jj->...j", whitener)))
    forms[..., 0, 0] += heights + 0.5 + np.einsum("...jk,...jk->...", forms, blur)
    return forms, within


@compiled
def _assign(forms: Array, terms: Array, shares: Array, used: Array, side: Array, sums: Array, surplus: Array) -> None:
    """With `forms` as log odds x, find each atom's chance of one `side`, that side's `sums`, and E log(1 + exp(x)).

    The loops over atoms are in single precision, and short series stand in for exp and log, so that they become vector
    instructions. A chance near 0 or 1 becomes exactly that, so an atom leaves a pool that has no use for it.
    """
    one = single(1)
    for pool in range(len(forms)):
        z, share, chance, atoms = terms[pool], shares[pool], side[pool], range(used[pool])
        for start in range(forms.shape[1]):
            for atom in atoms:
                chance[atom] = 0
            for j in range(len(z)):
                for k in range(j + 1):
                    slope = single(forms[pool, start, j, k] * (1 if j == k else 2))
                    for atom in atoms:
                        chance[atom] += slope * z[j, atom] * z[k, atom]
            total = single(0)
            for atom in atoms:
                odds = chance[atom]
                x = abs(odds) * single(1 / 16)
                ratio = one + x * (one + x * (single(1 / 2) + x * single(1 / 6)))
                for _ in range(4):
                    ratio *= ratio
                lesser = one / (one + ratio) if x < single(0.5) else single(0)
                u = lesser / (single(2) - lesser)
                log = u * (single(2) + u * u * (single(2 / 3) + u * u * single(0.434)))  # of 1 / (1 − lesser)
                total += share[atom] * (log + odds if odds > single(0) else log)
                chance[atom] = one - lesser if odds > single(0) else lesser
            surplus[pool, start] = total
            for j in range(len(z)):
                for k in range(j + 1):
                    total = single(0)
                    for atom in atoms:
                        total += share[atom] * chance[atom] * z[j, atom] * z[k, atom]
                    sums[pool, start, j, k] = sums[pool, start, k, j] = total
