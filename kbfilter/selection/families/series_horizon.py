"""Held-out forecasts of a series, many steps ahead, which set the lag motion's width and its share of the mix."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import Array, evenly, scattered, standard_error, systematic_indices
from kbfilter.embeddings.belief import Belief
from kbfilter.filters.points.particles import Particles
from kbfilter.filters.series.structural import StructuralFilter, steps_since_start
from kbfilter.models.examples import Examples
from kbfilter.models.lags import LagMotion

HORIZON, FORECASTS, ATOMS = 16, 120, 96
LESS, MORE = (0.85, 0.7), (1.15, 1.3)
TAIL = 0.025  # beyond this, a few atoms cannot place the truth
CALIBRATED = 0.913  # the mean square of a normal score that is clipped at that tail


def calibrated(atoms: Particles, lagged: Examples) -> Particles:
    """Step the motion's `carry_over` away from 1 while the forecasts are clearly off, and that brings them closer."""
    motion, best = atoms.motion, atoms
    assert isinstance(motion, LagMotion)
    if len(origins := _origins(lagged, HORIZON)) < HORIZON:
        return atoms
    excess = _excess(atoms, lagged, origins)
    for carry_over in LESS if excess.mean() < 0 else MORE:
        if abs(excess.mean()) < standard_error(excess):
            break
        option = replace(atoms, motion=replace(motion, carry_over=carry_over))
        found = _excess(option, lagged, origins)
        if abs(found.mean()) > abs(excess.mean()) - 0.01:
            break
        best, excess = option, found
    return best


def lag_share(atoms: Particles, lagged: Examples, structural: StructuralFilter) -> float:
    """The share in a mix with the structural filter that gives the least CRPS, with every horizon counting alike.

    For draws X from one, Z from the other and the truth y, the CRPS of the mix is quadratic in the share, with
    terms E|X − y|, E|X − X'|, E|X − Z| and so on. A small share of draws that run wild costs little CRPS, but
    ruins the mean and the variance. So a share must also match 0 or beat it by the score of Dawid and Sebastiani.
    """
    horizons = (horizon for horizon in (HORIZON, HORIZON // 4, 1) if len(_origins(lagged, horizon)) >= HORIZON)
    if not (horizon := next(horizons, 0)):
        return 0.0
    origins, rows, size = _origins(lagged, horizon), lagged.rows, lagged.space.size
    # Until a run has shown its seasons, the structural filter's forecasts say little of its later ones.
    ages = steps_since_start(rows.elapsed)[origins]
    origins = origins[ages >= min(max(structural.periods, default=0), np.median(ages))]
    own = _errors(atoms, lagged, origins, horizon)
    other, state = np.empty(own.shape), structural.start(None)
    for k, (first, end) in enumerate(pairwise([0, *(origins + 1)])):
        state, ahead = structural.passes(state, rows[first:end])[1], rows[end : end + horizon]
        points = structural.run(state, replace(ahead, observations=np.nan * ahead.observations))[0].cloud.atoms()[0]
        other[k] = points[..., scattered(points.shape[2], ATOMS)] - lagged.states[end : end + horizon, :size, None]
    within = _distance(own)
    without = _distance(other)
    between = 2 * _distance(np.concatenate([own, other], 3)) - (within + without) / 2
    shares = np.arange(11)[:, None, None] / 10
    losses = shares * abs(own).mean((0, 3)) + (1 - shares) * abs(other).mean((0, 3))
    losses -= (shares**2 * within + (1 - shares) ** 2 * without) / 2 + shares * (1 - shares) * between
    moments = np.array([_dawid_sebastiani(own, other, share) for share in shares.flat])
    totals = np.where(moments <= moments[0], np.log(losses.clip(1e-30)).mean((1, 2)), np.inf)
    return float(shares.flat[totals.argmin()])


def _dawid_sebastiani(own: Array, other: Array, share: float) -> float:
    """The mean of log σ² + (μ − y)² / σ², for a mix with that `share` of the `own` errors."""
    bias = share * own.mean(3) + (1 - share) * other.mean(3)
    variance = share * (own**2).mean(3) + (1 - share) * (other**2).mean(3) - bias**2 + 1e-20
    return float((np.log(variance) + bias**2 / variance).mean())


def _distance(draws: Array) -> Array:
    """E|X − X'| (step, coordinate) over the origins and all pairs of atoms: 2 Σ (2i − n − 1) x₍ᵢ₎ / n², in order."""
    count = draws.shape[3]
    weights = 2 * (2 * np.arange(1, count + 1) - count - 1) / count**2
    return np.asarray((np.sort(draws, 3) @ weights).mean(0))


def _origins(lagged: Examples, horizon: int) -> Array:
    """Some rows that are known, with their lags, as are the `horizon` rows after them."""
    later = lagged.arrivals
    ends = later[horizon - 1 :]
    origins = ends[ends - later[: len(ends)] == horizon - 1] - horizon
    return np.asarray(origins[evenly(len(origins), min(FORECASTS, len(origins) // 4))])


def _excess(atoms: Particles, lagged: Examples, origins: Array) -> Array:
    """For the forecast from each origin, how much further out the truth lies than it should. Below 0 is too wide."""
    below = (_errors(atoms, lagged, origins, HORIZON) < 0).mean(3)
    return np.asarray((ndtri(below[:, 1:].clip(TAIL, 1 - TAIL)) ** 2).mean((1, 2)) - CALIBRATED)


def _errors(atoms: Particles, lagged: Examples, origins: Array, horizon: int) -> Array:
    """Equally weighted draws (origin, step, coordinate, atom) less the truth, each by a motion that has not seen it."""
    rows, space, folds = lagged.rows, lagged.space, lagged.folds
    held_out = {fold: replace(atoms, count=ATOMS).without(fold) for fold in np.unique(folds[origins])}
    errors = np.empty((len(origins), horizon, space.size, ATOMS))
    for origin, own in zip(origins.tolist(), errors, strict=True):
        transition = held_out[folds[origin]]
        belief = transition.start(Belief.even(lagged.states[origin, :, None]))
        for ahead, row in enumerate(range(origin + 1, origin + 1 + horizon)):
            belief = transition.predict(belief, rows.controls[row], rows.elapsed[row], row)
            points = belief.points[: space.size, systematic_indices(belief.weights, ATOMS)]
            own[ahead] = space.difference(points.T, lagged.states[row, : space.size]).T
    return errors
