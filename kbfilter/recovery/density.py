"""A mixture folded into the state space: wrapped round angles, and reflected off bounds.

Folding moves mass and never loses it, so the result has mass 1 exactly where the state can be. Its density
is the sum of the mixture's mirror images, and its samples are the mixture's samples, folded.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from kbfilter.core.arrays import Array, blocks, pad_to
from kbfilter.embeddings.mixture import Mixture, blend, sobol
from kbfilter.embeddings.space import TURN, Space, wrap

NEGLIGIBLE = 1e-8
FEW_CELLS = 50_000


@dataclass(frozen=True)
class Chart:
    """The density as a sum of Gaussians, valid between `low` and `high` (step, coordinate)."""

    images: Mixture
    low: Array
    high: Array

    def __getitem__(self, steps: slice | Array) -> "Chart":
        return Chart(self.images[steps], self.low[steps], self.high[steps])


@dataclass(frozen=True)
class Density:
    unfolded: Mixture
    space: Space

    def __len__(self) -> int:
        return len(self.unfolded)

    def __getitem__(self, steps: slice | Array) -> "Density":
        return Density(self.unfolded[steps], self.space)

    def groups(self, cost: Callable[[int], int]) -> Iterator[tuple["Density", Array]]:
        """A few steps at a time, with their positions. `cost` is a step's temporary numbers, given its components.

        Steps with about as many components go together, so that little is spent on padding.
        """
        whole = self.unfolded
        if len(self) * cost(whole.components) < FEW_CELLS:
            yield self, np.arange(len(self))
            return
        used = whole.components - (whole.weights[:, ::-1] > 0).argmax(1)
        kinds = np.ceil(np.log(used) / np.log(1.4))
        for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            narrow = whole.first(used[alike].max())
            for rows in blocks(len(alike), cost(narrow.components), 8 * FEW_CELLS):
                yield Density(narrow[alike[rows]], self.space), alike[rows]

    def each(self, work: Callable[["Density", Array], Array], cost: Callable[[int], int]) -> Array:
        """Join what `work` makes (step, ...) of the `groups`. Results of unequal widths are padded with NaN."""
        found, steps = zip(*[(work(part, steps), steps) for part, steps in self.groups(cost)], strict=True)
        if found[0].ndim > 1:
            width = max(part.shape[1] for part in found)
            found = tuple(pad_to(part, width, 1, np.nan) for part in found)
        return np.asarray(np.concatenate(found)[np.concatenate(steps).argsort()])

    def marginal(self, coordinates: Array) -> "Density":
        return Density(self.unfolded.marginal(coordinates), self.space.select(coordinates))

    @cached_property
    def mixture(self) -> Mixture:
        """No component is wider than half its range, so that a few images suffice."""
        if self.space.is_flat:
            return self.unfolded
        widest = np.where(self.space.angles, TURN, self.space.high - self.space.low) / 2
        shrink = np.minimum(widest / self.unfolded.spreads, 1)
        return replace(self.unfolded, covariances=self.unfolded.covariances * shrink[..., None] * shrink[..., None, :])

    @cached_property
    def resultant(self) -> Array:
        """E exp(i x) (step, coordinate). Its angle is the mean direction; it is short where there is none."""
        mixture = self.mixture
        return np.asarray(np.einsum("tk,tkd->td", mixture.weights, np.exp(1j * mixture.means - mixture.spreads**2 / 2)))

    @cached_property
    def chart(self) -> Chart:
        """With each circle cut opposite its mean direction."""
        return self.chart_around(np.angle(self.resultant) if self.space.has_angles else np.zeros(1))

    def chart_around(self, middle: Array) -> Chart:
        space, images = self.space, self.mixture
        shape = (len(self), space.size)
        middle = np.broadcast_to(middle, shape)
        low, high = (
            np.where(space.angles, middle - np.pi, space.low),
            np.where(space.angles, middle + np.pi, space.high),
        )
        if space.has_angles:
            images = replace(
                images,
                means=np.where(space.angles, middle[:, None] + wrap(images.means - middle[:, None]), images.means),
            )
        for j in np.flatnonzero(space.is_folded).tolist():
            mirrors = [_image(images, j, sign, shift, low, high) for sign, shift in _mirrors(space, j)]
            images = blend([images, *mirrors], np.ones((1, 1 + len(mirrors))))
        return Chart(images, low, high)

    def log_density(self, points: Array) -> Array:
        """(step, point) at `points` (step or 1, point, coordinate); NaN at a point that has one."""
        space, count = self.space, points.shape[1]
        logs = np.empty((len(self), count))
        for part, steps in self.groups(lambda components: 2 * components * space.size * count):
            chart, own = part.chart, points if len(points) == 1 else points[steps]
            for some in blocks(count, len(part) * chart.images.components * space.size, cells=200_000):
                logs[steps, some] = chart.images.log_density(space.above(chart.low[:, None], own[:, some]))
        if not space.is_flat:
            logs[~space.contains(points) & ~np.isnan(logs)] = -np.inf
        return logs

    def draw(self, uniforms: Array) -> Array:
        return self.space.fold(self.mixture.draw(uniforms))

    def quadrature(self, count: int) -> Array:
        """Equally weighted quasi-random points (step, count, coordinate)."""
        return self.space.fold(self.mixture.quadrature(count))

    def stratified(self, count: int) -> tuple[Array, Array]:
        """Unfolded points (step, component × count, coordinate) and their weights.

        Every component gets its own points, with exactly its mean and covariance.
        """
        mixture = self.mixture
        half = ndtri(sobol(count // 2, mixture.size))
        noise = np.r_[half, -half] @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
        points = mixture.means[:, :, None] + noise @ mixture.roots.mT
        return points.reshape(len(self), mixture.components * count, mixture.size), np.repeat(
            mixture.weights, count, 1
        ) / count


def _mirrors(space: Space, j: int) -> list[tuple[int, float]]:
    """The maps x → sign · x + shift whose images fold onto coordinate j."""
    if space.angles[j]:
        return [(1, turns * TURN) for turns in (-2, -1, 1, 2)]
    low, high = space.low[j], space.high[j]
    mirrors = [(-1, 2 * low), (-1, 2 * high), (1, 2 * (high - low)), (1, 2 * (low - high))]
    return [(sign, shift) for sign, shift in mirrors if np.isfinite(shift)]


def _image(mixture: Mixture, j: int, sign: int, shift: float, low: Array, high: Array) -> Mixture:
    is_j = np.arange(mixture.size) == j
    signs = np.where(is_j, sign, 1)
    means, spread = mixture.means * signs + shift * is_j, mixture.spreads[..., j]
    inside = ndtr((high[:, [j]] - means[..., j]) / spread) - ndtr((low[:, [j]] - means[..., j]) / spread)
    weights = np.where(mixture.weights * inside > NEGLIGIBLE, mixture.weights, 0)
    return Mixture(weights, means, mixture.covariances * np.outer(signs, signs))
