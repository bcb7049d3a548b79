"""Occasional truth: what a known state does to point atoms, and what readings it calls for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array, effective_count
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.space import Space, wrap_where
from kbfilter.filters.protocol import Filter, Forecaster

EXACT = 1e-10  # the variance that a known coordinate keeps
SURVIVORS = 24  # effective atoms
WIDTHS = 0.05 * 2.0 ** np.arange(12)  # of the kernel, in spreads of the belief


@stored("pinned-belief")
@dataclass(slots=True)
class Pinned(Belief):
    """Point atoms that were just moved onto a known state."""


def pinned(belief: Belief, known: Array, space: Space) -> Pinned:
    """Condition point atoms on the coordinates of `known` that are not NaN.

    The narrowest kernel that leaves enough atoms picks the mode. Then the atoms move the rest of the way, taking their
    other coordinates along by regression, which for a Gaussian cloud is the Kalman update.
    """
    given = np.flatnonzero(np.isfinite(known))
    points, before = belief.points.astype(float), belief.weights.astype(float).clip(1e-30)
    gaps = wrap_where(space.angles[given, None], known[given, None] - points[given])
    variances = (gaps - (gaps @ before)[:, None]) ** 2 @ before + EXACT
    distances, enough = (gaps**2 / variances[:, None]).sum(0), min(SURVIVORS, effective_count(before) / 3)
    for width in WIDTHS:
        weights = before * np.exp(((distances.min() - distances) / (2 * width**2)).clip(-60))
        if effective_count(weights := weights / weights.sum()) >= enough:
            break
    angles = np.r_[space.angles, np.zeros(len(points) - space.size, bool)][:, None]
    centred = wrap_where(angles, points - points[:, [weights.argmax()]])
    centred -= (centred @ weights)[:, None]
    cross = (centred * weights) @ centred[given].T
    points += cross @ np.linalg.solve(cross[given] + np.diag(jump(gaps @ weights, cross[given].diagonal())), gaps)
    points[given] = known[given, None]
    points[: space.size] = space.fold(points[: space.size].T).T
    return Pinned(points.astype(belief.points.dtype), weights.astype(belief.weights.dtype), belief.kernel)


def jump(gaps: Array, variances: Array) -> Array:
    """Extra variance for a truth more than five spreads off, which says little about the other coordinates."""
    return np.asarray((gaps**2 / 25 - variances).clip(EXACT))


def given_only(known: Array, states: Array, space: Space) -> Belief:
    """What the training `states` (example, coordinate) suggest of the coordinates that are NaN in `known`."""
    if np.isfinite(known).all():
        return Belief(known[:, None], np.ones(1), covariances=EXACT * np.eye(len(known))[None])
    belief = Belief.even(states.T)
    if np.isfinite(known).any():
        belief = pinned(belief, known, space)
    return Belief(belief.points, belief.weights)


def expected_readings(sensing: Filter[Any] | None, state: Belief, row: Rows, angles: Array) -> tuple[Array, Array]:
    """The mean and the variance (channel,) of the readings at one `row`, if the state is as believed."""
    assert isinstance(sensing, Forecaster)
    empty = replace(row.blank(), controls=row.controls)
    draws = next(sensing.observe(sensing.start(state), empty, 0))
    centre = np.where(angles, np.angle(np.exp(1j * draws.points) @ draws.weights), draws.points @ draws.weights)
    return centre, wrap_where(angles[:, None], draws.points - centre[:, None]) ** 2 @ draws.weights
