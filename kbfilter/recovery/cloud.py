"""One filter's embeddings over a stretch of rows, and the density that each one stands for."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from kbfilter.core.arrays import Array, systematic_indices
from kbfilter.embeddings.belief import Grain
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.pooling import pool_atoms
from kbfilter.embeddings.space import TURN, Space, wrap
from kbfilter.recovery.repair import repair

FINEST = 1e-7  # single precision resolves no less
GOLDEN = 0.6180339887


@dataclass(frozen=True)
class Cloud:
    points: Array  # (step, coordinate, atom), or (1, coordinate, atom) where the atoms are fixed
    weights: Array  # (step, atom), summing to 1; they may be negative only where every step has the same atoms
    grain: Grain
    density: Mixture | None = None  # where it is known already, and the atoms were drawn from it

    @classmethod
    def of(cls, density: Mixture) -> "Cloud":
        """Atoms with the density's own mean and covariance: a cross about each component."""
        size = density.size
        cross = np.sqrt(size) * np.c_[np.eye(size), -np.eye(size)]
        points = (density.means[..., None] + density.roots @ cross).transpose(0, 2, 1, 3)
        weights = np.repeat(density.weights, 2 * size, 1) / (2 * size)
        return cls(points.reshape(len(density), size, -1), weights, Grain(np.ones(size), np.ones(size), 1, 1), density)

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, steps: slice | Array) -> "Cloud":
        points = self.points[steps] if len(self.points) > 1 else self.points
        density = None if self.density is None else self.density[steps]
        return replace(self, points=points, weights=self.weights[steps], density=density)

    @cached_property
    def valid_weights(self) -> Array:
        return self.weights if self.weights.min(initial=0) >= 0 else repair(self.points[0], self.weights)

    @property
    def repaired_mass(self) -> Array:
        return np.asarray(abs(self.weights.clip(max=0).sum(1)))

    def mean(self, angles: Array | None = None) -> Array:
        """(step, coordinate), with the mean direction for any `angles`."""
        if angles is not None and angles.any():
            cosine, sine = (
                replace(self, points=wave(self.points), weights=self.valid_weights).mean() for wave in (np.cos, np.sin)
            )
            return np.where(angles, np.arctan2(sine, cosine), self.mean())
        weights = self.valid_weights
        sums = (self.points @ weights[..., None])[..., 0]  # step by step, so no step's rounding depends on the others
        return np.asarray(sums / weights.sum(1, keepdims=True), float)

    def recover(self, space: Space, most_components: int, most_atoms: int | None = None) -> Mixture:
        if self.density is not None:
            return self.density
        grain = self.grain._replace(blur=np.maximum(self.grain.blur, FINEST))
        points, weights = thin(self.points, self.valid_weights, most_atoms or grain.most_atoms)
        if not space.is_flat:
            points = _unfolded(points, weights, space)
        pooled = pool_atoms(points, weights, grain, most_components)
        drift = np.where(space.is_folded, 0, self.mean() - pooled.mean())  # thinning must not move the mean
        return replace(pooled, means=pooled.means + drift[:, None])


class Tape:
    """Gathers a cloud step by step. Copying at once lets each step reuse the last one's memory, which is in cache."""

    def __init__(self, steps: int, grain: Grain) -> None:
        self._steps, self._grain, self._done = steps, grain, 0

    def append(self, points: Array, weights: Array) -> None:
        """`points` (coordinate, atom) may have more coordinates than the grain. They are left out."""
        if not self._done:
            self._first, self._points = points, points[None, : len(self._grain.blur)]
            self._weights = np.empty((self._steps, len(weights)), weights.dtype)
        elif points is not self._first:
            if len(self._points) == 1:
                self._points = self._points.repeat(self._steps, 0)
            self._points[self._done] = points[: len(self._grain.blur)]
        self._weights[self._done] = weights
        self._done += 1

    def cloud(self) -> Cloud:
        return Cloud(self._points, self._weights, self._grain)


def _unfolded(points: Array, weights: Array, space: Space) -> Array:
    """Atoms on a line that fold back to the same ones, but whose density has no sharp edge to smooth over.

    Each circle is cut opposite its mean direction. Then some of the atoms near a cut or a bound step across it.
    """
    points = np.array(np.broadcast_to(points, (len(weights), *points.shape[1:])), float)
    for j in np.flatnonzero(space.is_folded):
        values, low, high = points[:, j], space.low[j], space.high[j]
        if space.angles[j]:
            middle = np.angle((np.exp(1j * values) * weights).sum(1, keepdims=True))
            values, low, high = middle + wrap(values - middle), middle - np.pi, middle + np.pi
        spread = np.sqrt((weights * (values - (weights * values).sum(1, keepdims=True)) ** 2).sum(1, keepdims=True))
        is_low = values - low < high - values
        edge = np.where(is_low, low, high)
        across = values + np.where(is_low, TURN, -TURN) if space.angles[j] else 2 * edge - values
        # Dealt evenly along the coordinate, so that the choice adds next to no noise.
        lots = (values.argsort(1).argsort(1) * GOLDEN + 0.5) % 1
        points[:, j] = np.where(lots < ndtr(-abs(values - edge) / (0.7 * spread + 1e-300)), across, values)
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
