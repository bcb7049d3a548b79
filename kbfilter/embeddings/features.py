"""Low-rank features f, with k(a, b) ≈ f(a) · f(b), so that no n-by-n matrix is ever needed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.tags import stored
from kbfilter.embeddings.kernels import Kernel, RadialKernel, as_points, require_kernel


def pivoted_cholesky(points: Array, kernel: Kernel, rank: int, tolerance: float) -> tuple[Array, Array]:
    """Return the pivots (r,) and a factor (n, r) of the Gram matrix, at a cost of O(n r²).

    Pivots are drawn in proportion to the variance left, which unlike the greedy choice does not spend a
    small rank on outliers. It stops when the mean variance left is `tolerance` of the original. Every
    prefix of the pivots is itself a good choice.
    """
    rng = np.random.default_rng(0)
    if isinstance(kernel, RadialKernel):  # scale once, and not again for every pivot
        points, kernel, left = np.ascontiguousarray(kernel.scaled(points)), kernel.between_scaled, np.ones(len(points))
    else:
        left = np.concatenate([np.diag(kernel(points[rows], points[rows])) for rows in blocks(len(points), 1, 128)])
    enough = tolerance * left.mean()
    factor = np.zeros((min(rank, len(points)), len(points)))
    pivots: list[int] = []
    while len(pivots) < len(factor) and left.mean() > enough:
        done, edges = len(pivots), left.cumsum()
        pivot = int(edges.searchsorted(rng.random() * edges[-1]))
        column = kernel(points[pivot : pivot + 1], points)[0] - factor[:done, pivot] @ factor[:done]
        factor[done] = column / np.sqrt(left[pivot])
        left = left - factor[done] ** 2
        left[left < enough / 10] = 0  # a pivot this small would amplify rounding
        pivots.append(pivot)
    return np.array(pivots, np.intp), factor[: len(pivots)].T


@stored("low-rank-features")
@dataclass(frozen=True)
class LowRankFeatures:
    """Nyström features: kernel values at a few landmarks, whitened."""

    kernel: Kernel
    landmarks: Array
    whitener: Array

    @classmethod
    def fit(cls, points: ArrayLike, kernel: Kernel, rank: int = 300, tolerance: float = 1e-12) -> "LowRankFeatures":
        known = as_points(points)
        if not isinstance(kernel, RadialKernel):
            require_kernel(kernel, known)
        pivots, factor = pivoted_cholesky(known, kernel, rank, tolerance)
        return cls(kernel, known[pivots], solve_triangular(factor[pivots], np.eye(len(pivots)), lower=True).T)

    @property
    def rank(self) -> int:
        return len(self.landmarks)

    def __call__(self, points: ArrayLike) -> Array:
        """Features (point, rank)."""
        return np.asarray(self.kernel(as_points(points), self.landmarks) @ self.whitener)
