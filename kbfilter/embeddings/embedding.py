"""A kernel mean embedding, and the estimators of Kanagawa and Fukumizu (2014) exactly as published.

An embedding m = Σ w_i k(·, X_i) stands for a distribution. Its weights may be negative and need not sum
to 1, so these estimates can be too: a probability below 0, say. `recover` gives a valid distribution.
"""

from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.errors import InputError
from kbfilter.embeddings.kernels import GaussianKernel, Kernel, RadialKernel, as_points, require_kernel

SMOOTHERS: dict[str, Callable[[Array], Array]] = {
    "gaussian": lambda u: np.exp(-(u**2)) / np.sqrt(np.pi),
    "logistic": lambda u: np.exp(-abs(u)) / (1 + np.exp(-abs(u))) ** 2,
    "bump": lambda u: np.exp(-1 / np.maximum(1 - u**2, 1e-9)) / 0.4439938161680794,
}


class Embedding:
    """Atoms `points` (n, d) with `weights` (n,), equal by default, under a `kernel`.

    Embeddings under one kernel are vectors: they can be added, subtracted, and scaled by numbers.
    """

    __array_ufunc__ = None  # so that a NumPy number on the left defers to `__rmul__`

    def __init__(self, points: ArrayLike, weights: ArrayLike | None = None, kernel: Kernel | None = None) -> None:
        self.points = as_points(points)
        count = len(self.points)
        if not self.points.size:
            raise InputError("an embedding needs at least one point")
        self.weights = np.full(count, 1 / count) if weights is None else np.asarray(weights, float)
        self.kernel: Kernel = GaussianKernel(1.0) if kernel is None else kernel
        if self.weights.shape != (count,):
            raise InputError(f"expected weights of shape ({count},), one per point, got {self.weights.shape}")
        if not (np.isfinite(self.points).all() and np.isfinite(self.weights).all()):
            raise InputError("an embedding's points and weights must be finite")
        if not isinstance(self.kernel, RadialKernel):
            require_kernel(self.kernel, self.points, definite=False)

    def __repr__(self) -> str:
        count, size = self.points.shape
        return f"<Embedding of {count} atoms in {size}-D, total weight {self.weights.sum():.4g}, {self.kernel}>"

    def __call__(self, points: ArrayLike) -> Array:
        """m(x) at each of `points` (point, d)."""
        at = self._same_size(points)
        parts = blocks(len(at), len(self.points))
        return np.concatenate([self.kernel(at[rows], self.points) @ self.weights for rows in parts])

    def __add__(self, other: "Embedding") -> "Embedding":
        if not isinstance(other, Embedding):
            return NotImplemented
        self._require_same_space(other)
        return Embedding(np.r_[self.points, other.points], np.r_[self.weights, other.weights], self.kernel)

    def __radd__(self, other: int) -> "Embedding":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # where `sum` starts

    def __mul__(self, factor: float) -> "Embedding":
        if not isinstance(factor, Real):
            return NotImplemented
        return Embedding(self.points, self.weights * factor, self.kernel)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Embedding":
        return self * (1 / float(divisor))

    def __neg__(self) -> "Embedding":
        return self * -1

    def __sub__(self, other: "Embedding") -> "Embedding":
        return self + -other if isinstance(other, Embedding) else NotImplemented

    def marginal(self, coordinates: int | Sequence[int], kernel: Kernel | None = None) -> "Embedding":
        """The embedding of some `coordinates`, in that order. A kernel of your own needs a `kernel` for them."""
        size, kept = self.points.shape[1], np.atleast_1d(coordinates)
        is_index = kept.ndim == 1 and kept.dtype.kind in "iu" and ((kept >= -size) & (kept < size)).all()
        if not is_index or len(np.unique(kept % size)) < len(kept):
            raise InputError(f"coordinates must be distinct indexes below {size}, not {coordinates!r}")
        if kernel is None:
            if not isinstance(self.kernel, RadialKernel):
                raise InputError("a kernel of your own cannot be taken apart; pass kernel= for these coordinates")
            kernel = self.kernel.on(kept)
        return Embedding(self.points[:, kept], self.weights, kernel)

    def inner(self, other: "Embedding") -> float:
        """The inner product in the kernel's Hilbert space."""
        self._require_same_space(other)
        return float(other.weights @ self(other.points))

    def mmd(self, other: "Embedding") -> float:
        """The maximum mean discrepancy: the distance between two embeddings."""
        return float(np.sqrt(max(self.inner(self) - 2 * self.inner(other) + other.inner(other), 0.0)))

    def normalised(self) -> "Embedding":
        total = self.weights.sum()
        if total <= 0:
            raise InputError(f"the weights must have a positive sum to be normalised, not {total:.3g}")
        return Embedding(self.points, self.weights / total, self.kernel)

    def expect(self, function: Callable[[Array], ArrayLike]) -> Array:
        """Σ w_i f(X_i) (Theorem 1). `function` takes all the points (n, d) and returns (n, ...)."""
        return np.asarray(np.tensordot(self.weights, values_at(function, self.points), 1))

    def mean(self) -> Array:
        return np.asarray(self.weights @ self.points)

    def covariance(self) -> Array:
        gaps = self.points - self.mean()
        return np.asarray((gaps.T * self.weights) @ gaps)

    def moment(self, order: int | Sequence[int], central: bool = False) -> Array:
        """Corollary 1. One order gives each coordinate's moment; one per coordinate gives a mixed moment."""
        powers = (self.points - central * self.mean()) ** as_orders(order, self.points.shape[1])
        return np.asarray(self.weights @ (powers.prod(1) if np.ndim(order) else powers))

    def skewness(self) -> Array:
        return np.asarray(self.moment(3, central=True) / self.moment(2, central=True) ** 1.5)

    def kurtosis(self) -> Array:
        """Excess kurtosis, which is 0 for a Gaussian."""
        return np.asarray(self.moment(4, central=True) / self.moment(2, central=True) ** 2 - 3)

    def probability(self, lower: ArrayLike | None = None, upper: ArrayLike | None = None) -> float:
        """The total weight in a closed box (Corollary 2). An end that is None or infinite is open."""
        above = True if lower is None else self.points >= self._per_coordinate(lower, "lower")
        below = True if upper is None else self.points <= self._per_coordinate(upper, "upper")
        return float(self.weights @ np.broadcast_to(above & below, self.points.shape).all(1))

    def density(
        self,
        points: ArrayLike,
        bandwidth: ArrayLike | None = None,
        smoother: str | Callable[[Array], Array] = "gaussian",
    ) -> Array:
        """Σ w_i J_h(x − X_i) (Eq. 7), with J_h the product over coordinates of J(u / h) / h.

        `bandwidth` h defaults to `scheduled_bandwidth()`. `smoother` J is "gaussian" (exp(−u²) / √π),
        "logistic", "bump", or any smooth function of one variable that integrates to 1 (footnote 3).
        """
        at = self._same_size(points)
        widths = self._per_coordinate(self.scheduled_bandwidth() if bandwidth is None else bandwidth, "bandwidth")
        if not (widths > 0).all():
            raise InputError(f"bandwidth must be positive, not {bandwidth!r}")
        if isinstance(smoother, str) and smoother not in SMOOTHERS:
            raise InputError(f"smoother must be a function or one of {', '.join(SMOOTHERS)}, not {smoother!r}")
        shape = SMOOTHERS[smoother] if isinstance(smoother, str) else smoother
        parts = (shape((at[rows, None] - self.points) / widths) for rows in blocks(len(at), self.points.size))
        return np.asarray(np.concatenate([part.prod(2) @ self.weights for part in parts]) / widths.prod())

    def scheduled_bandwidth(self, rate: float = 0.5) -> float:
        """Theorem 2's h = n^(−2b / (3d + 2)), for an embedding that converges as n^(−b), b = `rate`."""
        count, size = self.points.shape
        return float(count ** (-2 * rate / (3 * size + 2)))

    def preimage(self) -> Array:
        """The point whose own embedding is nearest: the peak of m, climbed from the highest atom."""
        from scipy.optimize import minimize

        start = self.points[self(self.points).argmax()]
        scale = self.points.std(0) + 1e-12
        return np.asarray(start + scale * minimize(lambda z: -self(start + scale * z[None])[0], 0 * start).x)

    def mixture_fit(self, spread: ArrayLike, most: int = 300) -> "Embedding":
        """The mixture of Gaussians of standard deviation `spread`, on up to `most` atoms, nearest to m.

        Song et al. (2008). Returns the centres with their non-negative weights, so that the fitted
        density is the result's `density(points, bandwidth=√2 · spread)`.
        """
        from scipy.optimize import nnls

        if not isinstance(self.kernel, GaussianKernel):
            raise InputError(f"the mixture fit needs a GaussianKernel, not {self.kernel}")
        variances = self._per_coordinate(spread, "spread") ** 2
        centres = self.points[np.argsort(-self.weights, kind="stable")[:most]]
        gram = self.kernel.blurred(centres, centres, np.diag(2 * variances))
        target = self.kernel.blurred(centres, self.points, np.diag(variances)) @ self.weights
        root = np.linalg.cholesky(gram + 1e-9 * np.eye(len(gram)))
        # One heavy extra row holds the sum at 1.
        system = np.vstack([root.T, np.full(len(gram), 1e3)])
        weights = nnls(system, np.r_[np.linalg.solve(root, target), 1e3], maxiter=100 * len(gram))[0]
        return Embedding(centres[weights > 0], weights[weights > 0] / weights.sum(), self.kernel)

    def _require_same_space(self, other: "Embedding") -> None:
        if other.kernel != self.kernel:
            raise InputError(f"embeddings must share a kernel, not {self.kernel} and {other.kernel}")
        if (size := self.points.shape[1]) != other.points.shape[1]:
            raise InputError(f"embeddings must have the same dimension, not {size} and {other.points.shape[1]}")

    def _same_size(self, points: ArrayLike) -> Array:
        size, given = self.points.shape[1], np.asarray(points, float)
        at = given[None] if given.shape == (size,) else as_points(given)
        if at.shape[1] != size:
            raise InputError(f"expected points of shape (point, {size}), got {given.shape}")
        return at

    def _per_coordinate(self, values: ArrayLike, name: str) -> Array:
        size, given = self.points.shape[1], np.asarray(values, float)
        if given.shape not in ((), (1,), (size,)) or np.isnan(given).any():
            raise InputError(f"{name} must be one number or {size}, not {values!r}")
        return np.broadcast_to(given, size)


def values_at(function: Callable[[Array], ArrayLike], points: Array) -> Array:
    values = np.asarray(function(points))
    if values.shape[:1] != (len(points),):
        raise InputError(f"the function must return one value per point, ({len(points)}, ...), not {values.shape}")
    return values


def as_orders(order: int | Sequence[int], size: int) -> Array:
    orders = np.asarray(order)
    if orders.shape not in ((), (size,)) or orders.dtype.kind not in "iu" or (orders < 0).any():
        raise InputError(f"order must be a whole number from 0, or {size} of them, not {order}")
    return np.broadcast_to(orders, size)
