"""A mixture folded into the state space: wrapped round angles, and reflected off bounds.

Folding moves mass and never loses it, so the result has mass 1 exactly where the state can be. Its density
is the mixture's, summed over the images of a point, and its samples are the mixture's samples, folded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, blocks, pad_to
from kbfilter.core.compiled import compiled, plain
from kbfilter.embeddings.classes import log_spike_height, on_classes
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import TURN, Space
from kbfilter.recovery.folding import REACH

MOST_IMAGES = 32  # of one point under one component
FAINT = 1e-5


@dataclass(frozen=True)
class Density:
    unfolded: Mixture
    space: Space

    def __len__(self) -> int:
        return len(self.unfolded)

    def __getitem__(self, steps: slice | Array) -> "Density":
        return Density(self.unfolded[steps], self.space)

    def each(self, work: Callable[["Density", slice], Array], cells: int = 0) -> Array:
        """Join what `work` makes (step, ...) of a few steps at a time, each of which needs about `cells` numbers.

        Results of unequal widths are padded with NaN.
        """
        cells += 4 * self.unfolded.components * self.space.size**2
        parts = blocks(len(self), cells * math.prod(len(own) or 1 for own in self.space.classes), 1_000_000)
        found = [work(self[steps], steps) for steps in parts]
        if found[0].ndim > 1:
            width = max(part.shape[1] for part in found)
            found = [pad_to(part, width, 1, np.nan) for part in found]
        return np.concatenate(found)

    def marginal(self, coordinates: Array) -> "Density":
        return Density(self.unfolded.marginal(coordinates), self.space.select(coordinates))

    @cached_property
    def mixture(self) -> Mixture:
        """No component is wider than half its range, so that a few images suffice."""
        space, mixture = self.space, on_classes(self.unfolded, self.space)
        if space.is_flat:
            return mixture
        shrink = np.minimum(np.where(space.angles, TURN, space.high - space.low) / 2 / mixture.spreads, 1)
        if shrink.min(initial=1) == 1:
            return mixture
        return replace(mixture, covariances=mixture.covariances * (shrink[..., None] * shrink[..., None, :]))

    @cached_property
    def resultant(self) -> Array:
        """E exp(i x) (step, coordinate) of each angle, and else 0. It is short where there is no mean direction."""
        mixture, angles = self.mixture, self.space.angles
        resultant = np.zeros((len(self), len(angles)), complex)
        terms = np.exp(1j * mixture.means[..., angles] - mixture.spreads[..., angles] ** 2 / 2)
        resultant[:, angles] = np.einsum("tk,tkd->td", mixture.weights, terms)
        return resultant

    @cached_property
    def ends(self) -> tuple[Array, Array]:
        """Where each coordinate starts and stops (step, coordinate). A circle is cut opposite its mean direction."""
        space, middle = self.space, np.angle(self.resultant)
        return np.where(space.angles, middle - np.pi, space.low), np.where(space.angles, middle + np.pi, space.high)

    @cached_property
    def marginals(self) -> tuple[Array, Array, Array, Array, Array]:
        """Weights, means, spreads, periods and mirrors, as compiled loops take them."""
        mixture = self.mixture
        return plain(mixture.weights), plain(mixture.means), plain(mixture.spreads), *self.space.folds

    def log_density(self, points: Array) -> Array:
        """(step, point) at `points` (step or 1, point, coordinate); NaN at a point that has one."""
        count = points.shape[1]

        def evaluated(part: Density, steps: slice) -> Array:
            own = plain(points if len(points) == 1 else points[steps]).reshape(-1, self.space.size)
            return part.log_density_at(np.repeat(np.arange(len(part)), count), own).reshape(len(part), count)

        logs = self.each(evaluated, count)
        if self.space.is_bounded:
            logs[~self.space.contains(points) & ~np.isnan(logs)] = -np.inf
        return logs

    def log_density_at(self, steps: Array, points: Array) -> Array:
        """Of each of `steps` at its own row of `points`, which repeat if they are fewer. Bounds act as mirrors."""
        return self._summed(steps, points)[0]

    def pulls_at(self, steps: Array, points: Array) -> tuple[Array, Array, Array]:
        """The log density, its gradient, and the components' precisions averaged by their shares of the point."""
        pulls = np.zeros((len(steps), self.space.size, 1 + self.space.size))
        return self._summed(steps, points, pulls)[0], pulls[..., 0], pulls[..., 1:]

    def doubt_at(self, steps: Array, points: Array) -> Array:
        """The entropy of which component, and which image, a point came from."""
        return self._summed(steps, points)[1]

    def _summed(self, steps: Array, points: Array, pulls: Array | None = None) -> tuple[Array, Array]:
        rows, results = self.mixture.components * MOST_IMAGES, np.empty((2, len(steps)))
        tables, lines = np.empty((2, rows, self.space.size)), np.empty((2, rows))
        work = tables[0], tables[1], lines[0], lines[1], np.empty(rows, np.intp)
        precisions, pulls = (np.empty((0,) * 4), np.empty((0,) * 3)) if pulls is None else (self._precisions, pulls)
        components = *self._terms, *self.marginals[1:]
        _sum_images(plain(steps, np.intp), plain(points), *components, *work, precisions, pulls, results)
        return results[0], results[1]

    @cached_property
    def _terms(self) -> tuple[Array, Array]:
        return plain(self.mixture.log_heights - log_spike_height(self.space)), plain(self.mixture.whiteners)

    @cached_property
    def _precisions(self) -> Array:
        return plain(self.mixture.whiteners.mT @ self.mixture.whiteners)

    def draw(self, uniforms: Array) -> Array:
        return self.space.fold(self.mixture.draw(uniforms))

    def quadrature(self, count: int) -> Array:
        """Equally weighted quasi-random points (step, count, coordinate)."""
        return self.space.fold(self.mixture.quadrature(count))


