"""The centre and the spread of some targets, as functions of some inputs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift, wrap_where
from kbfilter.regression.basis import HIGH, LOW, RATE, Basis, Regression, decay, regress, standardise
from kbfilter.regression.lengths import tune_design
from kbfilter.regression.products import Products, Units, sum_terms, winding_numbers
from kbfilter.regression.ridge import Design, Solution
from kbfilter.regression.spread import LEAST_SPREAD, fit_spread, student
from kbfilter.regression.tiles import Exact, Tiles, Tiling

MOST_ROWS = 30_000  # more would cost time and change little
REVISITS = 3.0  # a regression's error repeats at every visit to a place, so it counts for more than its variance
FADING = 2.0  # per spread beyond the training range, of the input that the bumps depend on most
LEAST_TILED_BUMPS, MOST_TILED_INPUTS = 16, 3
SMOOTHEST = 0.3  # the least rate that tiles follow, as products curve too
LEAST, MOST, MOST_UNCERTAINTY, IS_ANGLE = range(4)  # rows of the limits that `_evaluate` takes


@stored("trend")
@dataclass(frozen=True)
class Trend:
    """Away from the data the spread grows, by the regression's own uncertainty."""

    centre: Regression  # the targets; then, where it is curved, the probes of its error and the sum of its bumps
    log_spread: Regression | None  # None where the spread is constant
    spread_range: Array  # (2, output, 1), so that it is never extrapolated
    angles: Array  # (output,) regressed as a cosine and a sine
    most_uncertainty: Array  # (output, 1) the most that uncertainty may add to the variance, as a multiple of it
    products: Products | None = None  # `centre` is then what they leave
    windings: Array | None = None  # (output, input), added to the angles

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """The centre and the spread (output, point) at `inputs` (input, point)."""
        centre, spread = _evaluate(np.ascontiguousarray(inputs, float), *self._packed)
        return centre if self.windings is None else centre + self.windings.dot(inputs), spread

    def tiled(self, detail: Array) -> Exact:
        """For many points at a time: tiles, where they save summing bumps and lose next to nothing.

        `detail` (output,) is the noise's finest feature, in spreads.
        """
        basis = self.centre.basis
        if len(basis.centres) < LEAST_TILED_BUMPS or len(basis.shift) > MOST_TILED_INPUTS or basis.angles.any():
            return self
        scale = np.where(np.isfinite(basis.scale), basis.scale, 1)
        rates = np.maximum(basis.rates, SMOOTHEST) / scale
        tiling = Tiling.coarsest(self, (basis.shift + scale * basis.centres).T, rates, detail, self.angles)
        return Tiles(self, tiling) if tiling else self

    @property
    def cost(self) -> float:
        terms = len(self.products.outputs) if self.products else 0
        return sum(part.cost for part in (self.centre, self.log_spread) if part) + (terms + 6 * len(self.angles)) / 1000

    @cached_property
    def _packed(self) -> tuple[Array, ...]:
        """The arguments of `_evaluate`. A part that is absent has no outputs."""
        table, centres, coefficients = centre = self.centre.packed
        log_spread = self.log_spread.packed if self.log_spread else (table, centres, coefficients[:0])
        products = (
            self.products.packed if self.products else (np.zeros((0, 5), np.int64), np.zeros(0), np.zeros((2, 0)))
        )
        least, most = self.spread_range[..., 0].astype(float)
        limits = plain([least, most, self.most_uncertainty[:, 0], self.angles])
        return self.centre.basis.angles, *centre, *log_spread, *products, limits

    @property
    def extrapolates(self) -> bool:
        """Whether some output still follows its inputs beyond the training data."""
        if self.products is None:
            return not len(self.centre.basis.centres)
        return bool((self.products.is_law & self.products.factors.any(1)).any())

    @property
    def has_angles(self) -> bool:
        return bool(self.angles.any())

    def without(self, fold: int) -> "Trend":
        log_spread = self.log_spread and self.log_spread.without(fold)
        products = self.products and self.products.without(fold)
        return replace(self, centre=self.centre.without(fold), log_spread=log_spread, products=products)


