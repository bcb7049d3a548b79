"""Sparse products of up to three inputs, which is how rotation, odometry, ranges and most physics look.

Unlike bumps, they can hold beyond the training data. Only a term that looks like a law is allowed to: it is far
above its standard error, and the laws together leave little else to explain. The other terms are local, and stay at
their value on the edge of the training range.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.regression import sparse
from kbfilter.regression.basis import HIGH, LOW, Basis
from kbfilter.regression.conversions import likeliest_conversion
from kbfilter.regression.ridge import FOLDS

SEARCH_ROWS = 4000
LAW = 10.0  # standard errors
RANDOM_WALK = -1.5  # standard errors; the slope that one seems to have, on average (Dickey and Fuller 1979)
DECAY_PRICE = 2.5  # nats
REMAINDER = 0.1  # the most that local terms and bumps may explain, as a share of what the laws do
FARTHEST = 30.0  # spreads; a product's factors stop here
POWER_REACH = 2.0  # times the training range; a power's stop here, as it may only be the start of some curve's series
FREE, FAR, NEAR, HELD = range(4)


class Units(NamedTuple):
    """What the user's own units suggest about each output."""

    slopes: Array  # (output, input): what the slope would be if the output were that input; NaN for no such thing
    zeros: Array  # (output,) where the user's 0 lies; NaN for none
    is_motion: bool = False  # each output is the velocity of the input in its place

    @classmethod
    def unknown(cls, outputs: int, inputs: int) -> "Units":
        return cls(np.full((outputs, inputs), np.nan), np.full(outputs, np.nan))

    def of(self, outputs: Array) -> "Units":
        return self._replace(slopes=self.slopes[outputs], zeros=self.zeros[outputs])


@stored("products")
@dataclass(frozen=True)
class Products:
    basis: Basis  # standardises the inputs, and knows their training range
    outputs: Array  # (term,)
    factors: Array  # (term, 3) places in (1, z)
    coefficients: Array  # (term,)
    is_law: Array  # (term,)
    zeros: Array  # (output,) where it is not NaN, the terms add up to the squared distance from this
    most_variance: Array  # (output,) the most that local terms are unsure by
    fold_changes: Array  # (fold, term) of the coefficients, when that fold's rows are left out

    @classmethod
    def fit(cls, basis: Basis, inputs: Array, folds: Array, targets: Array, units: Units) -> "Products":
        """`targets` is (output, row) in time order, NaN where missing."""
        table = np.r_[np.ones((1, inputs.shape[1])), basis.standardise(inputs)]
        slopes = units.slopes * basis.scale[: len(inputs)]
        found = [_fit_one(table, *each) for each in zip(targets, slopes, units.zeros, strict=True)]
        fits, zeros = [fit for fit, _ in found], np.array([zero for _, zero in found])
        for j in np.flatnonzero(~basis.angles[: len(fits)]).tolist() if units.is_motion else ():
            fits[j] = _with_decay(fits[j], table, targets[j], 1 + j)
        outputs = np.repeat(np.arange(len(fits)), [len(fit.terms) for fit in fits])
        factors, coefficients, errors = (np.concatenate(column) for column in zip(*fits, strict=True))
        # A squared distance is one law, though its centring may leave some terms small.
        is_law = (abs(coefficients) > LAW * errors) | (np.isfinite(zeros)[outputs] & ~factors[:, 0].astype(bool))
        changes = np.hstack([_fold_changes(table, folds, *each) for each in zip(targets, fits, zeros, strict=True)])
        return cls(basis, outputs, factors, coefficients, is_law, zeros, np.zeros(len(fits)), changes)

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """The values (output, point), and the variance that extrapolating adds to them."""
        return sum_terms(self.basis.standardise(inputs), self.basis.table, *self.packed)

    @cached_property
    def packed(self) -> tuple[Array, Array, Array]:
        """The last arguments of `sum_terms`."""
        terms = plain(np.column_stack([self.outputs, self.factors, self.is_law]), np.int64)
        return terms, plain(self.coefficients), plain([self.zeros, self.most_variance])

    def settled(self, inputs: Array, fitted: Array) -> tuple["Products", Array]:
        """Keep the laws only of outputs whose whole `fitted` values they nearly explain. Also returns their values."""
        is_kept = self.is_law | ~self.factors.any(1)
        laws = replace(self, coefficients=self.coefficients * is_kept)(inputs)[0]
        laws[np.isnan(fitted)] = np.nan
        rest = np.ma.masked_invalid(fitted - laws).var(1).filled(0.0)
        holds = rest <= REMAINDER * np.ma.masked_invalid(laws).var(1).filled(0.0)
        most = 9 * np.where(holds, rest, np.ma.masked_invalid(fitted).var(1).filled(0.0))
        return replace(self, is_law=self.is_law & holds[self.outputs], most_variance=most), laws * holds[:, None]

    def entangled(self, count: int) -> Array:
        """Which of the first `count` inputs, angles aside, some law multiplies by one of them."""
        among = self.factors * np.isin(self.factors, 1 + np.flatnonzero(~self.basis.angles[:count]))
        return np.isin(1 + np.arange(count), among[self.is_law & (np.count_nonzero(among, axis=1) > 1)])

    def without(self, fold: int) -> "Products":
        return replace(self, coefficients=self.coefficients + self.fold_changes[fold])

    def held_out(self, inputs: Array, folds: Array) -> Array:
        """The values at rows that are sorted by fold, each without its own."""
        return np.hstack([self.without(fold)(inputs[:, folds == fold])[0] for fold in range(FOLDS)])


