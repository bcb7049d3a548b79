"""One filter's beliefs over a stretch of rows, and the density that each one stands for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import GOLDEN, Array, effective_count, systematic_indices
from kbfilter.embeddings.belief import USUAL_KERNEL, Belief
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.pooling import Resolution, pool_atoms
from kbfilter.embeddings.space import TURN, Space, wrap
from kbfilter.recovery.repair import repair

FINEST = 1e-7  # single precision resolves no less
CLASS_BLUR = 0.01  # the standard deviation of a component on a class, in every filter, so that they compete on mass
COMPACT = 0.7  # radians either way, within which the mean of some angles is as good as their mean direction


class Cloud(ABC):
    """A belief at each step, in the user's coordinates."""

    kernel: Kernel

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, steps: slice | Array) -> Self: ...

    @abstractmethod
    def mean(self) -> Array:
        """(step, coordinate), where no coordinate is an angle."""

    @abstractmethod
    def variance(self) -> Array:
        """(step, coordinate), near enough to compare beliefs by; it means nothing for an angle."""

    @abstractmethod
    def outline(self, coordinates: Array) -> tuple[Array, Array, Array]:
        """The atoms' positions and spreads, which broadcast to (step, coordinate, atom), and weights (step, atom)."""

    @abstractmethod
    def recover(self, space: Space, most_components: int) -> Mixture:
        """A density at each step."""

    @abstractmethod
    def atoms(self) -> tuple[Array, Array]:
        """Points (step or 1, coordinate, atom) and weights (step, atom), signs and all."""

    @abstractmethod
    def diagnostics(self) -> tuple[Array, Array]:
        """Each step's effective number of atoms, and its negative weight."""

    @property
    @abstractmethod
    def bytes(self) -> int: ...


@dataclass(frozen=True)
class Gaussians(Cloud):
    """Gaussian atoms, which are a density already."""

    density: Mixture
    kernel: Kernel = USUAL_KERNEL

    @classmethod
    def gather(cls, beliefs: Sequence[Belief], size: int) -> "Gaussians":
        """The first `size` coordinates of beliefs whose atoms are Gaussians."""
        density = Mixture.blank(len(beliefs), max(len(belief.weights) for belief in beliefs), size)
        for step, belief in enumerate(beliefs):
            assert belief.covariances is not None
            used = step, slice(len(belief.weights))
            density.weights[used], density.means[used] = belief.weights, belief.points[:size].T
            density.covariances[used] = belief.covariances[:, :size, :size]
        return cls(density, beliefs[0].kernel)

    def __len__(self) -> int:
        return len(self.density)

    def __getitem__(self, steps: slice | Array) -> Self:
        return replace(self, density=self.density[steps])

    def mean(self) -> Array:
        return self.density.mean()

    def variance(self) -> Array:
        return self.density.variance()

    def outline(self, coordinates: Array) -> tuple[Array, Array, Array]:
        density = self.density
        return density.means[..., coordinates].mT, density.spreads[..., coordinates].mT, density.weights

    def recover(self, space: Space, most_components: int) -> Mixture:
        return on_one_turn(self.density.trimmed(), space).reduced(max(most_components, sum(map(len, space.classes))))

    def atoms(self) -> tuple[Array, Array]:
        """A cross of sigma points about each Gaussian, which has its mean and covariance."""
        density, size = self.density, self.density.size
        cross = np.sqrt(size) * np.c_[np.eye(size), -np.eye(size)]
        points = (density.means[..., None] + density.roots @ cross).transpose(0, 2, 1, 3)
        weights = np.repeat(density.weights, 2 * size, 1) / (2 * size)
        return points.reshape(len(density), size, weights.shape[1]), weights

    def diagnostics(self) -> tuple[Array, Array]:
        return effective_count(self.density.weights), np.zeros(len(self))

    @property
    def bytes(self) -> int:
        return self.density.covariances.nbytes


@dataclass(frozen=True)
class Points(Cloud):
    points: Array  # (step, coordinate, atom), or (1, coordinate, atom) where the atoms are fixed
    weights: Array  # (step, atom), summing to 1; they may be negative only where every step has the same atoms
    resolution: Resolution
    kernel: Kernel = USUAL_KERNEL

    @classmethod
    def gather(cls, beliefs: Iterable[Belief], count: int, resolution: Resolution) -> "Points":
        """From `count` beliefs with equally many atoms. Coordinates beyond those of the resolution are left out.

        Copying each at once lets the next reuse its memory, which is in cache.
        """
        size, rest = len(resolution.blur), iter(beliefs)
        first = next(rest)
        points, weights = first.points[None, :size], np.empty((count, len(first.weights)), first.weights.dtype)
        weights[0] = first.weights
        for step, belief in enumerate(rest, 1):
            if belief.points is not first.points:
                points = points if len(points) > 1 else points.repeat(count, 0)
                points[step] = belief.points[:size]
            weights[step] = belief.weights
        return cls(points, weights, resolution, first.kernel)

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, steps: slice | Array) -> Self:
        points = self.points[steps] if len(self.points) > 1 else self.points
        return replace(self, points=points, weights=self.weights[steps])

    def mean(self) -> Array:
        return self._mean

    def variance(self) -> Array:
        gaps = self.points - self._mean[..., None].astype(self.points.dtype)
        return np.asarray(np.vecdot(gaps * gaps, self._valid_weights[:, None]) + self.resolution.blur**2)

    def outline(self, coordinates: Array) -> tuple[Array, Array, Array]:
        smoothing = np.maximum(self.resolution.blur, self.resolution.fallback)[coordinates, None]
        return self.points[:, coordinates], smoothing.astype(self.points.dtype), self._valid_weights

    def recover(self, space: Space, most_components: int) -> Mixture:
        resolution = self.resolution._replace(blur=np.maximum(self.resolution.blur, FINEST))
        points, weights = thin(self.points, self._valid_weights, resolution.most_atoms)
        if not space.is_flat:
            points = _unfolded(points, weights, space)
        pooled = pool_atoms(points, weights, resolution, most_components)
        drift = np.where(space.is_folded, 0, self.mean() - pooled.mean())  # thinning must not move the mean
        return replace(pooled, means=pooled.means + drift[:, None])

    def atoms(self) -> tuple[Array, Array]:
        return self.points, self.weights

    def diagnostics(self) -> tuple[Array, Array]:
        return effective_count(self._valid_weights), abs(self.weights.clip(max=0).sum(1))

    @property
    def bytes(self) -> int:
        return self.points.nbytes + self.weights.nbytes

    @cached_property
    def _mean(self) -> Array:
        weights = self._valid_weights
        sums = np.vecdot(self.points, weights[:, None])  # step by step, so no step's rounding depends on the others
        return np.asarray(sums / weights.sum(1, keepdims=True), float)

    @cached_property
    def _valid_weights(self) -> Array:
        return self.weights if self.weights.min(initial=0) >= 0 else repair(self.points[0], self.weights)