def fit_trend(
    inputs: Array,
    input_angles: Array,
    folds: Array,
    targets: Array,
    angles: Array,
    rank: int = 256,
    kinds: int = 0,
    units: Units | None = None,
) -> tuple[Trend, Array]:
    """Return the trend and its held-out residuals (output, row), in units of the local spread.

    `inputs` is (input, row) and `targets` is (output, row), NaN where missing. With `units`, sparse products are
    fitted first, and they alone extrapolate.
    """
    order = np.argsort(folds, kind="stable")
    inputs, folds, targets = inputs[:, order], folds[order], targets[:, order]
    windings = winding_numbers(inputs, input_angles, targets, angles)
    targets = targets - windings @ inputs
    lifted, source = lift(targets, angles), np.r_[np.arange(len(angles)), np.flatnonzero(angles)]
    present = np.isfinite(lifted).astype(float)
    basis, products, base = Basis.linear(inputs, input_angles, is_local=bool(units)), None, np.zeros(1)
    if units:
        plain = np.where(angles[source], np.nan, 1)
        units = units._replace(slopes=units.slopes[source] * plain[:, None], zeros=units.zeros[source] * plain)
        products = Products.fit(basis, inputs, folds, lifted, units)
        base = products(inputs)[0]
    lifted = lifted - base

    def errors_of(held_out: Array) -> Array:
        return wrap_where(angles[:, None], targets - _unlift(base + held_out, angles))

    design = tune_design(basis, inputs, folds, lifted, rank, kinds)
    fit, unexplained = design.solve(lifted, present), targets
    if products:
        rest = fit.coefficients[-1] @ design.features + 0 * lifted
        products, laws = products.settled(inputs, base + rest)
        # Where bumps do much of the work, they would have made up for any change in the products.
        is_alone = (np.nan_to_num(rest) ** 2).sum(1) < (np.nan_to_num(lifted - rest) ** 2).sum(1)
        products = replace(products, fold_changes=products.fold_changes * is_alone[products.outputs])
        base = products.held_out(inputs, folds)
        unexplained = targets - laws[: len(angles)] * ~angles[:, None]
    probes, most_uncertainty, inflation = _fit_uncertainty(design, fit, unexplained, errors_of(fit.held_out))
    log_spread, spread = fit_spread(design, errors_of(fit.held_out) / inflation, kinds)
    for _ in range(3):
        # Rows count for less where the noise is wide, and where they look like outliers.
        scaled = errors_of(fit.held_out) / (spread * inflation)
        freedom, scale = student(scaled)
        weights = np.nan_to_num((freedom + 1) / (freedom + (scaled / scale) ** 2) / spread**2)[source]
        weights *= present.sum(1, keepdims=True) / np.maximum(weights.sum(1, keepdims=True), 1e-300)
        uneven = np.flatnonzero(((weights - present) ** 2).mean(1) > 0.02)
        again = design.solve(lifted[uneven], weights[uneven], near=fit.choices[uneven])
        fit.coefficients[:, uneven], fit.held_out[uneven], fit.choices[uneven] = again
        if freedom.min() > 5:
            break
    errors = errors_of(fit.held_out)
    spread_range = np.stack([spread.min(1), spread.max(1)])[..., None].astype(np.float32)
    centre = design.regression(np.concatenate([fit.coefficients, probes], 1))
    residuals = errors / (spread * inflation)
    turns = windings if windings.any() else None
    trend = Trend(centre, log_spread, spread_range, angles, most_uncertainty, products, turns)
    return trend, residuals[:, np.argsort(order)]


