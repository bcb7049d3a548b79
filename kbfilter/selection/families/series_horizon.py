"""Make a series' forecasts as wide as their errors are, many steps ahead and on held-out rows."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import Array, evenly
from kbfilter.embeddings.belief import Belief
from kbfilter.filters.points.particles import Particles
from kbfilter.models.examples import Examples
from kbfilter.models.lags import LagMotion
from kbfilter.selection.stacking import standard_error

HORIZON, FORECASTS, ATOMS = 16, 120, 96
LESS, MORE = (0.85, 0.7), (1.15, 1.3)
TAIL = 0.025  # beyond this, a few atoms cannot place the truth
CALIBRATED = 0.913  # the mean square of a normal score that is clipped at that tail


def calibrated(atoms: Particles, lagged: Examples) -> Particles:
    """Step the motion's `carry_over` away from 1 while the forecasts are clearly off, and that brings them closer."""
    motion, best = atoms.motion, atoms
    assert isinstance(motion, LagMotion)
    later = lagged.arrivals
    origins = later[: -HORIZON + 1][later[HORIZON - 1 :] - later[: -HORIZON + 1] == HORIZON - 1] - 1
    if len(origins) < 4 * HORIZON:
        return atoms
    origins = origins[evenly(len(origins), min(FORECASTS, len(origins) // 4))]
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


def _excess(atoms: Particles, lagged: Examples, origins: Array) -> Array:
    """For the forecast from each origin, how much further out the truth lies than it should. Below 0 is too wide."""
    rows, space, folds = lagged.rows, lagged.space, lagged.folds
    held_out = {fold: replace(atoms, count=ATOMS).without(fold) for fold in np.unique(folds[origins])}
    below = np.empty((len(origins), HORIZON, space.size))
    for origin, places in zip(origins.tolist(), below, strict=True):
        transition = held_out[folds[origin]]
        belief = transition.start(Belief.even(lagged.states[origin, :, None]))
        for ahead, row in enumerate(range(origin + 1, origin + 1 + HORIZON)):
            belief = transition.predict(belief, rows.controls[row], rows.elapsed[row], row)
            gaps = space.difference(belief.points[: space.size].T, lagged.states[row, : space.size])
            places[ahead] = belief.weights @ (gaps < 0)
    return np.asarray((ndtri(below[:, 1:].clip(TAIL, 1 - TAIL)) ** 2).mean((1, 2)) - CALIBRATED)
