"""Gaussian mixtures, many at once: the one form of every recovered density and every learned noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import Array, log_sum_exp, pad_to, whiten
from kbfilter.core.compiled import compiled, plain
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

    @classmethod
    def blank(cls, steps: int, components: int, size: int) -> "Mixture":
        """All padding, to be filled in."""
        shape = (steps, components, size)
        return cls(np.zeros(shape[:2]), np.zeros(shape), np.zeros((*shape, size)) + np.eye(size))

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
        """The inverses of the roots."""
        return whiten(self.covariances)

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The covariances' eigenvalues (step, component, axis) and eigenvectors (step, component, coordinate, axis)."""
        return np.linalg.eigh(self.covariances)

    @property
    def log_heights(self) -> Array:
        """(step, component): the log of each weighted component at its own mean."""
        with np.errstate(divide="ignore"):
            logs = np.log(self.weights) + np.log(np.diagonal(self.whiteners, axis1=2, axis2=3)).sum(-1)
        return np.asarray(logs - self.size / 2 * np.log(2 * np.pi))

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
        between = np.einsum("tk,tkd,tke->tde", self.weights, gaps, gaps)
        return np.asarray(np.einsum("tk,tkde->tde", self.weights, self.covariances) + between)

    def variance(self) -> Array:
        squares = (self.means - self.mean()[:, None]) ** 2 + np.diagonal(self.covariances, axis1=2, axis2=3)
        return np.asarray(np.einsum("tk,tkd->td", self.weights, squares))

    def marginal(self, coordinates: Array) -> "Mixture":
        covariances = self.covariances[:, :, coordinates][..., coordinates]
        return Mixture(self.weights, self.means[..., coordinates], covariances)

    def widened(self, factor: float | Array) -> "Mixture":
        """Each component's spread times `factor`, about its own mean."""
        return Mixture(self.weights, self.means, self.covariances * factor**2)

    def shifted(self, shifts: Array) -> "Mixture":
        """Moved by `shifts` (step, coordinate)."""
        return Mixture(self.weights, self.means + shifts[:, None], self.covariances)

    def log_terms(self, points: Array) -> Array:
        """Log of each weighted component (step, component, point) at `points` (step or 1, point, coordinate)."""
        white = self.whiteners @ (points.mT[:, None] - self.means[..., None])
        return np.asarray(self.log_heights[..., None] - 0.5 * np.einsum("tkdp,tkdp->tkp", white, white))

    def log_density(self, points: Array) -> Array:
        """(step, point), with shapes as for `log_terms`."""
        return log_sum_exp(self.log_terms(points), 1)

    def choose(self, uniforms: Array) -> Array:
        """The components (step, sample) that `uniforms` (step or 1, sample) pick."""
        edges = self.weights.cumsum(1)
        return np.asarray((uniforms[:, None] * edges[:, -1:, None] > edges[:, :-1, None]).sum(1))

    def draw(self, uniforms: Array) -> Array:
        """Turn `uniforms` (step or 1, sample, 1 + coordinate) into samples (step, sample, coordinate)."""
        chosen, samples = self.choose(uniforms[..., 0]), np.empty((len(self), uniforms.shape[1], self.size))
        _place(plain(self.means), plain(self.roots), plain(chosen, np.intp), plain(ndtri(uniforms[..., 1:])), samples)
        return samples

    def quadrature(self, count: int, seed: int = 0) -> Array:
        """Equally weighted quasi-random points (step, count, coordinate)."""
        return self.draw(sobol(count, 1 + self.size, seed)[None])

    def trimmed(self) -> "Mixture":
        """The same mixtures, heaviest component first, with as little padding as possible."""
        order = np.argsort(-self.weights, 1, kind="stable")[:, : (self.weights > 0).sum(1).max(initial=1)]
        steps = np.arange(len(self))[:, None]
        return Mixture(self.weights[steps, order], self.means[steps, order], self.covariances[steps, order])

    def reduced(self, most: int) -> "Mixture":
        """At most `most` components, by merging near ones. That keeps the mean, the covariance and separate modes.

        Cost: O(components · d² + components³ + d³) a step.
        """
        if self.components <= most:
            return self
        whole = self.trimmed()
        # The heaviest component is the yardstick for the others' positions and sizes.
        whitener = whiten(whole.covariances[:, 0])
        positions = (whole.means - whole.means[:, :1]) @ whitener.mT
        sizes = np.einsum("tde,tkde->tk", whitener.mT @ whitener, whole.covariances) / self.size
        groups = np.tile(np.arange(whole.components), (len(self), 1))
        costs = np.empty((whole.components, whole.components))
        _group(plain(whole.weights).copy(), plain(positions), plain(sizes), int(most), costs, groups)
        return whole._merged(groups)

    def _merged(self, groups: Array) -> "Mixture":
        """One component for each group, where `groups` (step, component) names a member of each one's group."""
        names = np.arange(self.components)
        is_in = groups[:, None] == names[:, None]
        masses = (is_in @ self.weights[..., None])[..., 0]
        kept = np.argsort(-masses, 1, kind="stable")[:, : (masses > 0).sum(1).max(initial=1)]
        masses = np.take_along_axis(masses, kept, 1)
        shares = (groups[:, None] == kept[..., None]) * self.weights[:, None]
        shares = np.where(masses[..., None] > 0, shares / masses[..., None].clip(1e-300), names == 0)
        means = shares @ self.means
        gaps = self.means[:, None] - means[:, :, None]
        between = (gaps * shares[..., None]).mT @ gaps
        within = shares @ self.covariances.reshape(*self.weights.shape, self.size**2)
        return Mixture(masses, means, within.reshape(between.shape) + (between + between.mT) / 2)


