"""Expectations under a density, in standard units.

An angle's mean is its mean direction, and its other moments are those of the short way round from there.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from kbfilter.core.arrays import Array, whiten
from kbfilter.embeddings.mixture import Mixture, sobol
from kbfilter.recovery.density import Density
from kbfilter.recovery.folding import REACH

POINTS = 512
ENTROPY_POINTS = 256
HERMITE_TERMS = 10
EDGES = np.arange(-3, 5)  # a component is no wider than half its range, so seven ranges take in all of it


def expect(density: Density, function: Callable[[Array, Array], Array], count: int = POINTS) -> Array:
    """By quadrature. `function` maps points (set, point, coordinate), and each set's step, to (set, point, ...).

    Every component gets its own set of points, with exactly its mean and covariance.
    """
    half = ndtri(sobol(count // 2, density.space.size))
    noise = np.r_[half, -half] @ whiten(half.T @ half / len(half)).T

    def averaged(part: Density, steps: slice) -> Array:
        mixture = part.mixture
        used = np.nonzero(mixture.weights)
        points = density.space.fold(mixture.means[used][:, None] + noise @ mixture.roots[used].mT)
        values = function(points, steps.start + used[0]).mean(1)
        sums = np.zeros((len(part), *values.shape[1:]))
        np.add.at(sums, used[0], (values.T * mixture.weights[used]).T)
        return sums

    return density.each(averaged, density.mixture.components * count * density.space.size)


class _Folds:
    """The marginals of components that reach a bound or the cut of a circle.

    In a marginal's own standard score z, its folded value is `offset + slope · z` between successive edges, so that
    its moments are sums of those of truncated Gaussians.
    """

    def __init__(self, density: Density) -> None:
        space, mixture = density.space, density.mixture
        low, high = (np.broadcast_to(end[:, None], mixture.means.shape) for end in density.ends)
        self.means, self.spreads = space.above(low, mixture.means), mixture.spreads
        room = np.minimum(self.means - low, high - self.means)
        self.at = np.nonzero((room < REACH * self.spreads) & (mixture.weights[..., None] > 0))
        mean, spread, low, high = (values[self.at][:, None] for values in (self.means, self.spreads, low, high))
        far = abs(room[self.at][:, None]) + 2 * REACH * spread  # where a missing bound would do no harm
        low, high = np.where(np.isfinite(low), low, high - far), np.where(np.isfinite(high), high, low + far)
        laps = np.floor((mean - low) / (high - low)) + EDGES
        self.edges = (low + laps * (high - low) - mean) / spread
        is_mirrored = (laps[:, :-1] % 2 == 1) & ~space.angles[self.at[2], None]
        self.slopes = np.where(is_mirrored, -spread, spread)
        self.offsets = np.where(is_mirrored, high, low) - self.slopes * self.edges[:, :-1]
        self.edges[:, 0], self.edges[:, -1] = -40, 40
        self.masses, self.heights = (
            np.diff(ndtr(self.edges)),
            np.exp(-(self.edges**2).clip(max=900) / 2) / np.sqrt(2 * np.pi),
        )

    def moment(self, order: int, about: Array) -> Array:
        """Each component's E (x − about)^order (step, component, coordinate), by Stein's identity."""
        gaps = self.means - about[:, None]
        centres = self.offsets - about[self.at[0], self.at[2], None]
        left, right = centres + self.slopes * self.edges[:, :-1], centres + self.slopes * self.edges[:, 1:]
        whole, pieces = [np.zeros(gaps.shape), np.ones(gaps.shape)], [0 * self.masses, self.masses]
        for n in range(order):
            whole.append(gaps * whole[-1] + n * self.spreads**2 * whole[-2])
            rims = left**n * self.heights[:, :-1] - right**n * self.heights[:, 1:]
            pieces.append(centres * pieces[-1] + self.slopes * (n * self.slopes * pieces[-2] + rims))
        whole[-1][self.at] = pieces[-1].sum(1)
        return whole[-1]

    def hermite(self) -> Array:
        """E x He_n(z) / √n! for n from 1 (term, step, component, coordinate), by parts."""
        terms = np.zeros((HERMITE_TERMS, *self.means.shape))
        terms[0] = self.spreads
        left, right = self.offsets + self.slopes * self.edges[:, :-1], self.offsets + self.slopes * self.edges[:, 1:]
        before, rim, integral = 0 * self.heights, self.heights, self.masses  # rim is He_n φ at the edges
        for n, term in enumerate(terms):
            pieces = left * rim[:, :-1] - right * rim[:, 1:] + self.slopes * integral
            term[self.at] = pieces.sum(1) / math.sqrt(math.factorial(n + 1))
            before, rim, integral = rim, self.edges * rim - n * before, -np.diff(rim)
        return terms


def mean(density: Density) -> Array:
    space, mixture = density.space, density.mixture
    centre = mixture.mean()
    if space.is_bounded:
        bounded = np.flatnonzero(space.is_folded & ~space.angles)
        centre[:, bounded] = marginal_moments(density.marginal(bounded), 1, 0 * centre[:, bounded])
    return np.where(space.angles, np.angle(density.resultant), centre) if space.has_angles else centre


def marginal_moments(density: Density, order: int, about: Array) -> Array:
    """E (x_j − about_j)^order (step, coordinate), in closed form."""

    def found(part: Density, steps: slice) -> Array:
        return np.asarray(np.einsum("tk,tkd->td", part.mixture.weights, _Folds(part).moment(order, about[steps])))

    return density.each(found, 40 * density.unfolded.components * density.space.size)


def covariance(density: Density) -> Array:
    if density.space.is_flat:
        return density.mixture.covariance()
    return density.each(lambda part, _: _folded_covariance(part), 40 * density.unfolded.components * density.space.size)


def _folded_covariance(density: Density) -> Array:
    """Within a component, Mehler's formula: Cov(f, g) = Σ ρⁿ f_n g_n, over the Hermite terms of the two foldings.

    Its first term is exact unless both coordinates are folded, and the variances are exact in any case.
    """
    mixture, folds, centre = density.mixture, _Folds(density), mean(density)
    gaps, hermite = folds.moment(1, centre), folds.hermite()
    first = hermite[0] / folds.spreads
    products = mixture.covariances * first[..., None] * first[..., None, :] + gaps[..., None] * gaps[..., None, :]
    is_folded = np.zeros(gaps.shape, int)
    is_folded[folds.at] = 1
    twice = np.nonzero(is_folded.sum(2) > 1)
    correlation = mixture.covariances[twice] / (folds.spreads[twice][..., None] * folds.spreads[twice][:, None])
    series = np.zeros(correlation.shape)
    for term in hermite[:0:-1]:
        series = correlation * (series + term[twice][..., None] * term[twice][:, None])
    products[twice] += correlation * series
    np.einsum("tkdd->tkd", products)[:] = folds.moment(2, centre)
    return np.asarray(np.einsum("tk,tkde->tde", mixture.weights, products))


def moment(density: Density, orders: Array, about: Array) -> Array:
    """E Π (x_j − about_j)^order_j (step,), where `about` is (step, coordinate)."""
    used = np.flatnonzero(orders) if orders.any() else np.arange(1)
    density, orders, about = density.marginal(used), orders[used], about[:, used]
    if len(used) == 1:
        return marginal_moments(density, int(orders[0]), about)[:, 0]
    if density.space.is_flat:
        return _gaussian_moment(density.mixture, tuple(orders.tolist()), about)

    def power(points: Array, steps: Array) -> Array:
        gaps = density.space.above(density.ends[0][steps, None], points) - about[steps, None]
        return np.asarray(math.prod(gaps[..., j] for j, order in enumerate(orders) for _ in range(order)))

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
    """That of an unfolded draw and its component, which is exact, less the doubt that a point leaves about both.

    Only the second part is left to quadrature, and it is small and varies little in any number of coordinates.
    """
    size = density.space.size

    def found(part: Density, _: slice) -> Array:
        mixture = part.mixture
        points = mixture.quadrature(ENTROPY_POINTS).reshape(-1, size)
        doubt = part.doubt_at(np.repeat(np.arange(len(part)), ENTROPY_POINTS), points).reshape(-1, ENTROPY_POINTS)
        heights = np.where(mixture.weights > 0, mixture.log_heights, 0)
        return np.asarray(size / 2 - np.vecdot(mixture.weights, heights) - doubt.mean(1))

    return density.each(found, ENTROPY_POINTS * size)