def _fit_one(table: Array, target: Array, slopes: Array, zero: float) -> tuple[sparse.Fit, float]:
    """The terms of the target or, where that is simpler, of its square. Returns the zero of that square, or NaN."""
    seen = np.flatnonzero(np.isfinite(target))
    seen = seen[evenly(len(seen), SEARCH_ROWS)]
    table, target, even = table[:, seen], target[seen], np.ones(len(seen))
    if not len(seen):
        return sparse.Fit([sparse.CONSTANT], np.zeros(1), np.ones(1)), math.nan
    plain = sparse.stepwise(table, target, even)
    if any(term[1] for term in plain.terms) and np.quantile(target, 0.01) > zero:
        distance = target - zero
        squared = sparse.stepwise(table, *_squared(distance))
        fitted = [fit.coefficients @ sparse.evaluate(table, fit.terms) for fit in (plain, squared)]
        misses = abs(target - fitted[0]), abs(distance - np.sqrt(fitted[1].clip(0)))
        costs = [len(seen) * np.log(miss.mean() + 1e-12) for miss in misses]
        if costs[1] + len(squared.terms) * 4 < costs[0] + (len(plain.terms) - 1) * 4:
            return squared, zero
    return _with_exact_slope(plain, table, target, slopes), math.nan


def _fold_changes(table: Array, folds: Array, target: Array, fit: sparse.Fit, zero: float) -> Array:
    """(fold, term). The mean is left as it is, since the regression on what the products leave has its own."""
    seen = np.flatnonzero(np.isfinite(target))
    target, precision = (target[seen], np.ones(len(seen))) if math.isnan(zero) else _squared(target[seen] - zero)
    features, changes = sparse.evaluate(table[:, seen], fit.terms), np.zeros((FOLDS, len(fit.terms)))
    residuals, is_free = target - fit.coefficients @ features, fit.errors > 0
    for fold in range(FOLDS if is_free.sum() > 1 else 0):
        weights = precision * sparse.robust_weights(residuals * np.sqrt(precision)) * (folds[seen] != fold)
        weighted, mean = features[is_free] * weights, residuals @ weights / (weights.sum() + 1e-300)
        changes[fold, is_free] = np.linalg.lstsq(weighted @ features[is_free].T, weighted @ (residuals - mean), 1e-9)[0]
    return changes


def _squared(distances: Array) -> tuple[Array, Array]:
    """The squares, and their precisions if the distances are all equally noisy."""
    return distances**2, 1 / (distances**2 + 0.1 * np.mean(distances**2))


def _with_exact_slope(fit: sparse.Fit, table: Array, target: Array, slopes: Array) -> sparse.Fit:
    """Many sensors read a coordinate itself, in some unit. Where that is the likelier account of a slope, the slope is
    taken to be exactly that conversion, as its small error would grow without limit far from the training states."""
    for term, found, error in zip(*fit, strict=True):
        if term[1] or not 0 < term[2] <= len(slopes) or not abs(found) > LAW * error:
            continue
        factor = abs(found / slopes[term[2] - 1])
        if math.isfinite(conversion := likeliest_conversion(factor, error / abs(found))):
            exact = found * conversion / factor
            rest = sparse.stepwise(table, target - exact * table[term[2]], np.ones(len(target)), banned=term[2])
            return sparse.Fit([*rest.terms, term], np.r_[rest.coefficients, exact], np.r_[rest.errors, 0])
    return fit


