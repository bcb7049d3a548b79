"""A reading that repeats for longer than chance explains is being held, by a stuck sensor or by a state at rest.

If an ordinary reading repeats with probability ρ and a held one always does, then after n repeats

    odds(held) = ONSET / ρⁿ.

The readings cannot say what holds it, so a stuck sensor gets half of that probability.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import erf

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored

ONSET = 1e-9  # the prior odds of a hold; they are low because real repeats come in runs
BLAME = 0.5  # the share of holds that are the sensor's fault
MARGIN = 4  # a hold is at even odds no sooner than at so many times the longest run of repeats in training
COARSE = 0.9  # a channel that repeats more often than this may do so for ever


@stored("stuck-model")
@dataclass(frozen=True)
class StuckModel:
    evidence: Array  # (channel,) −log ρ, which each repeat adds to the log odds
    piles: Array  # (channel, 3) values on which a sound channel rests, such as zero or full scale; NaN for none

    @classmethod
    def fit(cls, readings: Array, is_watched: Array) -> "StuckModel":
        evidence = np.zeros(len(is_watched))
        piles = np.full((len(is_watched), 3), np.nan)
        for channel in np.flatnonzero(is_watched):
            column = readings[np.isfinite(readings[:, channel]), channel]
            piles[channel] = _piles(column)
            evidence[channel] = _evidence_of_a_repeat(column, piles[channel])
        return cls(evidence, piles)

    def start(self) -> Array:
        """(channel, 2): the last reading, and how often it has been repeated."""
        return np.tile([np.nan, 0.0], (len(self.evidence), 1))

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> Array:
        """The probability (row, channel) that a channel is stuck. Moves `state` on in place."""
        chances = np.zeros(readings.shape)
        _follow_repeats(readings, elapsed, self.evidence, self.piles, state, chances)
        return chances


def last_digit(column: Array) -> float:
    """The step to which readings were rounded, which is tiny where they were not."""
    return float(np.median(np.diff(np.unique(column[np.isfinite(column)]))))


def _piles(column: Array) -> Array:
    """The least, commonest and greatest value, where it was repeated and is more common than its neighbours."""
    values, counts = np.unique(column, return_counts=True)
    places = np.array([0, counts.argmax(), len(values) - 1])
    neighbours = np.maximum(np.r_[0, counts[:-1]], np.r_[counts[1:], 0])[places]
    was_repeated = np.isin(values[places], column[1:][np.diff(column) == 0])
    return np.where(was_repeated & (counts[places] > np.array([1, 3, 1]) * neighbours), values[places], np.nan)


def _evidence_of_a_repeat(column: Array, piles: Array) -> float:
    """−log ρ, where ρ is the rate of repeats in training or, if higher, the rate that a state at rest would give."""
    starts = np.r_[0, np.flatnonzero(np.diff(column)) + 1]
    levels = column[starts]
    repeats = (np.diff(starts, append=len(column)) - 1)[~np.isin(levels, piles)]
    rate = (repeats.sum() + 1) / (repeats.sum() + len(repeats) + 1)
    digit = last_digit(column)
    if np.median(abs(np.diff(levels))) <= 10 * digit:  # it repeats by rounding, and not because it is logged too often
        # At rest, only noise would move the last digit. Rounding itself looks like noise of digit² / 12.
        steps = np.diff(column)
        noise = max(-np.mean(steps[1:] * steps[:-1]) - digit**2 / 6, np.median(steps**2) / 1e3 - digit**2, 0.0)
        rate = max(rate, erf(digit / np.sqrt(8 * noise)) if noise else 1.0)
        rate = rate if rate < COARSE else 1.0
    return float(min(-np.log(rate), -np.log(ONSET) / (MARGIN * repeats.max(initial=0) + 1e-9)))


@compiled
def _follow_repeats(
    readings: Array, elapsed: Array, evidence: Array, piles: Array, state: Array, chances: Array
) -> None:  # fmt: skip
    for row in range(readings.shape[0]):
        for channel in range(readings.shape[1]):
            reading = readings[row, channel]
            if elapsed[row] == np.inf:
                state[channel, 0] = np.nan
                state[channel, 1] = 0.0
            if reading == state[channel, 0]:
                pile = piles[channel]
                state[channel, 1] += reading != pile[0] and reading != pile[1] and reading != pile[2]
            elif not math.isnan(reading):
                state[channel, 0] = reading
                state[channel, 1] = 0.0
            if state[channel, 1]:
                chances[row, channel] = BLAME / (1 + math.exp(-state[channel, 1] * evidence[channel]) / ONSET)
