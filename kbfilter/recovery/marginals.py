"""Each coordinate's own CDF, quantiles and intervals."""

import math

import numpy as np
from scipy.special import ndtr

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.embeddings.space import wrap
from kbfilter.recovery.density import Density
from kbfilter.recovery.folding import normal_score, sweep


def between(density: Density, lower: Array, upper: Array) -> Array:
    """Each component's mass (step, component, coordinate) from `lower` to `upper` (step, coordinate)."""
    masses = np.zeros(density.mixture.means.shape)
    _between(*density.marginals, plain(lower), plain(upper), masses)
    return masses


@compiled
def _between(
    weights: Array, means: Array, spreads: Array, periods: Array, mirrors: Array,
    lower: Array, upper: Array, masses: Array,
) -> None:  # fmt: skip
    for t in range(len(weights)):
        for k in range(weights.shape[1]):
            for j in range(len(periods) if weights[t, k] else 0):
                mean, spread = means[t, k, j], spreads[t, k, j]
                masses[t, k, j] = sweep(mean, spread, lower[t, j], upper[t, j], periods[j], mirrors[j], math.inf)


def marginal_cdf(density: Density, values: Array) -> Array:
    """(step, coordinate) at `values` (step or 1, coordinate); NaN where they are."""
    low, high = density.ends
    values = density.space.above(low, values).clip(low, high)
    below = np.einsum("tk,tkd->td", density.mixture.weights, between(density, low, values)).clip(0, 1)
    return np.where(np.isnan(values), np.nan, below)


def quantiles(density: Density, levels: Array, tolerance: float = 1e-7) -> Array:
    """(step, coordinate, level) for `levels` that broadcast to that. `tolerance` is on their normal scores."""
    (low, high), mixture = density.ends, density.mixture
    # Folding takes no point further from one that lies within the ends.
    centre = np.where(density.space.angles, low + np.pi, mixture.means[:, 0]).clip(low, high)
    reach = (abs(density.space.difference(mixture.means, centre[:, None])) + 8 * mixture.spreads).max(1)
    levels = plain(np.broadcast_to(levels, (*low.shape, levels.shape[-1])))
    found = np.empty(levels.shape)
    bracket = plain(np.maximum(centre - reach, low)), plain(np.minimum(centre + reach, high))
    _quantiles(*density.marginals, plain(low), plain(centre), *bracket, levels, tolerance, found)
    return np.where(levels <= 0, low[..., None], np.where(levels >= 1, high[..., None], found))


@compiled
def _quantiles(
    weights: Array, means: Array, spreads: Array, periods: Array, mirrors: Array,
    low: Array, centre: Array, least: Array, most: Array, levels: Array, tolerance: float, found: Array,
) -> None:  # fmt: skip
    """The secant method on the normal scores, where a Gaussian is a straight line, inside a shrinking bracket."""
    for t in range(len(weights)):
        for j in range(len(periods)):
            for n in range(levels.shape[2]):
                left, right, score = least[t, j], most[t, j], normal_score(levels[t, j, n])
                x, last, last_error = centre[t, j] + spreads[t, 0, j] * score, 0.0, 0.0
                for attempt in range(120):
                    if not left < x < right or (attempt > 8 and attempt % 2):
                        x = (left + right) / 2
                    below = 0.0
                    for k in range(weights.shape[1]):
                        if weights[t, k]:
                            mass = sweep(
                                means[t, k, j], spreads[t, k, j], low[t, j], x, periods[j], mirrors[j], math.inf
                            )
                            below += weights[t, k] * mass
                    error = normal_score(below) - score
                    found[t, j, n] = x
                    if abs(error) < tolerance or right - left < 1e-13:
                        break
                    left, right = (x, right) if error < 0 else (left, x)
                    stretch = (x - last) / (error - last_error) if attempt else spreads[t, 0, j]
                    x, last, last_error = x - error * stretch, x, error


def intervals(density: Density, tails: Array, tolerance: float = 1e-7) -> Array:
    """Intervals (step, coordinate, 2) that leave out the two `tails`, which broadcast to that shape.

    The state may rest on a bound that the density piles up against. There the interval slides towards the bound, by
    twice the mass that was reflected off it, and so reaches it once the pile is about as heavy as a tail.
    """
    space, mixture, lower, both = density.space, density.mixture, tails[..., 0], tails.sum(-1)
    if space.is_bounded:
        piles = ndtr((space.low - mixture.means) / mixture.spreads) - ndtr(
            (mixture.means - space.high) / mixture.spreads
        )
        lower = (lower - 2 * np.einsum("tk,tkd->td", mixture.weights, piles)).clip(0, both)
    return quantiles(density, np.stack([lower, 1 - (both - lower)], -1), tolerance)


def marginal_quantiles(density: Density, levels: Array) -> Array:
    """(step, coordinate, level)."""
    return reported(density, quantiles(density, levels))


def equal_intervals(density: Density, mass: float) -> Array:
    """Intervals (step, coordinate, 2), each of which holds `mass` on its own."""
    return reported(density, intervals(density, np.full(2, (1 - mass) / 2)))


def reported(density: Density, ends: Array) -> Array:
    """An angle's first end (step, coordinate, end) goes in the usual turn, and the others follow."""
    turns = np.where(density.space.angles, wrap(ends[..., 0]) - ends[..., 0], 0)
    return np.asarray(ends + turns[..., None])


def span(density: Density) -> tuple[Array, Array]:
    """Corners that take in nearly all of every step."""
    ends = quantiles(density, np.array([0.002, 0.998]))
    low, high = ends[..., 0].min(0), ends[..., 1].max(0)
    return density.space.within(low - 0.05 * (high - low), high + 0.05 * (high - low))
