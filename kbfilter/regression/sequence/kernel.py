"""Kernel ridge regression that learns its own metric.

In hundreds of features, all distances look alike. So fit, see along which directions the fit changes, stretch those
and fit again: the metric becomes the root of the mean outer product of the fit's gradients. This is the recursive
feature machine of Radhakrishnan, Beaglehole, Pandit and Belkin. The kernel is Matérn's (1 + r) exp(−r), centred on
a sample of the rows (Nyström's method).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.banks import Bank, Filtered
from kbfilter.regression.sequence.learner import Fit, Runs, by_fold, with_ones
from kbfilter.regression.sequence.linear import averaged, ridge_path

CENTRES = 256
DIRECTIONS = 32
REFITS = 2
VARIANCE = 0.5  # of the rows in all, in squared length scales; a wide kernel carries further beyond them
PENALTIES = 10.0 ** np.arange(-8, -1)  # per row
MOST_ROWS = 4000
GRADIENTS = 1500


@stored("kernel-readout")
@dataclass(frozen=True)
class KernelRidge:
    projections: Array  # (fold, feature, direction)
    centres: Array  # (fold, direction, centre)
    coefficients: Array  # (fold, centre + 1, output)

    def __call__(self, features: Array) -> Array:
        points = by_fold(features[:, None], self.projections)
        bumps = _matern(points, by_fold(points, self.centres), self._norms)[0]
        return np.asarray(by_fold(bumps, self.coefficients).sum(1) / len(self.centres))

    @cached_property
    def _norms(self) -> Array:
        return np.asarray((self.centres**2).sum(1))

    def without(self, fold: int) -> "KernelRidge":
        return KernelRidge(self.projections[[fold]], self.centres[[fold]], self.coefficients[[fold]])

    @property
    def products(self) -> int:
        return self.projections.size + self.centres.size + 20 * self.coefficients[..., 0].size


def fit_kernel(runs: Runs, bank: Bank) -> Fit[Filtered]:
    """Costs rows × centres × (centres + features) for each fold and refit."""
    bank = bank.opened(runs)
    features, splits = bank(runs.inputs, runs.fresh)[0], list(runs.splits(MOST_ROWS))
    count = min(CENTRES, *(len(rows) for rows, _ in splits))
    projections = [np.eye(features.shape[1], dtype=np.float32) for _ in splits]
    for refit in range(REFITS + 1):
        points, paths, held = [], [], []
        for fold, (rows, own) in enumerate(splits):
            known, new = (features[part] @ projections[fold] if refit else features[part] for part in (rows, own))
            scale = np.float32(np.sqrt(VARIANCE / (known.var(0).sum() + 1e-12)))
            projections[fold] *= scale
            points.append(known := known * scale)
            paths.append(_path(_bumps(known, known[:count])[0], runs.targets[rows]))
            held.append(_bumps(new * scale, known[:count])[0])
        coefficients, held_out = averaged(runs, held, np.array(paths))
        if refit < REFITS:
            parts = zip(projections, points, coefficients, strict=True)
            projections = [projection @ _metric(known, weights[:-1]) for projection, known, weights in parts]
    centres = np.array([known[:count].T for known in points])
    return Fit(Filtered(bank, KernelRidge(np.array(projections), centres, coefficients)), held_out)


def _matern(points: Array, inner: Array, norms: Array) -> tuple[Array, Array]:
    """The kernel's values and a constant, and exp(−r), from the points' `inner` products with the centres."""
    distances = np.sqrt(abs((points * points).sum(-1, keepdims=True) + norms - 2 * inner))
    decays = np.exp(-np.minimum(distances, 30))
    return with_ones(decays + distances * decays), decays


def _bumps(points: Array, centres: Array) -> tuple[Array, Array]:
    return _matern(points, points @ centres.T, (centres**2).sum(1))


def _path(bumps: Array, targets: Array) -> Array:
    """The first rows are the centres, so they hold the Gram matrix that gives the norm of a fit."""
    bumps, count = bumps.astype(float), bumps.shape[1] - 1
    norm = np.pad(bumps[:count, :count] + 1e-5 * np.eye(count), (0, 1))
    return ridge_path(bumps.T @ bumps, bumps.T @ targets, len(bumps) * norm, PENALTIES)


def _metric(points: Array, weights: Array) -> Array:
    """A projection (direction, new direction), for a fit with `weights` (centre, output) on the first `points`."""
    centres, sample = points[: len(weights)], points[: max(200, GRADIENTS // weights.shape[1])]
    slopes = _bumps(sample, centres)[1] * weights.T[:, None]
    gradients = np.concatenate(slopes @ centres - slopes.sum(2, keepdims=True) * sample).astype(float)
    energies, axes = np.linalg.eigh(gradients.T @ gradients)
    stretches = (energies[-DIRECTIONS:].clip(0) / (energies[-1] + 1e-300)) ** 0.25
    return np.ascontiguousarray(axes[:, -DIRECTIONS:] * stretches, np.float32)
