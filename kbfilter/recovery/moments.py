"""Expectations under a density, in standard units.

An angle's mean is its mean direction, and its other moments are those of the short way round from there.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.mixture import Mixture
from kbfilter.recovery.density import Density

POINTS = 512


def expect(density: Density, function: Callable[[Array, Array], Array], count: int = POINTS) -> Array:
    """By quadrature. `function` maps points (step, point, coordinate), and which steps, to (step, point, ...)."""

    def averaged(part: Density, steps: Array) -> Array:
        points, weights = part.stratified(count)
        return np.asarray(np.einsum("tp,tp...->t...", weights, function(density.space.fold(points), steps)))

    return density.each(averaged, lambda components: components * count * density.space.size**2)


def mean(density: Density) -> Array:
    space = density.space
    linear = expect(density, lambda points, _: points) if space.is_bounded else density.mixture.mean()
    return np.where(space.angles, np.angle(density.resultant), linear) if space.has_angles else linear


def covariance(density: Density) -> Array:
    if density.space.is_flat:
        return density.mixture.covariance()
    centre = mean(density)

    def products(points: Array, rows: Array) -> Array:
        gaps = density.space.difference(points, centre[rows, None])
        return np.asarray(gaps[..., None] * gaps[..., None, :])

    return expect(density, products)


def moment(density: Density, orders: Array, about: Array) -> Array:
    """E Π (x_j − about_j)^order_j (step,), where `about` is (step, coordinate)."""
    if density.space.is_flat:
        return _gaussian_moment(density.mixture, tuple(orders.tolist()), about)
    centre = mean(density)

    def power(points: Array, rows: Array) -> Array:
        gaps = density.space.difference(points, centre[rows, None]) + (centre - about)[rows, None]
        return np.asarray((gaps**orders).prod(-1))

    return expect(density, power, 4 * POINTS)


def _gaussian_moment(mixture: Mixture, orders: tuple[int, ...], about: Array) -> Array:
    """Exactly, by Stein's identity: E x_j f(x) = μ_j E f + Σ_k C_jk E ∂_k f."""
    means = mixture.means - about[:, None]

    def lowered(powers: tuple[int, ...], j: int) -> tuple[int, ...]:
        return (*powers[:j], powers[j] - 1, *powers[j + 1 :])

    @cache
    def raw(powers: tuple[int, ...]) -> Array:
        if not any(powers):
            return np.ones_like(mixture.weights)
        j = int(np.argmax(powers))
        rest = lowered(powers, j)
        slopes = (mixture.covariances[..., j, k] * n * raw(lowered(rest, k)) for k, n in enumerate(rest) if n)
        return np.asarray(sum(slopes, means[..., j] * raw(rest)))

    return np.asarray((mixture.weights * raw(orders)).sum(1))


def entropy(density: Density) -> Array:
    return expect(density, lambda points, rows: -density[rows].log_density(points), 256)
