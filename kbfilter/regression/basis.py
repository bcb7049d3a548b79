"""A learned function: a constant, a linear part and a few Gaussian bumps."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift


@stored("basis")
@dataclass(frozen=True)
class Basis:
    """The features (1, z, exp(−|rates · (z − c)|²) for each centre c) of standardised inputs z."""

    angles: Array  # (input,) angles count twice below, as a cosine and a sine
    shift: Array  # (lifted input,)
    scale: Array  # (lifted input,)
    rates: Array  # (lifted input,) inverse length scales
    centres: Array  # (bump, lifted input)
    limits: Array | None = None  # (2, lifted input) beyond which every feature stays level

    @classmethod
    def linear(cls, inputs: Array, angles: Array, is_local: bool = False) -> "Basis":
        """A basis that `is_local` varies only as far as a little beyond these `inputs` (input, row)."""
        lifted = lift(inputs, angles)
        spread, size = lifted.std(1), len(lifted)
        basis = cls(angles, lifted.mean(1), np.where(spread > 1e-9, spread, np.inf), np.ones(size), np.zeros((0, size)))
        z = basis.standardise(inputs)
        return replace(basis, limits=np.array([z.min(1) - 0.5, z.max(1) + 0.5])) if is_local else basis

    @property
    def linear_size(self) -> int:
        return 1 + len(self.shift)

    @cached_property
    def range(self) -> Array:
        return np.outer([-1, 1], np.full(len(self.shift), np.inf)) if self.limits is None else self.limits

    def standardise(self, inputs: Array) -> Array:
        return _standardise(np.ascontiguousarray(inputs, float), self.angles, self.shift, self.scale)

    def __call__(self, inputs: Array) -> Array:
        """Features (feature, point) of `inputs` (input, point)."""
        return self.features(self.standardise(inputs))

    def features(self, z: Array) -> Array:
        return _features(z, self.range, self.rates, self._scaled_centres).T

    @cached_property
    def _scaled_centres(self) -> Array:
        return np.ascontiguousarray((self.centres * self.rates).T)


@stored("regression")
@dataclass(frozen=True)
class Regression:
    basis: Basis
    coefficients: Array  # (output, feature)
    fold_coefficients: Array  # (fold, output, feature), each fitted without that fold's rows

    def __call__(self, inputs: Array) -> Array:
        """Outputs (output, point) at `inputs` (input, point)."""
        return self.at(self.basis.standardise(inputs))

    def at(self, z: Array) -> Array:
        """The same at inputs that are standardised already."""
        weights, features = self.coefficients, self.basis.features
        if z.shape[1] * weights.shape[1] < 100_000:
            return np.asarray(weights.dot(features(z)))
        parts = blocks(z.shape[1], weights.shape[1], cells=50_000)  # stays in the processor's cache
        return np.concatenate([weights @ features(np.ascontiguousarray(z[:, part])) for part in parts], 1)

    def without(self, fold: int) -> "Regression":
        return replace(self, coefficients=self.fold_coefficients[fold])


@compiled
def _standardise(inputs: Array, angles: Array, shift: Array, scale: Array) -> Array:
    z, sine = np.empty((len(shift), inputs.shape[1])), len(inputs)
    for i in range(len(inputs)):
        for n in range(inputs.shape[1]):
            z[i, n] = ((math.cos(inputs[i, n]) if angles[i] else inputs[i, n]) - shift[i]) / scale[i]
            if angles[i]:
                z[sine, n] = (math.sin(inputs[i, n]) - shift[sine]) / scale[sine]
        sine += angles[i]
    return z


@compiled
def _features(z: Array, ends: Array, rates: Array, centres: Array) -> Array:
    """(point, feature). The inner loops run over the bumps, in vector instructions."""
    size, count = z.shape
    features = np.zeros((count, 1 + size + centres.shape[1]))
    for n in range(count):
        features[n, 0], bumps = 1.0, features[n, 1 + size :]
        for i in range(size):
            features[n, 1 + i] = min(max(z[i, n], ends[0, i]), ends[1, i])
            place = features[n, 1 + i] * rates[i]
            for k in range(len(bumps)):
                bumps[k] += (place - centres[i, k]) ** 2
        for k in range(len(bumps)):
            bumps[k] = _decay(bumps[k])
    return features


@compiled
def _decay(x: float) -> float:
    """exp(−x) to within 1e-12, as the 256th power of a short series. A call of `exp` would not be vectorised."""
    y = -(x if x < 40.0 else 40.0) / 256
    return (1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720))))))) ** 256
