"""Occasional truth: what a known state does to point atoms, and what it tells of the sensors' present offsets."""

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

# Rival accounts of an offset, in variances of the noise: how large it is at first, and how much it wanders in a step.
ACCOUNTS = np.array([[0, 0], [1, 1e-5], [10, 1e-4], [10, 3e-3], [300, 1e-2]])
FIRST_CHANCES = np.array([0.7, 0.1, 0.1, 0.05, 0.05])
RETHINK = 0.01  # the chance, at each known state, that another account has begun to hold
FREEDOM = 6  # of the Student's t that lets one wild reading pass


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


@stored("offsets")
@dataclass(frozen=True)
class Offsets:
    """Each channel's offset, followed by a bank of scalar Kalman filters that read its error at known states.

    One of them holds that there is no offset, so readings stay untouched until the evidence is against that.
    """

    angles: Array  # (channel,)
    is_free: Array  # (channel,) whether it can have an offset, which a count cannot
    bank: Array | None = None  # (3, account, channel): chances, means, and variances in those of the noise
    awaited: Array | None = None  # (2, channel) the reading that the last known state calls for, and its variance
    waited: float = 0.0  # steps since that state

    @classmethod
    def none(cls, space: Space) -> "Offsets":
        return cls(space.angles, space.angles | (space.centre != 0) | (space.scale != 1))

    @property
    def present(self) -> Array:
        """(channel,) in standard units."""
        if self.bank is None:
            return np.zeros(len(self.angles))
        chances, means, _ = self.bank
        return np.asarray((chances * means).sum(0) * (chances[0] < 0.5))

    def run(self, rows: Rows, sensing: Filter[Any], states: Array, space: Space) -> tuple[Rows, "Offsets"]:
        """The rows less their offsets. A reading is compared with a known state that came less than a step before."""
        if rows.known is None and self.bank is None:
            return rows, self
        offsets, shifts = self, np.empty(rows.observations.shape)
        present, waited, is_known = self.present, self.waited, rows.is_known
        for t, elapsed in enumerate(np.minimum(rows.elapsed, 1e4).tolist()):
            waited += elapsed
            if is_known[t]:
                offsets, waited = offsets._awaiting(rows[t : t + 1], waited, sensing, states, space), 0.0
            if offsets.awaited is not None and waited < 0.999:
                offsets = offsets._compared(rows.observations[t])
                present = offsets.present
            shifts[t] = present
        return replace(rows, observations=rows.observations - shifts), replace(offsets, waited=waited)

    def _awaiting(self, row: Rows, waited: float, sensing: Filter[Any], states: Array, space: Space) -> "Offsets":
        assert row.known is not None
        belief = given_only(row.known[0], states, space)
        centre, variance = expected_readings(sensing, belief, row, self.angles)
        is_told = self.is_free & (variance > 0)
        if np.isnan(row.known).any():  # a channel that follows the unknown coordinates would seem to be off
            whole = given_only(belief.points[:, belief.weights.argmax()].astype(float), states, space)
            is_told &= variance < 1.5 * expected_readings(sensing, whole, row, self.angles)[1]
        if self.bank is None:
            first = np.array([FIRST_CHANCES, 0 * FIRST_CHANCES, ACCOUNTS[:, 0]])
            bank = np.repeat(first[..., None], len(centre), 2)
        else:
            bank = self.bank.copy()
            bank[2] += waited * ACCOUNTS[:, 1:]
        return replace(self, bank=bank, awaited=np.where(is_told, [centre, variance], np.nan))

    def _compared(self, reading: Array) -> "Offsets":
        assert self.bank is not None and self.awaited is not None
        bank, awaited = self.bank.copy(), self.awaited.copy()
        seen = np.isfinite(reading + awaited[0])
        (chances, means, variances), (centre, noise) = bank[..., seen], awaited[:, seen]
        misses = wrap_where(self.angles[seen], reading[seen] - centre - means)
        squares = misses**2 / (noise * (1 + variances))
        chances = (1 - RETHINK) * chances + RETHINK * FIRST_CHANCES[:, None]
        chances *= (1 + squares / FREEDOM) ** (-(FREEDOM + 1) / 2) / np.sqrt(1 + variances)
        gains = variances / (variances + np.maximum(1, squares / 9))
        bank[..., seen] = chances / chances.sum(0), means + gains * misses, (1 - gains) * variances
        awaited[:, seen] = np.nan
        return replace(self, bank=bank, awaited=awaited)
