"""Choose a regression's length scales, penalties and rank by the error on held-out folds.

The marginal likelihood is the usual guide, but it takes errors to be independent. In a time series they
are not, and it then picks scales that memorise the path. Held-out blocks of time do not.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from kbfilter.core.arrays import Array, evenly, scattered, solve_positive
from kbfilter.embeddings.features import pivoted_cholesky
from kbfilter.embeddings.kernels import GaussianKernel
from kbfilter.regression.basis import Basis
from kbfilter.regression.ridge import FOLDS, Design, equal_rows

SEARCH_ROWS = 2000
SEARCH_OUTPUTS = 128
SEARCH_RANK = 96
SEARCH_STEPS = 14
MOST_PATTERNS = 4
MOST_SCALES = 20
ROWS_PER_SCALE = 40
RANKS = (0, 8, 16, 24, 32, 48, 64, 96, 128, 160, 200, 256, 320, 400)
RANK_SLACK = 0.002  # nats a row that a smaller rank may lose
CURVE_PRICE = 5.0  # nats in all; the search itself finds about this much in pure noise
UNIT = np.ones(2)


def tune_design(basis: Basis, inputs: Array, folds: Array, targets: Array, rank: int = 256, kinds: int = 0) -> Design:
    """A design for `targets` (output, row), NaN where missing, from `inputs` (input, row) sorted by fold.

    It adds bumps to the linear `basis`.

    Each input has its own length scale while they are few. Too many would fit the folds themselves, so
    then equal runs of inputs share one: `kinds` runs, or as many as the rows can support.
    """
    targets = targets[scattered(len(targets), SEARCH_OUTPUTS)]
    design = Design(basis, inputs, folds, np.array([0.1, 0.1]))
    seen = np.isfinite(targets).mean() if _is_sparse(targets) else 1.0
    rows = scattered(len(folds), int(SEARCH_ROWS / seen))
    sample, some = design.take(rows), targets[:, rows]
    width = np.sqrt(len(design.basis.shift))
    search_rank = min(rank, SEARCH_RANK)
    starts = [_recentred(sample, design.basis.rates * rate / width, search_rank) for rate in (0.4, 1.2, 3.5)]
    sample = min(starts, key=lambda start: _rank_losses(start, some, [search_rank])[0])
    some = _tamed(sample, some)
    size = len(design.basis.rates)
    shared = min(kinds if kinds and size > MOST_SCALES else size, max(len(folds) // ROWS_PER_SCALE, 1))
    scales = np.arange(size) * shared // size if shared < size else np.arange(size)
    sample = _descend(sample, some, scales, SEARCH_STEPS)
    sample = _descend(_recentred(sample, sample.basis.rates, min(rank, 160)), some, scales, SEARCH_STEPS // 2)
    design = _recentred(replace(design, ridges=sample.ridges), sample.basis.rates, rank)
    ranks = [r for r in RANKS if r < len(design.basis.centres)] + [len(design.basis.centres)]
    losses = _rank_losses(design, _tamed(design, targets), ranks)
    losses[0] -= CURVE_PRICE / len(folds)
    enough = ranks[int(np.argmax(losses <= losses.min() + RANK_SLACK))]
    if not enough and len(folds) > 100 * size:
        design = replace(design, ridges=np.array([1e-3, 1]))  # a well-known line extrapolates best unshrunk
    return design.with_basis(design.basis.rates, design.basis.centres[:enough])


def _is_sparse(targets: Array) -> bool:
    return bool(0 < np.isfinite(targets).mean() < 0.6)


def _recentred(design: Design, rates: Array, rank: int) -> Design:
    points = design.basis.standardise(design.inputs[:, scattered(len(design.folds), 1500)]).T
    pivots, _ = pivoted_cholesky(points, GaussianKernel(1 / rates), rank, tolerance=1e-5)
    return design.with_basis(rates, points[pivots])


def _patterns(targets: Array) -> list[tuple[Array, Array]]:
    """Groups of outputs with the rows where they are present. Mostly full outputs are one group."""
    present = np.isfinite(targets)
    groups = equal_rows(present)
    return [(groups[k], present[groups[k][0]]) for k in evenly(len(groups), MOST_PATTERNS)]


def _held_out(design: Design, targets: Array, present: Array, ranks: list[int]) -> list[Array]:
    grams, sides = design.normal_equations(np.nan_to_num(targets), present.astype(float))
    grams += design.penalty(UNIT)
    sizes = [design.basis.linear_size + rank for rank in ranks]
    fits = ([solve_positive(grams[k, :size, :size], sides[k, :size]).T for k in range(FOLDS)] for size in sizes)
    return [design.predict_held_out(np.stack(fit)) for fit in fits]


def _rank_losses(design: Design, targets: Array, ranks: list[int]) -> Array:
    """Nats a row, up to a constant, when only the first so many centres are kept."""
    losses = np.zeros(len(ranks))
    for outputs, present in _patterns(targets):
        predictions = np.stack(_held_out(design, targets[outputs], present, ranks))
        errors = (predictions - targets[outputs])[..., present]
        losses += 0.5 * present.mean() * np.log((errors**2).sum(-1) + 1e-12).sum(1)
    return losses


def _tamed(design: Design, targets: Array) -> Array:
    """Pull wild targets towards a first fit, so that they do not steer a search by squared error."""
    tamed = targets.copy()
    for outputs, present in _patterns(targets):
        fitted = _held_out(design, targets[outputs], present, [len(design.basis.centres)])[0]
        errors = targets[outputs] - fitted
        if present.any():
            limit = 2 * np.quantile(abs(errors[:, present]), 0.8, axis=1, keepdims=True)
            tamed[outputs] = fitted + errors.clip(-limit, limit)
    return tamed


def _descend(design: Design, targets: Array, scales: Array, steps: int) -> Design:
    groups = [(design.take(present), targets[outputs][:, present]) for outputs, present in _patterns(targets)]

    def at(logs: Array, part: Design) -> Design:
        return replace(part.with_basis(np.exp(logs[2:][scales]), design.basis.centres), ridges=np.exp(logs[:2]))

    def objective(logs: Array) -> tuple[float, Array]:
        losses, slopes = zip(*(loss_and_slope(at(logs, part), known) for part, known in groups), strict=True)
        return sum(losses), np.bincount(np.r_[0, 1, 2 + scales], sum(slopes))

    start = np.log(np.r_[design.ridges, design.basis.rates[np.unique(scales, return_index=True)[1]]])
    limits = [(-8.0, 9.0), (-14.0, 7.0)] + [(-6.0, 3.5)] * (len(start) - 2)
    options = {"maxfun": steps, "maxiter": steps, "maxls": 4, "ftol": 0.0, "gtol": 1e-3}
    return at(minimize(objective, start, jac=True, method="L-BFGS-B", bounds=limits, options=options).x, design)


def loss_and_slope(design: Design, targets: Array) -> tuple[float, Array]:
    """Σ log(held-out squared error) over outputs, and its gradient in the log ridges and log rates.

    The gradient comes from one more solve per fold (the adjoint method), so it costs about as much as the loss.
    """
    features, size = design.features, design.basis.linear_size
    grams, sides = design.normal_equations(targets, np.ones(targets.shape[1]))
    grams += design.penalty(UNIT)
    fits = np.stack([solve_positive(grams[k], sides[k]).T for k in range(FOLDS)])
    errors = targets - design.predict_held_out(fits)
    squares = (errors**2).sum(1, keepdims=True) + 1e-12
    pull = 2 * errors / squares
    adjoints = np.stack(
        [solve_positive(grams[k], features[:, part] @ pull[:, part].T).T for k, part in enumerate(design.parts)]
    )
    through_fit, residuals = adjoints @ features, targets - fits @ features
    for k, part in enumerate(design.parts):
        through_fit[k, :, part], residuals[k, :, part] = -pull[:, part], 0
    fits, adjoints = np.concatenate(fits), np.concatenate(adjoints)
    by_bump = np.r_[fits, -adjoints][:, size:].T @ np.concatenate([*through_fit, *residuals])
    by_bump *= features[size:]
    by_penalty = adjoints.T @ fits
    by_gram = design.ridges[1] * by_penalty[size:, size:] * design.centre_gram
    centres, points = design.basis.centres, features[1:size].T
    by_distance = _weighted_distances(by_bump, centres, points) + _weighted_distances(by_gram, centres, centres)
    by_linear = design.ridges[0] * np.trace(by_penalty[1:size, 1:size])
    by_ridge = by_gram.sum() + 1e-5 * np.trace(by_gram)
    return float(np.log(squares).sum()), np.r_[by_linear, by_ridge, -2 * design.basis.rates**2 * by_distance]


def _weighted_distances(weights: Array, a: Array, b: Array) -> Array:
    """Σ_ij weights_ij (a_i − b_j)², for each coordinate."""
    return np.asarray(weights.sum(1) @ a**2 + weights.sum(0) @ b**2 - 2 * (a * (weights @ b)).sum(0))
