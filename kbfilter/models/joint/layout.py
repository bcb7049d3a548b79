"""How a row of observations is read: which channels, on what scale, in which directions, as how many detections."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, gammaln

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import Space, wrap_where
from kbfilter.regression.ridge import equal_rows

MOST_DIRECTIONS = 48
CELLS = 96
EDGE = 0.9  # of the Marchenko–Pastur edge; just below it, a direction still holds more signal than noise
LOG_TURN = float(np.log(2 * np.pi))


class Window(NamedTuple):
    """What the cells that are present show of the directions z: `cells @ axes` is `mixing @ z` plus unit noise."""

    axes: Array  # (present cell, shown), orthonormal
    mixing: Array  # (shown, direction)

    def whiten(self, covariances: Array) -> tuple[Array, Array]:
        """For Gaussians in z: matrices (atom, shown, shown) that whiten what is shown, and the log heights (atom,)."""
        size = len(self.mixing)
        roots = np.linalg.cholesky(
            self.mixing @ covariances @ self.mixing.T + np.eye(size) - self.mixing @ self.mixing.T
        )
        return np.linalg.inv(roots), -np.log(roots.diagonal(0, 1, 2)).sum(1) - size * LOG_TURN / 2

    def split(self, cells: Array) -> tuple[Array, Array]:
        """What `cells` (row, present cell) show (row, shown), and the log density (row,) of the noise beside it."""
        shown = cells @ self.axes
        spare = len(self.axes) - shown.shape[1]
        rest = (cells**2).sum(1) - (shown**2).sum(1) if spare else np.zeros(len(cells))
        return shown, -0.5 * (rest + spare * LOG_TURN)


@stored("joint-layout")
@dataclass(frozen=True)
class Layout:
    """A row is one or more detections, which are alike, and whose order says nothing. Most sensors give just one.

    A detection's cells are readings and then sparse counts. Many readings are cut down to a few directions,
    and what lies outside those is unit noise that says nothing of the state.
    """

    channels: Array  # (detection, cell)
    shift: Array  # (detection, cell)
    scale: Array  # (detection, cell)
    angles: Array  # (reading,)
    directions: Array  # (reading, direction), orthonormal
    least_variance: Array  # (direction,) a rounded reading says nothing finer than its last digit
    is_binary: Array  # (count,)
    order: int  # 1 where the detections come sorted upwards by value, −1 downwards, and else 0

    @classmethod
    def fit(cls, inputs: Array, observations: Array, channels: Array, space: Space, sparse: Array) -> "Layout":
        """For `inputs` (row, input) and `observations` (row, every channel). `sparse` marks the sparse counts."""
        is_sparse = sparse[channels[0]]
        channels, size = channels[:, np.argsort(is_sparse, kind="stable")], int(np.sum(~is_sparse))
        # Detections are alike in the user's units, and not after each channel has been standardised.
        values = space.restore(observations)[:, channels].reshape(-1, channels.shape[1])[:, :size]
        angles, radian = space.angles[channels[0, :size]], space.scale[channels[0, :size]]
        # A fold may hold all that there is of a channel.
        values = np.where(np.isnan(values).all(0), 0, values)
        heading = radian * np.angle(np.nansum(np.exp(1j * values / radian), 0))
        middle, unit = np.where(angles, heading, np.nanmean(values, 0)), np.where(angles, radian, np.nanstd(values, 0))
        directions, unit = np.eye(size), np.where(unit > 0, unit, radian)
        if size > MOST_DIRECTIONS and len(channels) == 1 and not angles.any():
            directions, noise = _useful_directions(inputs, (values - middle) / unit)
            unit = unit * noise
        steps = (np.diff(np.unique(column[np.isfinite(column)])) for column in values.T)
        digits = np.array([np.median(own) if len(own) else one for own, one in zip(steps, unit, strict=True)])
        extra = (0, channels.shape[1] - size)
        shift = (np.pad(middle, extra) - space.centre[channels]) / space.scale[channels]
        scale = np.pad(unit, extra, constant_values=1) / space.scale[channels]
        is_binary = np.nan_to_num(observations[:, channels[0, size:]]).max(0) <= 1
        ways = np.unique(np.sign(np.nan_to_num(np.diff(space.restore(observations)[:, channels[:, 0]]))))
        order = int(ways.sum()) if channels.shape[1] == 1 else 0
        least = (digits / unit) ** 2 / 6 @ directions**2 + 1e-8
        return cls(channels, shift, scale, angles, directions, least, is_binary, order)

    @cached_property
    def is_reduced(self) -> bool:
        return bool(self.directions.shape[0] > self.directions.shape[1])

    def read(self, observations: Array) -> Array:
        """Cells (row, detection, cell) on this layout's scale, NaN where missing."""
        cells = ((observations[:, self.channels] - self.shift) / self.scale).clip(-1e6, 1e6)
        if self.angles.any():
            cells[..., : len(self.angles)] = wrap_where(self.angles, cells[..., : len(self.angles)])
        return np.asarray(cells)

    def write(self, cells: Array) -> Array:
        """Observations (own channel, row) from `cells` (row, detection, cell)."""
        cells = self.order * np.sort(self.order * cells, 1) if self.order else cells
        return np.asarray((cells * self.scale + self.shift).reshape(len(cells), -1).T)

    def log_stretch(self, cells: Array) -> Array:
        """What a log density loses (row,) on its way from `cells` to observations. Sorting folds m! rows into one."""
        present = np.isfinite(cells)
        folding = gammaln(1 + present[..., 0].sum(1)) * abs(self.order)
        return np.asarray((present * np.log(self.scale)).sum((1, 2)) - folding, np.float32)

    def project(self, cells: Array) -> Array:
        """The directions (..., direction) of training `cells`. Unless they are reduced, gaps stay NaN."""
        readings = cells[..., : len(self.angles)]
        return _coordinates(readings, self.directions) if self.is_reduced else readings

    def expand(self, drawn: Array, rng: np.random.Generator) -> Array:
        """Readings (..., reading) whose directions are `drawn`."""
        noise = rng.standard_normal((*drawn.shape[:-1], len(self.angles)))
        return np.asarray(noise + (drawn - noise @ self.directions) @ self.directions.T)

    @staticmethod
    def patterns(cells: Array, cost: int) -> Iterator[tuple[Array, Array]]:
        """Blocks of the rows of `cells` (row, cell) with the same cells present, and which. Empty rows are skipped."""
        present = np.isfinite(cells)
        for rows in equal_rows(present):
            if (seen := present[rows[0]]).any():
                yield from ((rows[part], seen) for part in blocks(len(rows), cost, 200_000))

    def window(self, present: Array) -> Window:
        """`present` (reading,) marks the cells that are not missing."""
        if self.is_reduced:
            return Window(*np.linalg.qr(self.directions[present]))
        return Window(np.eye(int(present.sum())), self.directions[present])


