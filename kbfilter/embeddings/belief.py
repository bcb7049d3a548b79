"""What a filter believes about the state, and the rows that it reads."""

from dataclasses import dataclass, field

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.kernels import GaussianKernel, Kernel
from kbfilter.embeddings.mixture import Mixture

RESTART = 1e-5
"""The chance, at each step, that the target is somewhere else altogether. It lets a lost filter recover."""

USUAL_KERNEL = GaussianKernel(0.5)
"""Half a standard deviation of the training states wide, for beliefs whose maker used no kernel of its own."""

PRIOR_POINTS = 2048


@stored("belief")
@dataclass(slots=True)  # the quickest kind to make, and a step makes two
class Belief:
    """The embedding Σ_i w_i E k(·, X_i) in standard units, where each atom X_i is a point or a Gaussian.

    The user's coordinates come first, and `kernel` is on those. A filter may add hidden coordinates after them.
    """

    points: Array  # (coordinate, atom); the means, where atoms are Gaussians
    weights: Array  # (atom,), summing to 1
    kernel: Kernel = USUAL_KERNEL
    covariances: Array | None = field(default=None, kw_only=True)  # (atom, coordinate, coordinate)

    @classmethod
    def even(cls, points: Array) -> "Belief":
        return Belief(points.astype(np.float32), np.full(points.shape[1], 1 / points.shape[1], np.float32))

    @classmethod
    def of(cls, density: Mixture) -> "Belief":
        """The last step of `density`, as Gaussian atoms."""
        return Belief(density.means[-1].T, density.weights[-1], covariances=density.covariances[-1])

    def as_points(self) -> "Belief":
        """The same belief on point atoms."""
        if self.covariances is None:
            return self
        density = Mixture(self.weights[None], self.points.T[None], self.covariances[None])
        return Belief.even(density.quadrature(PRIOR_POINTS)[0].T)


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one run, in standard units."""

    observations: Array  # (row, channel), NaN where missing
    controls: Array  # (row, control), NaN where unknown
    elapsed: Array  # (row,) training steps since the row before; infinite where the belief starts afresh
    numbers: Array  # (row,) position in the run, which seeds the row's noise
    extra_noise: Array | None = None  # (row, channel) variance that a faulty channel has gained; None if there is none
    known: Array | None = None  # (row, coordinate) true states, NaN where unknown; None if there is none
    is_split: bool = False  # `elapsed` may be part of a step, though training had only whole ones
    shifts: Array | None = None  # (row,) steps by which the local clock has just gone forward; None if it is not kept

    def __len__(self) -> int:
        return len(self.elapsed)

    def __getitem__(self, rows: slice | Array) -> "Rows":
        extra = None if self.extra_noise is None else self.extra_noise[rows]
        known = None if self.known is None else self.known[rows]
        columns = self.observations[rows], self.controls[rows], self.elapsed[rows], self.numbers[rows]
        return Rows(*columns, extra, known, self.is_split, None if self.shifts is None else self.shifts[rows])

    @classmethod
    def empty(cls, count: int, channels: int, controls: int) -> "Rows":
        """A fresh run of `count` rows with nothing in them."""
        cells = (np.full((count, width), np.nan) for width in (channels, controls))
        return cls(next(cells), next(cells), np.r_[np.inf, np.ones(count - 1)], np.arange(count))

    @property
    def is_known(self) -> Array:
        """(row,) whether any coordinate of the state is."""
        return np.zeros(len(self), bool) if self.known is None else np.asarray(np.isfinite(self.known).any(1))

    def blank(self) -> "Rows":
        """One empty row as wide as these."""
        return Rows.empty(1, self.observations.shape[1], self.controls.shape[1])
