"""Peaks of a density, and the level above which it holds a given mass."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.recovery.density import Density

MAP_STARTS = 6
LEVEL_POINTS = 2048
LEAST_MASS = 1e-3


def climb(density: Density, starts: Array, tolerance: float, most_steps: int) -> tuple[Array, Array]:
    """The peaks above `starts` (step, start, coordinate) and their log densities, which are −inf for a start of NaN.

    It is the mean shift for unequal covariances, which is EM and so never goes down (Carreira-Perpiñán 2007).
    """
    size = starts.shape[2]
    points, logs = starts.reshape(-1, size).copy(), np.full(starts[..., 0].size, -np.inf)
    moving = np.flatnonzero(~np.isnan(points[:, 0]))
    for _ in range(most_steps):
        logs[moving], gradient, precision = density.pulls_at(moving // starts.shape[1], points[moving])
        stride = np.linalg.solve(precision, gradient[..., None])[..., 0]
        points[moving] += stride
        if not len(moving := moving[np.vecdot(stride, gradient) > tolerance**2]):
            break
    return density.space.fold(points).reshape(starts.shape), logs.reshape(starts.shape[:2])


def highest_peak(density: Density) -> Array:
    """The global MAP (step, coordinate), climbed from the highest few distinct component means."""
    return density.each(lambda part, _: _highest_peak(part))


def _highest_peak(density: Density) -> Array:
    starts = _starts(density)[0]
    step, start = np.nonzero(~np.isnan(starts[..., 0]))
    heights, steps = np.full(starts.shape[:2], -np.inf), np.arange(len(density))
    heights[step, start] = density.log_density_at(step, starts[step, start])
    tops, logs = climb(density, starts[steps[:, None], np.argsort(-heights, 1)[:, :MAP_STARTS]], 2e-3, 200)
    return np.asarray(tops[steps, logs.argmax(1)])


def _starts(density: Density) -> tuple[Array, Array]:
    """The components' means, with NaN for padding and for copies, and the weight that belongs to each."""
    mixture = density.mixture
    first = (mixture.means[:, None] == mixture.means[:, :, None]).all(3).argmax(2)
    weights = _handed(mixture.weights, first)
    return np.where(weights[..., None] > 0, density.space.fold(mixture.means), np.nan), weights


def _handed(weights: Array, heirs: Array) -> Array:
    """Each of `weights` (step, place) moved to the place that `heirs` names."""
    cells = heirs + weights.shape[1] * np.arange(len(weights))[:, None]
    return np.bincount(cells.ravel(), weights.ravel(), weights.size).reshape(weights.shape)


def modes(density: Density) -> tuple[Array, Array]:
    """Locations (step, mode, coordinate) and masses (step, mode), heaviest first; NaN and 0 pad the rest.

    A mode's mass is that of the components whose means climb to it.
    """
    found = density.each(lambda part, _: _modes(part), 2 * density.unfolded.components**2 * density.space.size)
    return found[..., 1:], np.nan_to_num(found[..., 0])


def _modes(density: Density) -> Array:
    """(step, mode, 1 + coordinate): the mass, then the location."""
    starts, weights = _starts(density)
    tops, heights = climb(density, starts, 1e-4, 2000)
    # Two climbs share a mode when no valley lies between them.
    step, a, b = np.nonzero(np.triu((weights[:, None] > 0) & (weights[..., None] > 0), 1))
    for fraction in (0.5, 0.1, 0.9, 0.3, 0.7):
        between = tops[step, a] + fraction * density.space.difference(tops[step, b], tops[step, a])
        is_level = density.log_density_at(step, between) > np.minimum(heights[step, a], heights[step, b]) - 0.02
        step, a, b = step[is_level], a[is_level], b[is_level]
    is_joined = np.tile(np.eye(weights.shape[1], dtype=bool), (len(density), 1, 1))
    is_joined[step, a, b] = is_joined[step, b, a] = True
    leader = np.where(is_joined, heights[:, None], -np.inf).argmax(2)
    for _ in range(4):
        leader = np.take_along_axis(leader, leader, 1)
    masses = _handed(weights, leader)
    masses[masses < LEAST_MASS] = 0
    order = np.argsort(-masses, 1)[:, : (masses > 0).sum(1).max(initial=1)]
    found = np.take_along_axis(np.concatenate([masses[..., None], tops], 2), order[..., None], 1)
    return np.where(found[..., :1] > 0, found, np.nan)


def log_level(density: Density, mass: float) -> Array:
    """The log density (step,) above which `mass` lies: the edge of the highest-density region."""

    def level(part: Density, _: slice) -> Array:
        return np.asarray(np.quantile(part.log_density(part.quadrature(LEVEL_POINTS)), 1 - mass, axis=1))

    return density.each(level, LEVEL_POINTS * (density.space.size + density.unfolded.components))


def pieces(density: Density, levels: Array) -> Array:
    """Where a one-dimensional log density is above `levels`, as intervals (step, piece, 2) padded with NaN."""
    return density.each(lambda part, steps: _pieces(part, levels[steps]), 200 * density.unfolded.components)


def _pieces(density: Density, level: Array) -> Array:
    (low, high), mixture = density.ends, density.mixture
    ticks = np.where(mixture.weights[..., None] > 0, mixture.means + mixture.spreads * np.linspace(-6, 6, 49), np.nan)
    ticks = density.space.above(low, density.space.fold(ticks.reshape(len(density), 49 * mixture.components)))
    ticks = np.sort(np.c_[low, ticks, high], 1)
    step, tick = np.nonzero(np.isfinite(ticks))
    is_in = np.zeros((len(density), ticks.shape[1] + 2), bool)
    is_in[step, 1 + tick] = density.log_density_at(step, ticks[step, tick, None]) > level[step]
    ticks = np.where(np.isfinite(ticks), ticks, np.nan)
    ticks = np.pad(ticks, ((0, 0), (1, 1)), constant_values=np.nan)
    step, tick = np.nonzero(np.diff(is_in))
    left, right = np.fmin(ticks[step, tick], ticks[step, tick + 1]), np.fmax(ticks[step, tick], ticks[step, tick + 1])
    for _ in range(24):
        middle = (left + right) / 2
        is_left = (density.log_density_at(step, middle[:, None]) > level[step]) == is_in[step, tick]
        left, right = np.where(is_left, middle, left), np.where(is_left, right, middle)
    slot = np.arange(len(step)) - step.searchsorted(step)
    ends = np.full((len(density), slot.max(initial=1) + 1), np.nan)
    ends[step, slot] = left
    return ends.reshape(len(density), -1, 2)
