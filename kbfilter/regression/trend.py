"""The centre and the spread of some targets, as functions of some inputs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift, wrap_where
from kbfilter.regression.basis import Regression
from kbfilter.regression.lengths import tune_design
from kbfilter.regression.noise import fit_noise
from kbfilter.regression.ridge import PROBES, Design, Solution
from kbfilter.regression.tiles import Tiles, Tiling

MOST_ROWS = 30_000  # more would cost time and change little
LEAST_SPREAD = 1e-5
SPREAD_RANK = 48
FREEDOMS = np.array([0.8, 1.5, 3.0, 5.0, 10.0, 100.0])
WORTHWHILE_NATS = 8.0
REVISITS = 3.0  # a regression's error repeats at every visit to a place, so it counts for more than its variance


@stored("trend")
@dataclass(frozen=True)
class Trend:
    """Away from the data the spread grows, by the regression's own uncertainty."""

    centre: Regression  # the targets; then, where it is curved, the probes of its error and the sum of its bumps
    log_spread: Regression | None  # None where the spread is constant
    spread_range: Array  # (2, output, 1), so that it is never extrapolated
    angles: Array  # (output,) regressed as a cosine and a sine
    most_uncertainty: Array  # (output, 1) the most that uncertainty may add to the variance, as a multiple of it
    tiling: Tiling | None = None

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """The centre (output, point) and spread (output, point or 1) at `inputs` (input, point)."""
        return self._exact(inputs) if self.tiling is None else self._tiles(inputs)

    def tiled(self, inputs: Array, detail: Array) -> "Trend":
        """Read from tiles around `inputs`, if that is faster and loses next to nothing; see `Tiling.coarsest`."""
        basis = self.centre.basis
        if len(self.angles) * (len(inputs) + 2) > len(basis.centres) + PROBES or not len(basis.centres):
            return self
        return replace(self, tiling=Tiling.coarsest(self._exact, inputs, basis.input_rates, detail, self.angles))

    @cached_property
    def _tiles(self) -> Tiles:
        assert self.tiling is not None
        return Tiles(self._exact, self.tiling)

    def _exact(self, inputs: Array) -> tuple[Array, Array]:
        outputs, (spread, most), size = self.centre(inputs), self.spread_range, self._lifted_size
        if self.log_spread is not None:
            spread = np.exp(self.log_spread(inputs).clip(-30, 20)).clip(spread, most)
        if len(outputs) > size:
            spread = spread * _inflation(outputs[size:], self.most_uncertainty)
        return _unlift(outputs[:size], self.angles), spread

    @property
    def has_angles(self) -> bool:
        return self._lifted_size > len(self.angles)

    @cached_property
    def _lifted_size(self) -> int:
        return len(self.angles) + int(self.angles.sum())

    def without(self, fold: int) -> "Trend":
        log_spread = self.log_spread and self.log_spread.without(fold)
        return replace(self, centre=self.centre.without(fold), log_spread=log_spread)


def fit_trend(
    inputs: Array, input_angles: Array, folds: Array, targets: Array, angles: Array, rank: int = 256, kinds: int = 0
) -> tuple[Trend, Array]:
    """Return the trend and its held-out residuals (output, row), in units of the local spread.

    `inputs` is (input, row) and `targets` is (output, row), NaN where missing.
    """
    order = np.argsort(folds, kind="stable")
    inputs, folds, targets = inputs[:, order], folds[order], targets[:, order]
    lifted = lift(targets, angles)
    present = np.isfinite(lifted).astype(float)
    source = np.r_[np.arange(len(angles)), np.flatnonzero(angles)]

    def errors_of(held_out: Array) -> Array:
        return wrap_where(angles[:, None], targets - _unlift(held_out, angles))

    design = tune_design(inputs, input_angles, folds, lifted, rank, kinds)
    fit = design.solve(lifted, present)
    probes, most_uncertainty, inflation = _fit_uncertainty(design, fit, targets, errors_of(fit.held_out))
    log_spread, spread = _fit_spread(design, errors_of(fit.held_out) / inflation, kinds)
    for _ in range(3):
        # Rows count for less where the noise is wide, and where they look like outliers.
        scaled = errors_of(fit.held_out) / (spread * inflation)
        freedom, scale = _student(scaled)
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
    return Trend(centre, log_spread, spread_range, angles, most_uncertainty), residuals[:, np.argsort(order)]