@compiled
def _place(means: Array, roots: Array, chosen: Array, normals: Array, samples: Array) -> None:
    for step in range(len(samples)):
        noise = normals[step % len(normals)]
        for sample in range(len(noise)):
            k = chosen[step, sample]
            for j in range(means.shape[2]):
                value = means[step, k, j]
                for i in range(j + 1):
                    value += roots[step, k, j, i] * noise[sample, i]
                samples[step, sample, j] = value


@compiled
def _group(weights: Array, positions: Array, sizes: Array, most: int, costs: Array, groups: Array) -> None:
    """Join the cheapest pair until `most` groups are left. The other arguments are used up.

    A pair costs its weighted squared distance in its own spreads (Ward 1963), plus the entropy that is gained by
    evening out two sizes (Runnalls 2007, for round Gaussians).
    """
    for step in range(len(weights)):
        weight, position, size, count = weights[step], positions[step], sizes[step], 0
        for k in range(len(weight)):
            count += weight[k] > 0
        changed = -1
        for _ in range(count - most):
            least, a, b = math.inf, 0, 0
            for i in range(count):
                for k in range(i + 1, count if weight[i] > 0 else 0):
                    if weight[k] > 0 and (changed < 0 or changed == i or changed == k):  # noqa: SIM109
                        both, distance = weight[i] + weight[k], 0.0
                        for j in range(position.shape[1]):
                            distance += (position[i, j] - position[k, j]) * (position[i, j] - position[k, j])
                        even = (weight[i] * size[i] + weight[k] * size[k]) / both
                        costs[i, k] = weight[i] * weight[k] / both * distance / even
                        costs[i, k] += weight[i] * math.log(even / size[i]) + weight[k] * math.log(even / size[k])
                    if weight[k] > 0 and costs[i, k] < least:
                        least, a, b = costs[i, k], i, k
            share = weight[b] / (weight[a] + weight[b])
            size[a] += share * (size[b] - size[a])
            for j in range(position.shape[1]):
                position[a, j] += share * (position[b, j] - position[a, j])
            weight[a], weight[b], changed = weight[a] + weight[b], 0.0, a
            for k in range(count):
                groups[step, k] = a if groups[step, k] == b else groups[step, k]


def chain(parts: Sequence[Mixture]) -> Mixture:
    """Join mixtures along time."""
    if len(parts) == 1:
        return parts[0]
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
