"""A learned function: a constant, a linear part and a few Gaussian bumps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, blocks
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

    @classmethod
    def linear(cls, inputs: Array, angles: Array) -> "Basis":
        lifted = lift(inputs, angles)
        spread = lifted.std(1)
        size = len(lifted)
        return cls(angles, lifted.mean(1), np.where(spread > 1e-9, spread, np.inf), np.ones(size), np.zeros((0, size)))

    @property
    def linear_size(self) -> int:
        return 1 + len(self.shift)

    @property
    def input_rates(self) -> Array:
        """(input,) inverse length scales in the inputs' own units. An angle gets the greater of its two."""
        rates, sines = np.split(self.rates / self.scale, [len(self.angles)])
        rates[self.angles] = np.maximum(rates[self.angles], sines)
        return rates

    def standardise(self, inputs: Array) -> Array:
        return np.asarray((lift(inputs, self.angles) - self.shift[:, None]) / self.scale[:, None])

    def __call__(self, inputs: Array) -> Array:
        """Features (feature, point) of `inputs` (input, point), in the inputs' precision."""
        size = self.linear_size
        shift, gain, squared_rates, exponents = self._constants[inputs.dtype.itemsize]
        # One row above the features holds |z|², so that a single product gives every exponent.
        table = np.empty((1 + size + len(self.centres), inputs.shape[1]), inputs.dtype)
        table[1] = 1
        z, bumps = table[2 : 1 + size], table[1 + size :]
        np.subtract(lift(inputs, self.angles), shift, out=z)
        z *= gain
        if len(bumps):
            np.matmul(squared_rates, z * z, out=table[0])
            np.matmul(exponents, table[: 1 + size], out=bumps)
            bumps.clip(-40, 0, out=bumps)  # denormal numbers are slow
            np.exp(bumps, out=bumps)
        return table[1:]

    @cached_property
    def _constants(self) -> dict[int, tuple[Array, ...]]:
        squared = self.rates**2
        exponents = np.c_[-np.ones(len(self.centres)), -(self.centres**2) @ squared, 2 * self.centres * squared]
        parts = (self.shift[:, None], 1 / self.scale[:, None], squared, exponents)
        return {width: tuple(part.astype(f"f{width}") for part in parts) for width in (4, 8)}


@stored("regression")
@dataclass(frozen=True)
class Regression:
    basis: Basis
    coefficients: Array  # (output, feature)
    fold_coefficients: Array  # (fold, output, feature), each fitted without that fold's rows

    def __call__(self, inputs: Array) -> Array:
        """Outputs (output, point) at `inputs` (input, point), in single precision."""
        inputs = inputs.astype(np.float32, copy=False)
        if not len(self.basis.centres):
            slopes, level = self._line
            return np.asarray(np.dot(slopes, lift(inputs, self.basis.angles)) + level)
        weights = self._single
        if inputs.shape[1] * weights.shape[1] < 200_000:
            return np.asarray(weights @ self.basis(inputs))
        parts = blocks(inputs.shape[1], weights.shape[1], cells=100_000)  # stays in the processor's cache
        return np.concatenate([weights @ self.basis(inputs[:, part]) for part in parts], 1)

    def without(self, fold: int) -> "Regression":
        return replace(self, coefficients=self.fold_coefficients[fold])

    @cached_property
    def _single(self) -> Array:
        return self.coefficients.astype(np.float32)

    @cached_property
    def _line(self) -> tuple[Array, Array]:
        slopes = self.coefficients[:, 1 : self.basis.linear_size] / self.basis.scale
        level = self.coefficients[:, :1] - slopes @ self.basis.shift[:, None]
        return slopes.astype(np.float32), level.astype(np.float32)