def _with_decay(fit: sparse.Fit, table: Array, target: Array, own: int) -> sparse.Fit:
    """Most states are drawn back towards some level, so a pull on a coordinate's `own` input needs less evidence than
    other terms. The fits with and without it are averaged by their probabilities (Hoeting et al. 1999)."""
    terms = [*fit.terms, (0, 0, own)]
    if terms[-1] in fit.terms:
        return fit
    features = sparse.evaluate(table, terms)
    if len(target) < 5 * len(terms) or np.linalg.cond(features @ features.T) > 1 / sparse.COLLINEAR**2:
        return fit
    roots = np.sqrt(sparse.robust_weights(target - fit.coefficients @ features[:-1]))
    _, coefficients, errors = sparse.backward(features * roots, target * roots, np.zeros(len(terms)))
    score = coefficients[-1] / errors[-1]
    if score > RANDOM_WALK:
        return fit
    chance = expit(score**2 / 2 - DECAY_PRICE)
    return sparse.Fit(
        terms, chance * coefficients + (1 - chance) * np.r_[fit.coefficients, 0], np.r_[fit.errors, errors[-1]]
    )


def winding_numbers(inputs: Array, input_angles: Array, targets: Array, angles: Array) -> Array:
    """(output, input): how many turns an angle makes as an input angle makes one, which is −1, 0 or 1.

    A compass follows the heading, and a bearing runs against it. The rest of it should then agree between rows
    whose other inputs are alike.
    """
    windings = np.zeros((len(targets), len(inputs)))
    for j in np.flatnonzero(angles) if input_angles.any() else ():
        seen = np.flatnonzero(np.isfinite(targets[j]))
        seen = seen[evenly(len(seen), 400)]
        places = np.c_[inputs[~input_angles][:, seen].T, np.zeros(len(seen))]
        near = seen[KDTree(places).query(places, np.arange(1, 2 + len(seen) // 8))[1]]
        turned = targets[j, near] - targets[j, seen, None]
        for k in np.flatnonzero(input_angles):
            along = inputs[k, near] - inputs[k, seen, None]
            windings[j, k] = max((0, 1, -1), key=lambda turns: np.cos(turned - turns * along).mean())
            turned = turned - windings[j, k] * along
    return windings


@compiled
def sum_terms(z: Array, table: Array, terms: Array, coefficients: Array, by_output: Array) -> tuple[Array, Array]:
    (size, count), outputs = z.shape, by_output.shape[1]
    strays = 0
    for i in range(size):
        low, high = max(table[LOW, i], -FARTHEST), min(table[HIGH, i], FARTHEST)
        for n in range(count):
            strays += (z[i, n] < low) | (z[i, n] > high)
    # (1, z) as it is and, only if that differs, held to three ever nearer reaches.
    reaches = np.ones((HELD + 1 if strays else 1, 1 + size, count))
    for reach in range(len(reaches)):
        for i in range(size):
            low, high = (-np.inf, np.inf) if reach == FREE else (-FARTHEST, FARTHEST)
            if reach >= NEAR:
                times = POWER_REACH if reach == NEAR else 1.0
                low, high = times * table[LOW, i], times * table[HIGH, i]
            for n in range(count):
                reaches[reach, 1 + i, n] = min(max(z[i, n], low), high)
    values, of_local, of_powers = np.zeros((outputs, count)), np.zeros((outputs, count)), np.zeros((outputs, count))
    for k in range(len(terms)):
        j, a, b, c, is_law, weight = terms[k, 0], terms[k, 1], terms[k, 2], terms[k, 3], terms[k, 4], coefficients[k]
        is_power = b > 0 and (a == b or b == c) and math.isnan(by_output[0, j])
        beyond = NEAR if is_power else FAR if b else FREE
        used = FREE if not strays else beyond if is_law else HELD
        for n in range(count):
            values[j, n] += weight * reaches[used, a, n] * reaches[used, b, n] * reaches[used, c, n]
        for n in range(count if strays and (is_power or not is_law) else 0):
            change = weight * reaches[beyond, a, n] * reaches[beyond, b, n] * reaches[beyond, c, n]
            change -= weight * reaches[HELD, a, n] * reaches[HELD, b, n] * reaches[HELD, c, n]
            of_local[j, n] += change * (1 - is_law)
            of_powers[j, n] += change * is_law
    for j in range(outputs):
        zero, most = by_output[0, j], by_output[1, j]
        for n in range(count if strays else 0):
            of_local[j, n] = min(of_local[j, n] ** 2, most) + of_powers[j, n] ** 2 / 4
        for n in range(0 if math.isnan(zero) else count):
            values[j, n] = zero + math.sqrt(max(values[j, n], 0.0))
    return values, of_local
