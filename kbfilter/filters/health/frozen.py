"""A channel is frozen once it has repeated one value for longer than its training makes plausible."""

from dataclasses import dataclass

import numpy as np
from scipy.special import erf

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored

FALSE_ALARM = 1e-9  # a reading
MARGIN = 4  # times the longest run of repeats in training


@stored("frozen-check")
@dataclass(frozen=True)
class FrozenCheck:
    limits: Array  # (channel,) the most repeats that are believed
    piles: Array  # (channel, 3) values on which a healthy channel rests, such as zero or full scale; NaN for none

    @classmethod
    def fit(cls, readings: Array, is_watched: Array) -> "FrozenCheck":
        limits, piles = np.full(len(is_watched), np.inf), np.full((len(is_watched), 3), np.nan)
        for channel in np.flatnonzero(is_watched):
            column = readings[:, channel]
            limits[channel], piles[channel] = _plausible_repeats(column[np.isfinite(column)])
        return cls(limits, piles)

    def start(self) -> Array:
        """(channel, 2): the last reading, and how often it has been repeated."""
        return np.tile([np.nan, 0.0], (len(self.limits), 1))

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> Array:
        """Which `readings` (row, channel) are frozen. Moves `state` on in place."""
        is_frozen = np.zeros(readings.shape, bool)
        _count_repeats(readings, elapsed, self.limits, self.piles, state, is_frozen)
        return is_frozen


def last_digit(column: Array) -> float:
    """The step to which readings were rounded, which is tiny where they were not."""
    return float(np.median(np.diff(np.unique(column[np.isfinite(column)]))))


def _plausible_repeats(column: Array) -> tuple[float, Array]:
    values, counts = np.unique(column, return_counts=True)
    starts = np.r_[0, np.flatnonzero(np.diff(column)) + 1]
    levels, repeats = column[starts], np.diff(starts, append=len(column)) - 1
    places = np.array([0, counts.argmax(), len(values) - 1])
    piles, neighbours = values[places], np.maximum(np.r_[0, counts[:-1]], np.r_[counts[1:], 0])[places]
    is_pile = np.isin(piles, levels[repeats > 0]) & (counts[places] > np.array([1, 3, 1]) * neighbours)
    repeats = repeats[~np.isin(levels, piles[is_pile])]
    # Were the state to rest, only noise would move the last digit. Rounding itself looks like noise of digit² / 12.
    digit, steps = last_digit(column), np.diff(column)
    noise = max(-np.mean(steps[1:] * steps[:-1]) - digit**2 / 6, np.median(steps**2) / 1e3 - digit**2, 0.0)
    is_held = np.median(abs(np.diff(levels))) > 10 * digit
    at_rest = 0.0 if is_held else erf(digit / np.sqrt(8 * noise)) if noise else 1.0
    chance = max((repeats.sum() + 1) / (repeats.sum() + len(repeats) + 1), at_rest)
    by_chance = np.log(FALSE_ALARM) / np.log(chance) if chance < 0.9 or (is_held and chance < 1) else np.inf
    return max(by_chance, MARGIN * repeats.max(initial=0)), np.where(is_pile, piles, np.nan)


@compiled
def _count_repeats(readings: Array, elapsed: Array, limits: Array, piles: Array, state: Array, frozen: Array) -> None:
    for row in range(readings.shape[0]):
        for channel in range(readings.shape[1]):
            reading = readings[row, channel]
            if elapsed[row] == np.inf:
                state[channel, 0] = np.nan
            if reading == state[channel, 0]:
                state[channel, 1] += 1
                is_pile = reading == piles[channel, 0] or reading == piles[channel, 1] or reading == piles[channel, 2]
                frozen[row, channel] = state[channel, 1] > limits[channel] and not is_pile
            elif reading == reading:
                state[channel, 0], state[channel, 1] = reading, 0.0