def _coordinates(readings: Array, directions: Array) -> Array:
    """Least-squares coordinates along orthonormal `directions`, by filling each gap from the last estimate."""
    missing = np.isnan(readings)
    coordinates = np.nan_to_num(readings) @ directions
    for _ in range(4 * missing.any()):
        coordinates = np.where(missing, coordinates @ directions.T, readings) @ directions
    return np.asarray(coordinates)


def k_means(points: Array, count: int, rng: np.random.Generator) -> Array:
    """Memberships (point, cluster) of 0 or 1, after a few steps from a random start."""
    centres = points[rng.permutation(len(points))[:count]]
    for _ in range(3):
        members = np.eye(len(centres))[(points @ centres.T - 0.5 * (centres**2).sum(1)).argmax(1)]
        centres = members.T @ points / (members.sum(0)[:, None] + 1e-9)
    return np.asarray(members[:, members.any(0)])


def _useful_directions(inputs: Array, values: Array) -> tuple[Array, Array]:
    """The directions that matter in standardised `values` (row, reading), and each reading's own noise.

    First come those in which the mean follows the state (sliced inverse regression), and then the principal
    directions of what is left. Each must stand out more than noise could by chance: the Marchenko–Pastur edge.
    Subspace iteration keeps the cost to O(row · reading · MOST_DIRECTIONS).
    """
    (count, size), rng = values.shape, np.random.default_rng(0)
    cells = k_means(inputs, min(CELLS, 1 + count // 20), rng)
    cells /= np.sqrt(cells.sum(0))
    noise, kept, principal = np.ones(size), np.zeros((size, 0)), rng.standard_normal((size, MOST_DIRECTIONS))
    for _ in range(3):
        explained = _coordinates(values / noise, kept) @ kept.T * noise
        spare = np.maximum(1 - (kept**2).sum(1), 0.1)  # the directions take up some of the noise too
        noise = np.sqrt(np.nanmean((values - explained) ** 2, 0) / spare).clip(0.02, 1)
        scaled = np.where(np.isnan(values), explained, values) / noise
        following = _following(scaled.T @ cells)
        scaled -= scaled @ following @ following.T
        for _ in range(2):
            principal = np.linalg.qr(scaled.T @ (scaled @ principal))[0]
        _, strengths, turn = np.linalg.svd(scaled @ principal, full_matrices=False)
        varying = principal @ turn[strengths > np.sqrt(size) + np.sqrt(count)].T
        kept = np.hstack([following, varying])[:, :MOST_DIRECTIONS]
    return kept, noise


def _following(means: Array) -> Array:
    """The leading directions of `means` (reading, cell), whose noise has variance 1. Idle readings are left out."""
    energy = (means**2).sum(1)
    is_busy = energy >= min(chdtri(means.shape[1], 0.01), energy.max())
    axes, strengths, _ = np.linalg.svd(means * is_busy[:, None], full_matrices=False)
    return np.asarray(
        axes[:, strengths >= min(EDGE * (np.sqrt(is_busy.sum()) + np.sqrt(means.shape[1])), strengths[0])]
    )
