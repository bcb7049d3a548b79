"""A reading that disagrees with a known state shows an offset, or else a glitch or a mistyped state.

Each channel has a bank of scalar Kalman filters, one for each account of its offset, which read its error at known
states (multiple-model estimation; Magill 1965). The first account holds that there is none. Under each, an error may
also be a blunder that says nothing of the offset. So one large error leaves the question open, and two settle it.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space, wrap_where
from kbfilter.filters.known import expected_readings, given_only
from kbfilter.filters.protocol import Filter

# In variances of the noise: how large the offset is at first, and how much it wanders in a step.
ACCOUNTS = np.array([[0, 0], [1, 1e-5], [10, 1e-4], [10, 3e-3], [300, 1e-2]])
FIRST_CHANCES = np.array([0.92, 0.06, 0.01, 0.006, 0.004])
RETHINK = 0.01  # the chance, at each known state, that another account has begun to hold
FREEDOM = 6  # of the noise, which is Student's t
BLUNDER, BLUNDER_SCALE = 0.1, 10.0  # the chance of one, and the scale of its Cauchy density in deviations of the noise
DISTINCT = 2.0  # deviations of the noise; a smaller offset gives nearly the same posterior as none


class Estimated(NamedTuple):
    """Each is (channel,) or (row, channel)."""

    chances: Array  # that there is an offset
    sizes: Array  # if there is, in standard units


@stored("offsets")
@dataclass(frozen=True)
class Offsets:
    angles: Array  # (channel,)
    is_free: Array  # (channel,) whether it can have an offset, which a count cannot
    bank: Array | None = None  # (3, account, channel): chances, means, and variances in those of the noise
    awaited: Array | None = None  # (2, channel) the reading that the last known state calls for, and its variance
    waited: float = 0.0  # steps since that state
    noises: Array | None = None  # (channel,) the latest such variance that was compared

    @classmethod
    def none(cls, space: Space) -> "Offsets":
        return cls(space.angles, space.angles | (space.centre != 0) | (space.scale != 1))

    @property
    def present(self) -> Estimated:
        """The accounts as just two, none and one offset, with the same mean and mean square.

        An offset that is not distinct from none is settled at once, for the likelier of the two.
        """
        if self.bank is None:
            return Estimated(np.zeros(len(self.angles)), np.zeros(len(self.angles)))
        chances, means, _ = self.bank
        mean, mean_square = (chances * means).sum(0), (chances * means**2).sum(0)
        chance = mean**2 / (mean_square + 1e-300)
        size = mean / (chance + 1e-300)
        is_distinct = size**2 > DISTINCT**2 * (0 if self.noises is None else self.noises)
        return Estimated(np.where(is_distinct, chance, chance.round()), size)

    def run(
        self, rows: Rows, jumps: tuple[Array, Array], sensing: Filter[Any], states: Array, space: Space
    ) -> tuple[Estimated, "Offsets"]:
        """A reading is compared with a known state that came less than a step before.

        `jumps` has each reading's step from the one before (row, channel), and the usual size of such steps (channel,).
        """
        found = np.empty((2, *rows.observations.shape))
        offsets, present, waited, is_known = self, self.present, self.waited, rows.is_known
        for t, elapsed in enumerate(np.minimum(rows.elapsed, 1e4).tolist()):
            waited += elapsed
            if is_known[t]:
                offsets = offsets._awaiting(rows[t : t + 1], waited, sensing, states, space)
                waited = 0.0
            if offsets.awaited is not None and waited < 0.999:
                offsets = offsets._compared(rows.observations[t], jumps[0][t], jumps[1])
                present = offsets.present
            found[:, t] = present
        return Estimated(*found), replace(offsets, waited=waited)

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

    def _compared(self, reading: Array, jump: Array, usual_jump: Array) -> "Offsets":
        assert self.bank is not None and self.awaited is not None
        bank, awaited = self.bank.copy(), self.awaited.copy()
        seen = np.isfinite(reading + awaited[0])
        chances, means, variances = bank[..., seen]
        centre, noise = awaited[:, seen]
        innovations = wrap_where(self.angles[seen], reading[seen] - centre - means)
        scores = innovations / np.sqrt(noise)
        ordinary = (1 - BLUNDER) * stats.t.pdf(scores, FREEDOM, scale=np.sqrt(1 + variances))
        # A glitch, unlike an offset or a mistyped state, shows as a jump of the same size from the reading before.
        as_glitch, as_steady = (stats.t.pdf((jump[seen] - by) / usual_jump[seen], FREEDOM) for by in (innovations, 0))
        glitch_ratio = np.nan_to_num((as_glitch + 1e-30) / (as_steady + 1e-30), nan=1.0)
        blunder = BLUNDER * stats.cauchy.pdf(scores, scale=BLUNDER_SCALE) * (1 + glitch_ratio) / 2
        chances = ((1 - RETHINK) * chances + RETHINK * FIRST_CHANCES[:, None]) * (ordinary + blunder)
        gains = ordinary / (ordinary + blunder) * variances / (variances + 1)
        bank[..., seen] = chances / chances.sum(0), means + gains * innovations, (1 - gains) * variances
        noises = np.where(seen, awaited[1], 0 if self.noises is None else self.noises)
        awaited[:, seen] = np.nan
        return replace(self, bank=bank, awaited=awaited, noises=noises)
