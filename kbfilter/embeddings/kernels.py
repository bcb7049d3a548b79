"""Positive-definite kernels with one bandwidth per dimension."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import TURN, lift


class Kernel(Protocol):
    def __call__(self, a: Array, b: Array, /) -> Array:
        """The Gram matrix (m, n) between the rows of `a` (m, d) and `b` (n, d)."""


def as_points(values: ArrayLike, name: str = "points") -> Array:
    """A float array (point, dimension); a flat array is many points in one dimension."""
    points = np.asarray(values, float)
    if points.ndim > 2:
        raise InputError(f"{name} must have shape (point, dimension), not {points.shape}")
    return points.reshape(-1, 1) if points.ndim < 2 else points


@dataclass(frozen=True, eq=False)
class RadialKernel:
    """A function of r = |a − b| / bandwidth, with value 1 at r = 0.

    Where `period` is finite that dimension is an angle, and its distance is the chord of the circle.
    """

    bandwidth: ArrayLike = 1.0
    period: ArrayLike | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        widths = np.asarray(self.bandwidth, float)
        if widths.ndim > 1 or not (np.isfinite(widths) & (widths > 0)).all():
            raise InputError(f"bandwidth must be one positive number, or one per dimension, not {widths}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and all(
            np.array_equal(a, b, equal_nan=True) for a, b in zip(self._settings, other._settings, strict=True)
        )

    def __hash__(self) -> int:
        return hash(tuple(self._settings[0]))

    def __call__(self, a: ArrayLike, b: ArrayLike, /) -> Array:
        first, second = as_points(a), as_points(b)
        if first.shape[1] != second.shape[1]:
            raise InputError(f"expected points of {first.shape[1]} dimensions, got {second.shape[1]}")
        return self.between_scaled(self.scaled(first), self.scaled(second))

    def between_scaled(self, a: Array, b: Array) -> Array:
        return self.profile(cdist(a, b, "sqeuclidean"))

    def profile(self, squared: Array) -> Array:
        """The kernel's value at r² = `squared`."""
        raise NotImplementedError

    @property
    def _settings(self) -> tuple[Array, Array]:
        return np.asarray(self.bandwidth, float).ravel(), np.asarray(self.period, float).ravel()

    def scaled(self, points: Array) -> Array:
        """The same points where r is the plain distance between them."""
        size = points.shape[1]
        if any(len(setting) not in (1, size) for setting in self._settings):
            raise InputError(f"{self} does not suit points of {size} dimensions")
        widths, periods = (np.broadcast_to(setting, size) for setting in self._settings)
        angles = np.isfinite(periods)
        radii = np.where(angles, periods / TURN, 1.0)
        return np.asarray(lift((points / radii).T, angles).T * np.r_[radii / widths, (radii / widths)[angles]])


def standard_kernel(width: Array | float, angles: Array) -> "GaussianKernel":
    """A Gaussian kernel in standard units, where the `angles` are radians."""
    return GaussianKernel(width, period=np.where(angles, TURN, np.nan) if angles.any() else None)


@stored("gaussian-kernel")
class GaussianKernel(RadialKernel):
    """exp(−r²), the kernel of Kanagawa and Fukumizu (2014)."""

    def profile(self, squared: Array) -> Array:
        return np.asarray(np.exp(-squared))

    def blurred(self, a: Array, b: Array, covariance: Array) -> Array:
        """E k(a, b + noise) for Gaussian noise of this `covariance`, in closed form (Nishiyama et al. 2020)."""
        if np.isfinite(self._settings[1]).any():
            raise InputError("Gaussian noise has no closed form under a kernel with angles")
        own = np.broadcast_to(self._settings[0] ** 2, a.shape[1])
        root = np.linalg.cholesky(np.diag(own) + 2 * covariance)
        whitener = np.linalg.inv(root).T
        return np.asarray(np.sqrt(own).prod() / root.diagonal().prod() * GaussianKernel()(a @ whitener, b @ whitener))


@stored("laplace-kernel")
class LaplaceKernel(RadialKernel):
    """exp(−r)."""

    def profile(self, squared: Array) -> Array:
        return np.asarray(np.exp(-np.sqrt(squared)))


@stored("matern-kernel")
class MaternKernel(RadialKernel):
    """(1 + √3 r) exp(−√3 r), the Matérn kernel of smoothness 3/2."""

    def profile(self, squared: Array) -> Array:
        distance = np.sqrt(3 * squared)
        return np.asarray((1 + distance) * np.exp(-distance))
