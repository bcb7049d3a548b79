"""How wide the noise is at each input, under a Student's t so that outliers do not decide it."""

import numpy as np
from scipy.special import gammaln

from kbfilter.core.arrays import Array, blocks
from kbfilter.regression.basis import Basis, Regression
from kbfilter.regression.lengths import tune_design
from kbfilter.regression.noise import fit_noise
from kbfilter.regression.ridge import Design

LEAST_SPREAD = 1e-5
SPREAD_RANK = 48
FREEDOMS = np.array([0.8, 1.5, 3.0, 5.0, 10.0, 100.0])
WORTHWHILE_NATS = 8.0


def _student_score(scaled: Array, freedom: Array) -> Array:
    height = gammaln((freedom + 1) / 2) - gammaln(freedom / 2) - 0.5 * np.log(np.pi * freedom)
    return np.asarray(height - (freedom + 1) / 2 * np.log1p(scaled**2 / freedom))


def student(errors: Array) -> tuple[Array, Array]:
    """The degrees of freedom and the scale (output, 1) of the best Student's t centred on zero."""
    errors = errors[:, :: 1 + errors.shape[1] // 3001]
    fits = [_student(errors[some]) for some in blocks(len(errors), errors.shape[1], 10_000)]  # in the processor's cache
    freedom, scale = map(np.concatenate, zip(*fits, strict=True))
    return freedom, scale


def _student(errors: Array) -> tuple[Array, Array]:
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


def fit_spread(mean_design: Design, errors: Array, kinds: int) -> tuple[Regression | None, Array]:
    """Regress the log scale of a Student's t by Fisher scoring. Also returns the held-out spreads."""
    freedom, constant = student(errors)
    present = np.isfinite(errors)
    plain = np.broadcast_to(np.log(constant), errors.shape)
    plain_score = _student_score(errors / constant, freedom) - plain

    def working(logs: Array, freedom: Array) -> Array:
        squares = (errors * np.exp(-logs)) ** 2
        return np.asarray(logs + ((freedom + 1) * squares / (freedom + squares) - 1) * (freedom + 3) / (2 * freedom))

    start = np.log(abs(errors) + 0.1 * constant) + 0.45
    basis = Basis.linear(mean_design.inputs, mean_design.basis.angles, is_local=True)
    design = tune_design(basis, mean_design.inputs, mean_design.folds, start, SPREAD_RANK, kinds)
    fit = design.solve(start, present.astype(float))
    least = np.log(np.maximum(0.02 * constant, LEAST_SPREAD))
    most = np.log(np.nan_to_num(abs(errors)).max(1, keepdims=True) + constant)
    for _ in range(3):
        logs = (fit.coefficients[-1] @ design.features).clip(least, most)
        freedom = student(errors * np.exp(-logs))[0]
        fit = design.solve(working(logs, freedom.clip(max=10)), present.astype(float), near=fit.choices)
    logs = fit.held_out.clip(least, most)
    freedom, scale = student(errors * np.exp(-logs))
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
