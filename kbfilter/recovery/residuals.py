"""Beliefs whose atoms are example errors, stretched and moved to lie around each step's estimate."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtr

from kbfilter.core.arrays import Array, blocks
from kbfilter.embeddings.belief import USUAL_KERNEL
from kbfilter.embeddings.errors import ErrorEmbedding
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.mixture import Mixture, chain
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.recovery.cloud import CLASS_BLUR, Cloud, Gaussians, Points
from kbfilter.recovery.estimate import MEMBER_COMPONENTS

BLUR = 0.05  # the least standard deviation of a component, in whitened errors
SHAPE_WORTH = 3.0  # samples that an episode is worth to a shape, which varies within it as a mean does not
LEVELS = 512  # at which quantiles are tabulated
TAIL = 4.0  # standard deviations within which the atoms' outline lies


@dataclass(frozen=True)
class Residuals(Cloud):
    """Atom i of step t is centre_t + root_t (e_i − ē_t), where ē_t is the weighted mean of the errors e_i.

    That covers the continuous coordinates. The others take one of some classes, independently. Weights are worked
    out only when more than the mean is asked for.
    """

    centres: Array  # (step, continuous coordinate)
    roots: Array  # (step, continuous coordinate, continuous coordinate)
    features: Array  # (step, feature)
    chances: Array  # (step, class)
    embedding: ErrorEmbedding
    is_continuous: Array  # (coordinate,)
    classes: Array  # (class, coordinate), 0 in the continuous ones
    kernel: Kernel = USUAL_KERNEL

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, steps: slice | Array) -> Self:
        names = "centres", "roots", "features", "chances"
        return replace(self, **{name: getattr(self, name)[steps] for name in names})

    def mean(self) -> Array:
        return self._gaussians.mean()

    def variance(self) -> Array:
        return self._gaussians.variance()

    def outline(self, coordinates: Array) -> tuple[Array, Array, Array]:
        positions, deviations, weights = self._gaussians.outline(coordinates)
        return positions, deviations * TAIL / 3, weights

    def recover(self, space: Space, most_components: int) -> Mixture:
        """The errors' signed weights are repaired and pooled, which commutes with stretching them."""
        if not self.is_continuous.any():
            return self._gaussians.recover(space, most_components)
        return Gaussians(self._placed(self._shapes(most_components))).recover(space, most_components)

    def atoms(self) -> tuple[Array, Array]:
        errors = self._errors(slice(None))
        points = np.zeros((len(self), len(self.is_continuous), 1, errors.weights.shape[1]))
        gaps = errors.points - np.vecdot(errors.points, errors.weights[:, None])[..., None]
        points[:, self.is_continuous, 0] = self.centres[..., None] + self.roots @ gaps
        points = points + self.classes.T[..., None]
        weights = self.chances[..., None] * errors.weights[:, None]
        return points.reshape(*points.shape[:2], -1), weights.reshape(len(self), -1)

    def diagnostics(self) -> tuple[Array, Array]:
        if not self.is_continuous.any():
            return self._gaussians.diagnostics()
        parts = [self._errors(steps).diagnostics() for steps in blocks(len(self), self.embedding.errors.shape[1])]
        effective, negative = np.concatenate(parts, 1)
        return effective, negative

    def points_at(self, scores: Array, class_scores: Array) -> Array:
        """States (step, path, coordinate) with these beliefs as marginals, by a Gaussian copula.

        `scores` (step, path, continuous coordinate) and `class_scores` (step, path) are standard normal.
        """
        edges = self.chances.cumsum(1)[:, None, :-1]
        points = self.classes[(ndtr(class_scores)[..., None] > edges).sum(2)]
        if self.is_continuous.any():
            errors = _quantiles(self._shapes(MEMBER_COMPONENTS), ndtr(scores))
            points[..., self.is_continuous] = self.centres[:, None] + errors @ self.roots.mT
        return np.asarray(points)

    @property
    def bytes(self) -> int:
        return self.roots.nbytes + self.features.nbytes

    def _shapes(self, most_components: int) -> Mixture:
        """The densities of the whitened errors, centred."""
        flat = Space.around(self.embedding.errors.T)
        parts = blocks(len(self), self.embedding.errors.shape[1])
        shapes = chain([self._errors(steps).recover(flat, most_components) for steps in parts])
        return shapes.shifted(-shapes.mean())

    def _errors(self, steps: slice) -> Points:
        size, count = self.embedding.errors.shape
        resolution = Resolution(
            np.full(size, BLUR), np.ones(size), min(SHAPE_WORTH * self.embedding.episodes / count, 1), count
        )
        return Points(self.embedding.errors[None], self.embedding.weights(self.features[steps]), resolution)

    def _placed(self, shapes: Mixture) -> Mixture:
        """Densities of the whitened errors, as densities of the state."""
        size, free = len(self.is_continuous), np.flatnonzero(self.is_continuous)
        means = np.zeros((*shapes.weights.shape, size))
        means[..., free] = self.centres[:, None] + shapes.means @ self.roots.mT
        covariances = np.tile(CLASS_BLUR**2 * np.eye(size), (*shapes.weights.shape, 1, 1))
        covariances[..., free[:, None], free] = self.roots[:, None] @ shapes.covariances @ self.roots.mT[:, None]
        count = len(self.classes) * shapes.components
        return Mixture(
            (self.chances[..., None] * shapes.weights[:, None]).reshape(len(self), count),
            (means[:, None] + self.classes[:, None]).reshape(len(self), count, size),
            np.tile(covariances, (1, len(self.classes), 1, 1)),
        )

    @cached_property
    def _gaussians(self) -> Gaussians:
        """With errors that are standard normal, which gives the same mean and about the same covariance."""
        shapes = Mixture.blank(len(self), 1, self.centres.shape[1])
        shapes.weights[:] = 1
        return Gaussians(self._placed(shapes))


def _quantiles(mixture: Mixture, levels: Array) -> Array:
    """Of each coordinate, at `levels` (step, path, coordinate), interpolated between sorted quasi-random points."""
    places = (levels * LEVELS - 0.5).clip(0, LEVELS - 1.001)
    found = np.empty(levels.shape)
    for steps in blocks(len(mixture), LEVELS * (mixture.size + mixture.components)):
        points = np.sort(mixture[steps].quadrature(LEVELS), 1)
        below, above = (np.take_along_axis(points, places[steps].astype(int) + k, 1) for k in (0, 1))
        found[steps] = below + places[steps] % 1 * (above - below)
    return found