@compiled
def _sum_images(
    steps: Array, points: Array, heights: Array, whiteners: Array, means: Array, spreads: Array,
    periods: Array, mirrors: Array, gaps: Array, signs: Array, logs: Array, doubts: Array, owners: Array,
    precisions: Array, pulls: Array, results: Array,
) -> None:  # fmt: skip
    """A point's images multiply with each folded coordinate, so they are built up one coordinate at a time.

    Each has its `gaps` from the mean of the component that owns it, `signs` that are −1 where it is mirrored, and a
    log weight. One that is faint, or finds no room, leaves its weight to the sibling nearest the mean. That still gives
    a density of mass 1, and the exact one unless many correlated coordinates are folded at once.
    Cost: O(images · d²) a point.
    """
    size = points.shape[1]
    for n in range(len(steps)):
        t, at, count, peak = steps[n], n % len(points), 0, -1e300
        for k in range(heights.shape[1]):
            if heights[t, k] < peak - 15 - size:  # too low to count, whatever its images
                continue
            first, logs[count], doubts[count], owners[count] = count, heights[t, k], 0.0, k
            count += 1
            for j in range(size):
                period, slope, is_mirrored = periods[j], whiteners[t, k, j, j], not math.isnan(mirrors[j])
                direct, mirrored = points[at, j] - means[t, k, j], 2 * mirrors[j] - points[at, j] - means[t, k, j]
                if period:
                    direct -= period * np.rint(direct / period)
                    mirrored -= period * np.rint(mirrored / period)
                gap, other, sign = (mirrored, direct, -1.0) if abs(mirrored) < abs(direct) else (direct, mirrored, 1.0)
                reach = REACH * spreads[t, k, j]
                turns = math.floor(reach / period + 0.5) if period else 0
                for image in range(first, count):
                    offset = 0.0
                    for i in range(j):
                        offset += whiteners[t, k, j, i] * gaps[image, i]
                    base, z = logs[image], offset + slope * gap
                    gaps[image, j], signs[image, j], logs[image] = gap, sign, base - z * z / 2
                    for sibling in range((2 * turns + 1) * (1 + is_mirrored) if turns or abs(other) < reach else 0):
                        is_other = sibling > 2 * turns
                        moved = (other if is_other else gap) + period * (sibling % (2 * turns + 1) - turns)
                        z = offset + slope * moved
                        log = base - z * z / 2
                        if sibling == turns or log < logs[image] - 20:
                            continue
                        if z * z < -2 * math.log(FAINT) and count - first < MOST_IMAGES:
                            for i in range(j):
                                gaps[count, i], signs[count, i] = gaps[image, i], signs[image, i]
                            gaps[count, j], signs[count, j] = moved, -sign if is_other else sign
                            logs[count], doubts[count], owners[count] = log, doubts[image], k
                            count += 1
                        else:
                            odds = abs(log - logs[image])
                            gain = math.log1p(math.exp(-odds))
                            logs[image] = gain + (log if log > logs[image] else logs[image])
                            doubts[image] += gain + odds * (1 - math.exp(-gain))
            for image in range(first, count):
                peak = logs[image] if logs[image] > peak else peak
        total, doubt = 0.0, 0.0
        for image in range(count):
            fall = peak - logs[image]
            logs[image] = weight = 0.0 if fall > 30 else math.exp(-fall)
            total, doubt = total + weight, doubt + weight * (fall + doubts[image])
        results[0, n], results[1, n] = peak + math.log(total), math.log(total) + doubt / total
        for image in range(count if len(pulls) else 0):
            for j in range(size if logs[image] else 0):
                share, pull = logs[image] / total * signs[image, j], 0.0
                for i in range(size):
                    pull -= precisions[t, owners[image], j, i] * gaps[image, i]
                    pulls[n, j, 1 + i] += share * precisions[t, owners[image], j, i] * signs[image, i]
                pulls[n, j, 0] += share * pull
