"""A smooth function as flat tiles. Particles read it at every step, and a look-up is cheaper than a sum of bumps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import wrap_where

MARGIN = 0.2  # of the training range, on each side
TILES_PER_LENGTH = (2, 3, 4, 6, 8, 12, 16, 24, 40)
MOST_TILES = 40_000
# Nats at a point. A belief spans many tiles, whose errors mostly cancel, so it loses less than this.
NEGLIGIBLE_LOSS, MOST_LOSS = 0.001, 0.015
CHECKED_POINTS = 400

Exact = Callable[[Array], tuple[Array, Array]]
"""From inputs (input, point) to a centre and a spread (output, point)."""


@stored("tiling")
@dataclass(frozen=True)
class Tiling:
    """A box, cut into equal tiles. On each, the centre is a plane and the spread is constant."""

    low: Array  # (input, 1)
    span: Array  # (input, 1)
    counts: Array  # (input, 1) tiles along each side
    angles: Array  # (output, 1) centres that may jump by a whole turn

    @classmethod
    def coarsest(cls, exact: Exact, inputs: Array, rates: Array, detail: Array, angles: Array) -> "Tiling | None":
        """The first tiling that is as good as `exact` on these `inputs`, or None if no affordable one comes near.

        rates: (input,) inverse length scales. detail: (output,) the noise's finest feature, in spreads.
        """
        low, span = inputs.min(1, keepdims=True), np.ptp(inputs, axis=1, keepdims=True) + 1e-3
        low, span = low - MARGIN * span, (1 + 2 * MARGIN) * span
        checked = inputs[:, scattered(inputs.shape[1], CHECKED_POINTS)]
        centre, spread = exact(checked)
        best = None
        for density in TILES_PER_LENGTH:
            counts = np.floor(span * rates[:, None] * density) + 1
            if counts.prod() > MOST_TILES:
                break
            tiling = cls(low.astype(np.float32), span.astype(np.float32), counts.astype(np.float32), angles[:, None])
            tiles = np.floor((checked - low) / span * counts)
            *slopes, level, steady = tiling.planes(exact, tiles)
            flat = level + np.einsum("ion,in->on", slopes, checked)
            errors = wrap_where(tiling.angles, flat - centre) / (spread * detail[:, None])
            loss = (0.5 * errors**2 + np.log(steady / spread) ** 2).sum(0).mean()
            if loss < NEGLIGIBLE_LOSS:
                return tiling
            best = tiling if loss < MOST_LOSS else best
        return best

    def planes(self, exact: Exact, tiles: Array) -> Array:
        """(input + 2, output, tile): the slopes, level and spread on `tiles` (input, tile)."""
        sides = self.span / self.counts
        middles = self.low + sides * (tiles + 0.5)
        offsets = np.diag(sides[:, 0] / np.sqrt(12))[..., None]  # the Gauss points of each side
        ahead, behind = (np.array([exact(middles + sign * offset) for offset in offsets]) for sign in (1, -1))
        slopes = wrap_where(self.angles, ahead[:, 0] - behind[:, 0]) / (2 * offsets.sum(1, keepdims=True))
        centres, spreads = np.concatenate([ahead, behind]).swapaxes(0, 1)
        centre = centres[0] + wrap_where(self.angles, centres - centres[0]).mean(0)
        return np.array([*slopes, centre - (slopes * middles[:, None]).sum(0), spreads.mean(0)], np.float32)


@dataclass(frozen=True)
class Tiles:
    """Stands in for `exact`, which it still calls for any point beyond the box."""

    exact: Exact
    tiling: Tiling

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        values, beyond = _read(np.ascontiguousarray(inputs, np.float32), self._box, self._planes)
        if len(beyond):
            values[..., beyond] = self.exact(inputs[:, beyond])
        return values[0], values[1]

    @cached_property
    def _box(self) -> Array:
        tiling = self.tiling
        return plain(np.c_[tiling.low, tiling.counts / tiling.span, tiling.counts], np.float32)

    @cached_property
    def _planes(self) -> Array:
        counts = self.tiling.counts[:, 0].astype(int)
        planes = self.tiling.planes(self.exact, np.indices(counts.tolist()).reshape(len(counts), -1))
        return plain(planes.T, np.float32)


@compiled
def _read(inputs: Array, box: Array, planes: Array) -> tuple[Array, Array]:
    """The centre and spread (2, output, point) from `planes` (tile, output, input + 2), and the points off the box."""
    (size, count), outputs = inputs.shape, planes.shape[1]
    values, tiles = np.empty((2, outputs, count), np.float32), np.zeros(count, np.int32)
    for i in range(size):
        low, density, side = box[i, 0], box[i, 1], np.int32(box[i, 2])
        for n in range(count):
            place = (inputs[i, n] - low) * density
            tiles[n] = tiles[n] * side + np.int32(place) if (tiles[n] >= 0) & (0 <= place < side) else -1
    beyond, found = np.empty(count, np.int64), 0
    for n in range(count):
        tile, beyond[found] = np.uint32(max(tiles[n], 0)), n
        found += tiles[n] < 0
        for j in range(outputs):
            centre = planes[tile, j, size]
            for i in range(size):
                centre += planes[tile, j, i] * inputs[i, n]
            values[0, j, n], values[1, j, n] = centre, planes[tile, j, size + 1]
    return values, beyond[:found]
