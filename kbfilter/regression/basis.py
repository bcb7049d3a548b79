"""A learned function: a constant, a linear part and a few Gaussian bumps."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift

SHIFT, SCALE, LOW, HIGH, RATE = range(5)
BLOCK = 128  # points whose features stay in the processor's cache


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
        return standardise(plain(inputs), self.angles, self.table)

    def __call__(self, inputs: Array) -> Array:
        """Features (feature, point) of `inputs` (input, point)."""
        return _features(self.standardise(inputs), 0, inputs.shape[1], self.table, self.scaled_centres).T

    @cached_property
    def table(self) -> Array:
        """For compiled loops, whose every argument costs time. Its rows are `SHIFT` to `RATE`."""
        return plain([self.shift, self.scale, *self.range, self.rates])

    @cached_property
    def scaled_centres(self) -> Array:
        return plain((self.centres * self.rates).T)


@stored("regression")
@dataclass(frozen=True)
class Regression:
    basis: Basis
    coefficients: Array  # (output, feature)
    fold_coefficients: Array  # (fold, output, feature), each fitted without that fold's rows

    def __call__(self, inputs: Array) -> Array:
        """Outputs (output, point) at `inputs` (input, point)."""
        return regress(self.basis.standardise(inputs), *self.packed)

    @cached_property
    def packed(self) -> tuple[Array, Array, Array]:
        """The arguments of `regress`."""
        return self.basis.table, self.basis.scaled_centres, plain(self.coefficients)

    @property
    def cost(self) -> float:
        """Roughly the microseconds that each point takes."""
        bumps, inputs = self.basis.centres.shape
        return float(bumps * (12 + 2 * inputs + len(self.coefficients)) + 50 * inputs) / 9000

    def without(self, fold: int) -> "Regression":
        return replace(self, coefficients=self.fold_coefficients[fold])


@compiled
def standardise(inputs: Array, angles: Array, table: Array) -> Array:
    z, sine = np.empty((table.shape[1], inputs.shape[1])), len(inputs)
    for i in range(len(inputs)):
        shift, sharpness = table[SHIFT, i], 1 / table[SCALE, i]
        if angles[i]:
            for n in range(inputs.shape[1]):
                z[i, n] = (math.cos(inputs[i, n]) - shift) * sharpness
                z[sine, n] = (math.sin(inputs[i, n]) - table[SHIFT, sine]) / table[SCALE, sine]
            sine += 1
        else:
            for n in range(inputs.shape[1]):
                z[i, n] = (inputs[i, n] - shift) * sharpness
    return z


@compiled
def regress(z: Array, table: Array, centres: Array, coefficients: Array) -> Array:
    """Outputs (output, point) at standardised inputs. Cost: bumps · (inputs + outputs) for each point."""
    values = np.empty((len(coefficients), z.shape[1]))
    if not (centres.shape[1] and len(values)):  # a line needs no table of features
        for j in range(len(values)):
            for n in range(z.shape[1]):
                values[j, n] = coefficients[j, 0]
            for i in range(len(z)):
                slope, low, high = coefficients[j, 1 + i], table[LOW, i], table[HIGH, i]
                for n in range(z.shape[1]):
                    values[j, n] += slope * min(max(z[i, n], low), high)
        return values
    for start in range(0, z.shape[1], BLOCK):
        part = np.dot(coefficients, _features(z, start, min(BLOCK, z.shape[1] - start), table, centres).T)
        for j in range(len(part)):
            own = values[j, start:]
            for n in range(part.shape[1]):
                own[n] = part[j, n]
    return values


@compiled
def _features(z: Array, start: int, count: int, table: Array, centres: Array) -> Array:
    """(point, feature) for `count` points from `start`. The inner loops run over the bumps, in vector instructions."""
    size = len(z)
    features = np.zeros((count, 1 + size + centres.shape[1]))
    for n in range(count):
        features[n, 0], bumps = 1.0, features[n, 1 + size :]
        for i in range(size):
            features[n, 1 + i] = min(max(z[i, start + n], table[LOW, i]), table[HIGH, i])
            place = features[n, 1 + i] * table[RATE, i]
            for k in range(len(bumps)):
                bumps[k] += (place - centres[i, k]) ** 2
        for k in range(len(bumps)):
            bumps[k] = decay(bumps[k])
    return features


@compiled
def decay(x: float) -> float:
    """exp(−x) to within 1e-12, as the 256th power of a short series. A call of `exp` would not be vectorised."""
    y = -(x if x < 40.0 else 40.0) / 256
    return (1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720))))))) ** 256
