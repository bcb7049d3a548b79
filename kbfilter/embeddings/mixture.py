"""Gaussian mixtures, many at once: the one form of every recovered density and every learned noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import Array, log_sum_exp, pad_to
from kbfilter.core.tags import stored


@cache
def sobol(count: int, dimensions: int, seed: int = 0) -> Array:
    """Quasi-random points (count, dimensions) strictly inside the unit cube."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(dimensions, rng=seed).random_base2(int(np.ceil(np.log2(count))))[:count]
    return np.asarray(points.clip(1e-9, 1 - 1e-9))


@stored("mixture")
@dataclass(frozen=True)
class Mixture:
    """One mixture per step. Components of weight 0 are padding."""

    weights: Array  # (step, component)
    means: Array  # (step, component, coordinate)
    covariances: Array  # (step, component, coordinate, coordinate)

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, steps: slice | Array) -> "Mixture":
        part = Mixture(self.weights[steps], self.means[steps], self.covariances[steps])
        vars(part).update({name: vars(self)[name][steps] for name in ("roots", "whiteners") if name in vars(self)})
        return part

    @property
    def components(self) -> int:
        return int(self.weights.shape[1])

    @property
    def size(self) -> int:
        return int(self.means.shape[2])

    @cached_property
    def roots(self) -> Array:
        """Lower Cholesky factors of the covariances."""
        return np.linalg.cholesky(self.covariances)

    @cached_property
    def whiteners(self) -> Array:
        return np.linalg.inv(self.roots)

    @property
    def spreads(self) -> Array:
        """Standard deviations (step, component, coordinate)."""
        return np.asarray(np.sqrt(np.diagonal(self.covariances, axis1=2, axis2=3)))

    @property
    def detail(self) -> Array:
        """(step, coordinate): the narrowest that a common component gets in each coordinate, given the others."""
        is_common = self.weights >= self.weights.max(1, keepdims=True).clip(max=0.1)
        return np.asarray(((self.whiteners**2).sum(2) * is_common[..., None]).max(1) ** -0.5)

    def mean(self) -> Array:
        return np.asarray(np.einsum("tk,tkd->td", self.weights, self.means))

    def covariance(self) -> Array:
        gaps = self.means - self.mean()[:, None]
        around_mean = self.covariances + gaps[..., None] * gaps[..., None, :]
        return np.asarray(np.einsum("tk,tkde->tde", self.weights, around_mean))

    def marginal(self, coordinates: Array) -> "Mixture":
        covariances = self.covariances[:, :, coordinates][..., coordinates]
        return Mixture(self.weights, self.means[..., coordinates], covariances)

    def widened(self, factor: float) -> "Mixture":
        """Each component's spread times `factor`, about its own mean."""
        return Mixture(self.weights, self.means, self.covariances * factor**2)

    def log_terms(self, points: Array) -> Array:
        """Log of each weighted component (step, component, point) at `points` (step or 1, point, coordinate)."""
        white = self.whiteners @ (points.mT[:, None] - self.means[..., None])
        with np.errstate(divide="ignore"):
            heights = np.log(self.weights) - np.log(np.diagonal(self.roots, axis1=2, axis2=3)).sum(-1)
        heights -= self.size / 2 * np.log(2 * np.pi)
        return np.asarray(heights[..., None] - 0.5 * np.einsum("tkdp,tkdp->tkp", white, white))

    def log_density(self, points: Array) -> Array:
        """(step, point), with shapes as for `log_terms`."""
        return log_sum_exp(self.log_terms(points), 1)

    def draw(self, uniforms: Array) -> Array:
        """Turn `uniforms` (step or 1, sample, 1 + coordinate) into samples (step, sample, coordinate)."""
        edges, normals = self.weights.cumsum(1), ndtri(uniforms[:, :, 1:])
        chosen = (uniforms[:, None, :, 0] * edges[:, -1:, None] > edges[:, :-1, None]).sum(1)
        chosen += self.components * np.arange(len(self))[:, None]
        means, roots = self.means.reshape(-1, self.size), self.roots.reshape(-1, self.size, self.size)
        # Coordinate by coordinate, as NumPy is slow along a short last axis.
        samples = means.T.take(chosen, 1)
        for j in range(self.size):
            samples[j:] += roots[:, j:, j].T.take(chosen, 1) * normals[..., j]
        return np.asarray(samples.transpose(1, 2, 0))

    def quadrature(self, count: int, seed: int = 0) -> Array:
        """Equally weighted quasi-random points (step, count, coordinate)."""
        return self.draw(sobol(count, 1 + self.size, seed)[None])

    def trimmed(self) -> "Mixture":
        """The same mixtures, heaviest component first, with as little padding as possible."""
        order = np.argsort(-self.weights, 1, kind="stable")[:, : (self.weights > 0).sum(1).max(initial=1)]
        steps = np.arange(len(self))[:, None]
        return Mixture(self.weights[steps, order], self.means[steps, order], self.covariances[steps, order])

    def first(self, count: int) -> "Mixture":
        """Only the first so many components."""
        return Mixture(self.weights[:, :count], self.means[:, :count], self.covariances[:, :count])

    def reduced(self, most: int) -> "Mixture":
        """Merge all but the first components into one, keeping the mean and covariance."""
        if self.components <= most:
            return self
        weights, means, covariances = (part[:, most - 1 :] for part in (self.weights, self.means, self.covariances))
        mass = weights.sum(1, keepdims=True)
        tail = Mixture(np.where(mass > 0, weights, 1) / np.where(mass > 0, mass, weights.shape[1]), means, covariances)
        merged = Mixture(mass, tail.mean()[:, None], tail.covariance()[:, None])
        return blend([self.first(most - 1), merged], np.ones((1, 2)))


def chain(parts: Sequence[Mixture]) -> Mixture:
    """Join mixtures along time."""
    width = max(part.components for part in parts)
    return Mixture(
        np.concatenate([pad_to(part.weights, width, 1, 0.0) for part in parts]),
        np.concatenate([pad_to(part.means, width, 1) for part in parts]),
        np.concatenate([pad_to(part.covariances, width, 1) for part in parts]),
    )


def blend(parts: Sequence[Mixture], shares: Array) -> Mixture:
    """Average mixtures of the same steps, with `shares` (step or 1, part)."""
    return Mixture(
        np.concatenate([part.weights * shares[:, [k]] for k, part in enumerate(parts)], 1),
        np.concatenate([part.means for part in parts], 1),
        np.concatenate([part.covariances for part in parts], 1),
    ).trimmed()
