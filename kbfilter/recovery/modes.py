"""Peaks of a density, and the level above which it holds a given mass."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.recovery.density import Chart, Density

MAP_STARTS = 6
LEVEL_POINTS = 4096
LEAST_MASS = 1e-3


def climb(chart: Chart, starts: Array, tolerance: float, most_steps: int) -> Array:
    """Move `starts` (step, start, coordinate) uphill, by the mean shift for unequal covariances."""
    images, size = chart.images, starts.shape[2]
    precisions = images.whiteners.mT @ images.whiteners
    pulls = np.concatenate([precisions, precisions @ images.means[..., None]], 3).reshape(
        *images.weights.shape, size * (size + 1)
    )
    points, rows = starts.copy(), np.arange(len(starts))
    for _ in range(most_steps if len(starts) else 0):
        terms = images[rows].log_terms(points[rows])
        pull = (np.exp(terms - terms.max(1, keepdims=True)).mT @ pulls[rows]).reshape(len(rows), -1, size, size + 1)
        moved = np.linalg.solve(pull[..., :size], pull[..., size:])[..., 0].clip(
            chart.low[rows, None], chart.high[rows, None]
        )
        stride = moved - points[rows]
        points[rows] = moved
        rise = np.einsum("tsd,tsde,tse->ts", stride, pull[..., :size], stride)
        if not len(rows := rows[rise.max(1) > tolerance**2]):
            break
    return points


def highest_peak(density: Density) -> Array:
    """The global MAP (step, coordinate), climbed from the highest few distinct component means."""
    size = density.space.size
    return density.space.fold(density.each(lambda part, _: _highest_peak(part), lambda count: count**2 * size))


def _highest_peak(density: Density) -> Array:
    starts = _component_means(density)
    heights = np.where(density.mixture.weights > 0, density.log_density(starts), -np.inf)
    order = np.argsort(-heights, 1)
    ranked = np.take_along_axis(heights, order, 1)
    is_copy = np.c_[np.zeros(len(density), bool), ranked[:, 1:] == ranked[:, :-1]] | np.isinf(ranked)
    count = min(MAP_STARTS, (~is_copy).sum(1).max(initial=1))
    best = np.take_along_axis(np.where(is_copy, order[:, :1], order), is_copy.argsort(1, kind="stable")[:, :count], 1)
    tops = climb(density.chart, np.take_along_axis(starts, best[..., None], 1), 2e-3, 200)
    return np.asarray(tops[np.arange(len(density)), density.log_density(tops).argmax(1)])


def modes(density: Density) -> tuple[Array, Array]:
    """Locations (step, mode, coordinate) and masses (step, mode), heaviest first; NaN and 0 pad the rest.

    A mode's mass is that of the components whose means climb to it.
    """
    found = density.each(lambda part, _: _modes(part), lambda count: count**3 * density.space.size)
    return found[..., 1:], np.nan_to_num(found[..., 0])


def _modes(density: Density) -> Array:
    """(step, mode, 1 + coordinate): the mass, then the location."""
    space, weights = density.space, density.mixture.weights
    steps, count = weights.shape
    tops = space.fold(climb(density.chart, _component_means(density), 1e-4, 2000))
    heights = density.log_density(tops)
    # Two climbs share a mode when no valley lies between them.
    gaps, is_joined = space.difference(tops[:, None], tops[:, :, None]), np.ones((steps, count, count), bool)
    for fraction in (0.1, 0.3, 0.5, 0.7, 0.9):
        between = density.log_density((tops[:, :, None] + fraction * gaps).reshape(steps, -1, space.size))
        is_joined &= between.reshape(steps, count, count) > np.minimum(heights[:, None], heights[:, :, None]) - 0.02
    leader = np.where(is_joined & (weights > 0)[:, None], heights[:, None], -np.inf).argmax(2)
    for _ in range(4):
        leader = np.take_along_axis(leader, leader, 1)
    masses = np.einsum("tk,tkm->tm", weights, leader[..., None] == np.arange(count))
    masses[masses < LEAST_MASS] = 0
    order = np.argsort(-masses, 1)[:, : (masses > 0).sum(1).max(initial=1)]
    found = np.take_along_axis(np.concatenate([masses[..., None], tops], 2), order[..., None], 1)
    return np.where(found[..., :1] > 0, found, np.nan)


def _component_means(density: Density) -> Array:
    low, high = density.chart.low[:, None], density.chart.high[:, None]
    return density.space.above(low, density.mixture.means).clip(low, high)


def log_level(density: Density, mass: float) -> Array:
    """The log density (step,) above which `mass` lies: the edge of the highest-density region."""

    def level(part: Density, _: Array) -> Array:
        return np.asarray(np.quantile(part.log_density(part.quadrature(LEVEL_POINTS)), 1 - mass, axis=1))

    return density.each(level, lambda _: LEVEL_POINTS * density.space.size**2)


def pieces(density: Density, levels: Array) -> Array:
    """Where a one-dimensional log density is above `levels`, as intervals (step, piece, 2) padded with NaN."""
    return density.each(lambda part, steps: _pieces(part, levels[steps, None]), lambda count: 100 * count)


def _pieces(density: Density, level: Array) -> Array:
    chart = density.chart
    ticks = (chart.images.means + chart.images.spreads * np.linspace(-6, 6, 49)).reshape(len(density), -1)
    ticks = np.sort(ticks.clip(chart.low, chart.high), 1)
    ticks = np.c_[ticks[:, :1], ticks, ticks[:, -1:]]
    is_in = density.log_density(ticks[..., None]) > level
    is_in[:, [0, -1]] = False
    step, tick = np.nonzero(np.diff(is_in))
    left, right, starts_in, each = ticks[step, tick], ticks[step, tick + 1], is_in[step, tick], density[step]
    for _ in range(24):
        middle = (left + right) / 2
        is_left = (each.log_density(middle[:, None, None]) > level[step])[:, 0] == starts_in
        left, right = np.where(is_left, middle, left), np.where(is_left, right, middle)
    slot = np.arange(len(step)) - step.searchsorted(step)
    ends = np.full((len(density), slot.max(initial=1) + 1), np.nan)
    ends[step, slot] = left
    return ends.reshape(len(density), -1, 2)