def _inflation(probed: Array, most_uncertainty: Array) -> Array:
    probes, bumps = probed[:-1], probed[-1]
    # Beyond the last bump the probes fade out, and nothing at all is known.
    uncertainty = (
        REVISITS * np.einsum("pn,pn->n", probes, probes) + most_uncertainty * np.maximum(1 - 2 * bumps, 0) ** 2
    )
    return np.asarray(np.sqrt(1 + np.minimum(uncertainty, most_uncertainty)))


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
    return probes, most_uncertainty, _inflation(design.predict_held_out(probes), most_uncertainty)


def _unlift(lifted: Array, angles: Array) -> Array:
    if len(lifted) == len(angles):
        return lifted
    values = lifted[: len(angles)].copy()
    values[angles] = np.arctan2(lifted[len(angles) :], values[angles])
    return values


def _student_score(scaled: Array, freedom: Array) -> Array:
    height = gammaln((freedom + 1) / 2) - gammaln(freedom / 2) - 0.5 * np.log(np.pi * freedom)
    return np.asarray(height - (freedom + 1) / 2 * np.log1p(scaled**2 / freedom))


def _student(errors: Array) -> tuple[Array, Array]:
    """The degrees of freedom and the scale (output, 1) of the best Student's t centred on zero."""
    errors = errors[:, :: 1 + errors.shape[1] // 3001]
    present, known = np.isfinite(errors), np.nan_to_num(errors)
    count = np.maximum(present.sum(1, keepdims=True), 1)
    freedom = FREEDOMS[:, None, None]
    scale = abs(known).sum(1, keepdims=True) / count + LEAST_SPREAD
    for _ in range(8):
        weights = present / (freedom + (known / scale) ** 2)
        variance = (weights * known**2).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-300)
        scale = np.sqrt(variance) + LEAST_SPREAD
    scores = (present * (_student_score(known / scale, freedom) - np.log(scale))).sum(-1)
    best = scores.argmax(0)
    return FREEDOMS[best, None], scale[best, np.arange(len(errors))]


def _free_score(errors: Array, log_spreads: Array) -> float:
    seen = np.isfinite(errors)
    scaled = (errors * np.exp(-log_spreads))[None, seen]
    return float(fit_noise(scaled).log_density(scaled.T[None]).sum() - log_spreads[seen].sum())


def _fit_spread(mean_design: Design, errors: Array, kinds: int) -> tuple[Regression | None, Array]:
    """Regress the log scale of a Student's t by Fisher scoring. Also returns the held-out spreads."""
    freedom, constant = _student(errors)
    present = np.isfinite(errors)
    plain = np.broadcast_to(np.log(constant), errors.shape)
    plain_score = _student_score(errors / constant, freedom) - plain

    def working(logs: Array, freedom: Array) -> Array:
        squares = (errors * np.exp(-logs)) ** 2
        return np.asarray(logs + ((freedom + 1) * squares / (freedom + squares) - 1) * (freedom + 3) / (2 * freedom))

    start = np.log(abs(errors) + 0.1 * constant) + 0.45
    design = tune_design(mean_design.inputs, mean_design.basis.angles, mean_design.folds, start, SPREAD_RANK, kinds)
    fit = design.solve(start, present.astype(float))
    least = np.log(np.maximum(0.02 * constant, LEAST_SPREAD))
    most = np.log(np.nan_to_num(abs(errors)).max(1, keepdims=True) + constant)
    for _ in range(3):
        logs = (fit.coefficients[-1] @ design.features).clip(least, most)
        freedom = _student(errors * np.exp(-logs))[0]
        fit = design.solve(working(logs, freedom.clip(max=10)), present.astype(float), near=fit.choices)
    logs = fit.held_out.clip(least, most)
    freedom, scale = _student(errors * np.exp(-logs))
    logs += np.log(scale)
    gains = np.nansum(_student_score(errors * np.exp(-logs), freedom) - logs - plain_score, axis=1)
    varies = gains > np.maximum(WORTHWHILE_NATS + len(design.basis.rates), 0.004 * present.sum(1))
    # Clutter fits no Student's t, and can pass for a changing spread until its own shape is allowed for.
    for j in np.flatnonzero(varies & (freedom[:, 0] <= 1.5)):
        varies[j] = _free_score(errors[j], logs[j]) > _free_score(errors[j], plain[j]) + WORTHWHILE_NATS
    if not varies.any():
        return None, np.exp(plain)
    fit.coefficients[:, ~varies] = 0
    fit.coefficients[..., 0] += np.log(np.where(varies[:, None], scale, constant))[:, 0]
    return design.regression(fit.coefficients), np.exp(np.where(varies[:, None], logs, plain))
