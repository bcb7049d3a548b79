"""Positive-definite kernels with one bandwidth per dimension."""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from kbfilter.core.arrays import Array, evenly, whiten
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import TURN, lift

CHECKED_POINTS = 24


class Kernel(Protocol):
    def __call__(self, a: Array, b: Array, /) -> Array:
        """The Gram matrix (m, n) between the rows of `a` (m, d) and `b` (n, d)."""


def as_points(values: ArrayLike, name: str = "points") -> Array:
    """A float array (point, dimension); a flat array is many points in one dimension."""
    points = np.asarray(values, float)
    if points.ndim > 2:
        raise InputError(f"{name} must have shape (point, dimension), not {points.shape}")
    return points.reshape(-1, 1) if points.ndim < 2 else points


def require_callable(kernel: object, name: str = "kernel") -> None:
    """Refuse what cannot be a kernel, whatever the points."""
    if isinstance(kernel, type):
        raise InputError(f"{name} must be an instance, such as {kernel.__name__}(), and not the class itself")
    if not callable(kernel):
        raise InputError(f"{name} must be a kernel such as GaussianKernel(1.0), or a function, not {kernel!r}")


def require_kernel(kernel: Kernel, points: Array, name: str = "kernel", definite: bool = True) -> None:
    """Try `kernel` on a few of the `points` (point, dimension). Only inverting it needs it to be `definite`."""
    require_callable(kernel, name)
    some = points[evenly(len(points), CHECKED_POINTS)]
    contract = f"{name} must take two arrays (m, {some.shape[1]}) and (n, {some.shape[1]}) and return an array (m, n)"
    for first in (some[:1], some):
        try:
            gram = kernel(first.copy(), some.copy())
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"{contract}, but it failed: {error}") from error
        if not isinstance(gram, np.ndarray) or gram.shape != (len(first), len(some)):
            got = f"{type(gram).__name__} of shape {np.shape(gram)}"
            raise InputError(f"{contract}, but for {len(first)} and {len(some)} points it gave a {got}")
    if gram.dtype.kind not in "fiub" or not np.isfinite(gram).all():
        raise InputError(f"{name} must return finite real numbers")
    gram = gram.astype(float)
    if definite and not gram.any():
        raise InputError(f"{name} is zero on all of these points")
    slack = 1e-5 * abs(gram).max()
    if abs(gram - gram.T).max() > slack:
        raise InputError(f"{name} must be symmetric: k(a, b) = k(b, a)")
    if definite and (lowest := np.linalg.eigvalsh(gram)[0]) < -len(gram) * slack:
        raise InputError(
            f"{name} must be positive definite, but its Gram matrix has the eigenvalue {lowest:.3g}; "
            "a kernel measures likeness, and not distance"
        )


class _Unset(float):
    """The bandwidth of a kernel that was given none."""


UNSET = _Unset(1.0)


@dataclass(frozen=True, eq=False)
class RadialKernel:
    """A function of r = |a − b| / bandwidth, with value 1 at r = 0.

    Where `period` is finite that dimension is an angle, and its distance is the chord of the circle.
    A kernel with no bandwidth has 1, and a filter is free to tune it.
    """

    bandwidth: ArrayLike = UNSET
    period: ArrayLike | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        try:
            widths, periods = np.asarray(self.bandwidth, float), np.asarray(self.period, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"a kernel's bandwidth and period must be numbers: {error}") from error
        if widths.ndim > 1 or not widths.size or not (np.isfinite(widths) & (widths > 0)).all():
            raise InputError(f"bandwidth must be one positive number, or one per dimension, not {self.bandwidth}")
        if periods.ndim > 1 or (periods <= 0).any():
            raise InputError(f"period must be positive, or NaN for a dimension that is no angle, not {self.period}")

    @property
    def is_fixed(self) -> bool:
        """Whether it was given a bandwidth."""
        return not isinstance(self.bandwidth, _Unset)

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

    def on(self, dimensions: Array) -> Self:
        """The same kernel on some of its dimensions."""
        widths, periods = (setting[dimensions] if len(setting) > 1 else setting[0] for setting in self._settings)
        return replace(self, bandwidth=widths, period=periods if np.isfinite(periods).any() else None)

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
        height, whitener = self.convolved(covariance)
        return np.asarray(height * GaussianKernel()(a @ whitener.T, b @ whitener.T))

    def convolved(self, covariances: Array) -> tuple[Array, Array]:
        """The height c (...) and whitener W (..., d, d) with which E k(a, b + noise) = c exp(−|W (a − b)|²).

        For noise of covariance Σ (..., d, d) and H = diag(bandwidth²), WᵀW = (H + 2Σ)⁻¹ and c² = |H| / |H + 2Σ|.
        """
        if np.isfinite(self._settings[1]).any():
            raise InputError("Gaussian noise has no closed form under a kernel with angles")
        bandwidths = np.broadcast_to(self._settings[0], covariances.shape[-1])
        whiteners = whiten(np.diag(bandwidths**2) + 2 * covariances)
        heights = (bandwidths * np.diagonal(whiteners, axis1=-2, axis2=-1)).prod(-1)
        return heights, whiteners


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


@stored("product-kernel")
@dataclass(frozen=True)
class ProductKernel:
    """`first` on the leading `size` dimensions, times `second` on the rest."""

    first: Kernel
    size: int
    second: Kernel

    def __call__(self, a: Array, b: Array, /) -> Array:
        size = self.size
        return np.asarray(self.first(a[:, :size], b[:, :size]) * self.second(a[:, size:], b[:, size:]))