def compact_mean(clouds: Sequence[Cloud], shares: Array, coordinates: Array, space: Space) -> Array:
    """The mean (step, coordinate) of the `clouds` on some `coordinates`, whose space is given.

    It is NaN at a step whose atoms spread over a wide angle or come near a bound, where smoothing them would move it.
    """
    outlines = [cloud.outline(coordinates) for cloud in clouds]
    positions, _, weights = outlines[0]
    centre = np.take_along_axis(positions, weights.argmax(1)[:, None, None], 2)
    gaps = [space.wrapped((positions - centre).mT).mT for positions, _, _ in outlines]
    weighted = [
        weights * (shares[:, k] / weights.sum(1))[:, None].astype(weights.dtype)
        for k, (_, _, weights) in enumerate(outlines)
    ]
    shift = np.sum([np.vecdot(own, weights[:, None]) for own, weights in zip(gaps, weighted, strict=True)], 0)
    mean = centre[..., 0].astype(float) + shift
    reach = np.where(space.angles, COMPACT, np.minimum(mean - space.low, space.high - mean) / 2)
    stray = sum(
        np.vecdot(abs(own - shift[..., None]) > reach[..., None].astype(own.dtype) - 3 * spreads, weights[:, None])
        for own, (_, spreads, _), weights in zip(gaps, outlines, weighted, strict=True)
    )
    return np.where(np.max(stray, 1, keepdims=True) < 1e-4, mean, np.nan)


def on_one_turn(mixture: Mixture, space: Space) -> Mixture:
    """The same density, with every component's angles within half a turn of the first one's."""
    if not space.has_angles:
        return mixture
    return replace(mixture, means=space.above(mixture.means[:, :1] - np.pi, mixture.means))


def _unfolded(points: Array, weights: Array, space: Space) -> Array:
    """Atoms on a line that fold back to the same ones, but whose density has no sharp edge to smooth over.

    Each circle is cut opposite its mean direction. Then some of the atoms near a cut or a bound step across it.
    """
    points = np.array(np.broadcast_to(points, (len(weights), *points.shape[1:])), np.float32)
    weights = weights.astype(np.float32, copy=False)
    for j in np.flatnonzero(space.is_folded):
        values, (low, high) = points[:, j], np.tile([[space.low[j]], [space.high[j]]], len(points))
        if space.angles[j]:
            middle = np.arctan2(np.vecdot(np.sin(values), weights), np.vecdot(np.cos(values), weights))
            values[:], low, high = middle[:, None] + wrap(values - middle[:, None]), middle - np.pi, middle + np.pi
        mean = np.vecdot(values, weights)
        width = 0.7 * np.sqrt(np.vecdot((values - mean[:, None]) ** 2, weights)).astype(float) + 1e-30
        is_near = (values < (low + 4 * width)[:, None]) | (values > (high - 4 * width)[:, None])
        steps = np.flatnonzero(np.vecdot(is_near, weights) > 1e-4)
        values, low, high = values[steps], low[steps, None], high[steps, None]
        is_low = values - low < high - values
        edge = np.where(is_low, low, high)
        across = values + np.where(is_low, TURN, -TURN) if space.angles[j] else 2 * edge - values
        # Dealt evenly along the coordinate, so that the choice adds next to no noise.
        reaches = np.empty(values.shape)
        np.put_along_axis(reaches, values.argsort(1), -ndtri((np.arange(values.shape[1]) * GOLDEN + 0.5) % 1), 1)
        points[steps, j] = np.where(abs(values - edge) < reaches * width[steps, None], across, values)
    return points


def thin(points: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """At most `count` atoms a step that stand for the same embedding, signs included.

    Atoms are kept in proportion to a power of their weight below 1, so that light modes survive.
    """
    steps, atoms = weights.shape
    if atoms <= count:
        return points, weights
    chosen, chances = np.empty((steps, count), np.intp), np.empty((steps, count))
    for step, own in enumerate(weights):  # one at a time, which stays in the processor's cache
        size = np.sqrt(abs(own))
        size *= np.sqrt(size)
        chosen[step] = systematic_indices(size, count)
        chances[step] = size.take(chosen[step]) * (count / size.sum())
    # An atom that was sure to be kept keeps its weight exactly, and its copies get none.
    is_first = np.diff(chosen, prepend=-1) > 0
    kept = np.take_along_axis(weights, chosen, 1) * is_first / chances.clip(1e-30, 1)
    totals = kept.sum(1, keepdims=True)
    return np.take_along_axis(points, chosen[:, None], 2), kept / np.where(totals > 0, totals, 1)