@compiled
def _evaluate(
    inputs: Array, input_angles: Array, table: Array, centres: Array, coefficients: Array,
    spread_table: Array, spread_centres: Array, spread_coefficients: Array,
    terms: Array, term_coefficients: Array, by_output: Array, limits: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """Every part in one call, since for a few sigma points the calls would cost more than the sums."""
    z = standardise(inputs, input_angles, table)  # as every part does
    local, logs = (
        regress(z, table, centres, coefficients),
        regress(z, spread_table, spread_centres, spread_coefficients),
    )
    base, unsure = sum_terms(z, table, terms, term_coefficients, by_output)
    size, count = limits.shape[1], z.shape[1]
    lifted, fastest = size, 0.0
    for j in range(size):
        lifted += int(limits[IS_ANGLE, j])
    for i in range(len(z)):
        fastest = max(fastest, table[RATE, i])
    for i in range(len(z) if len(local) > lifted else 0):  # past the edges the bumps stay level, and know nothing
        low, high, rate = table[LOW, i], table[HIGH, i], FADING * table[RATE, i] / fastest
        for n in range(count):
            beyond = max(low - z[i, n], z[i, n] - high)
            if beyond > 0:
                local[-1, n] *= math.exp(-((rate * beyond) ** 2))
    spread, sine = _inflation(local[lifted:], limits[MOST_UNCERTAINTY]), size
    for j in range(len(base)):
        for n in range(count):
            local[j, n] += base[j, n]
    for j in range(size):
        least, most, is_angle = limits[LEAST, j], limits[MOST, j], int(limits[IS_ANGLE, j])
        for n in range(count * is_angle):
            local[j, n] = math.atan2(local[sine, n], local[j, n])
        sine, top = sine + is_angle, math.log(most)
        for n in range(count if len(logs) else 0):
            spread[j, n] *= max(most * decay(max(top - logs[j, n], 0.0)), least)
        for n in range(0 if len(logs) else count):
            spread[j, n] *= least
        for n in range(count if len(base) else 0):
            spread[j, n] = math.sqrt(spread[j, n] ** 2 + unsure[j, n])
    return local[:size], spread


@compiled
def _inflation(probed: Array, most_uncertainty: Array) -> Array:
    """(output, point): what the regression's own error multiplies the spread by. The last probe sums the bumps."""
    count, last = probed.shape[1], len(probed) - 1
    inflation, variance = np.ones((len(most_uncertainty), count)), np.zeros(count)
    for k in range(last):
        for n in range(count):
            variance[n] += REVISITS * probed[k, n] ** 2
    for j in range(len(inflation) if len(probed) else 0):
        most = most_uncertainty[j]
        for n in range(count):
            # Beyond the last bump the probes fade out, and nothing at all is known.
            unseen = max(1 - 2 * probed[last, n], 0.0) ** 2
            inflation[j, n] = math.sqrt(1 + min(variance[n] + most * unseen, most))
    return inflation


def _fit_uncertainty(design: Design, fit: Solution, targets: Array, errors: Array) -> tuple[Array, Array, Array]:
    """The extra outputs' coefficients, each target's limit on uncertainty, and the held-out inflation of its spread."""
    size = design.basis.linear_size
    is_curved = fit.coefficients[-1, : len(targets), size:].any(1, keepdims=True)
    variances = [np.ma.masked_invalid(part).var(1, keepdims=True).filled(0.0) for part in (targets, errors)]
    most_uncertainty = (is_curved * variances[0] / (variances[1] + LEAST_SPREAD**2)).astype(np.float32)
    if not is_curved.any():
        return fit.coefficients[:, :0], most_uncertainty, np.ones(1)
    probes = design.probes(np.isfinite(targets).mean(0))
    bumps = np.broadcast_to(np.arange(probes.shape[2]) >= size, probes[:, :1].shape)
    probes = np.concatenate([probes, bumps], 1)
    return probes, most_uncertainty, _inflation(design.predict_held_out(probes), most_uncertainty[:, 0].astype(float))


def _unlift(lifted: Array, angles: Array) -> Array:
    if len(lifted) == len(angles):
        return lifted
    values = lifted[: len(angles)].copy()
    values[angles] = np.arctan2(lifted[len(angles) :], values[angles])
    return values
