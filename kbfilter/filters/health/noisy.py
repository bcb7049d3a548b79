"""A channel's noise has grown when its readings have become rougher than their motion explains.

Follow the variance of the second difference (y_t − 2 y_{t−k} + y_{t−2k}) / √6 at a fine lag, k = 1, and a coarse one,
k = 6, as an Allan variance does. White noise adds the same to both. A random walk adds six times as much to the coarse
one, and smooth motion far more, so faster motion is not taken for noise.
"""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.filters.health.frozen import last_digit

LAG = 6
RATE, GAIN = 0.02, 0.045  # of a plain and of a clipped variance that remember about 50 readings
CLIP, CLIPPED_MEAN = 2.0, 0.742  # E min(z², 2) for a standard normal z; wild readings barely move a clipped variance
COARSE_CLIP = 20.0  # it must rise the sooner, lest a burst of motion pass for noise
CALM_SHARE, STREAK = 0.1, 9
SQUARE_MEDIAN = 0.455  # of z²
ROUGH = 0.4  # the fine variance over the coarse, of a signal that cannot be told from noise
MOST_LEAK = 0.7  # a random walk's 1 / LAG, and room for chance
LEAST_GROWTH = 2.5
LEAST_READINGS = 100
FINE, COARSE, IS_NOISY, AGE, COUNT, LOUD, CALM, RECENT = range(8)  # columns of the state; the recent readings come last


@stored("noise-check")
@dataclass(frozen=True)
class NoiseCheck:
    usual: Array  # (channel, 2) the fine and the coarse variance in training
    leaks: Array  # (channel,) the share of the coarse variance's growth that motion may add to the fine one
    limits: Array  # (channel,) on the growth of the fine variance, as a factor
    gaps: Array  # (channel,) the longest time between readings that are still compared; 0 where it is not watched
    angles: Array  # (channel,)

    @classmethod
    def fit(cls, readings: Array, elapsed: Array, signals: Array, angles: Array, is_watched: Array) -> "NoiseCheck":
        """`signals` is the part of the `readings` (row, channel) that the states and controls explain."""
        size, times = len(angles), np.cumsum(np.minimum(elapsed, 1e6))
        usual, gaps = np.ones((size, 2)), np.zeros(size)
        for channel in np.flatnonzero(is_watched):
            rows = np.flatnonzero(np.isfinite(readings[:, channel]))
            rows = rows[np.diff(readings[rows, channel], prepend=np.nan) != 0]
            waits = np.diff(times[rows])
            if (waits < 1e6).sum() < LEAST_READINGS:
                continue
            gap = 1.5 * np.quantile(waits[waits < 1e6], 0.9)
            spells = np.cumsum(np.r_[0, waits > gap])
            column = np.unwrap(readings[rows, channel]) if angles[channel] else readings[rows, channel]
            own, signal = _variances(column, spells), _variances(signals[rows, channel], spells)
            is_rough_signal = signal[0] > max(0.25 * own[0], ROUGH * signal[1])
            if np.isfinite(own).all() and not is_rough_signal:
                usual[channel], gaps[channel] = np.maximum(own, last_digit(column) ** 2 / 2), gap
        leaks = np.minimum(5 * usual[:, 0] / usual[:, 1], MOST_LEAK)
        unlimited = cls(usual, leaks, np.full(size, np.inf), gaps, angles)
        peaks = unlimited._follow(unlimited.start(), readings, elapsed)[1]
        # Noise that varied in training will vary more in a longer run.
        return cls(usual, leaks, np.maximum(peaks**1.75, LEAST_GROWTH), gaps, angles)

    def start(self) -> Array:
        return np.pad(self.usual, ((0, 0), (0, RECENT - 2 + 2 * LAG)))

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> Array:
        """The variance (row, channel) that each reading has gained. Moves `state` on in place."""
        return self._follow(state, readings, elapsed)[0]

    def _follow(self, state: Array, readings: Array, elapsed: Array) -> tuple[Array, Array]:
        extra, peaks = np.zeros(readings.shape), np.zeros(len(self.gaps))
        _follow(readings, elapsed, self.usual, self.leaks, self.limits, self.gaps, self.angles, state, extra, peaks)
        return extra, peaks


def _variances(column: Array, spells: Array) -> Array:
    """The fine and the coarse variance within unbroken spells of readings, or NaN if there are too few."""
    now = np.flatnonzero(spells[2 * LAG :] == spells[: -2 * LAG]) + 2 * LAG
    squares = np.array([(column[now] - 2 * column[now - lag] + column[now - 2 * lag]) ** 2 / 6 for lag in (1, LAG)])
    squares = squares[:, np.isfinite(squares).all(0)]
    return np.median(squares, 1) / SQUARE_MEDIAN if squares.shape[1] >= LEAST_READINGS / 2 else np.full(2, np.nan)


@compiled
def _learn(state: Array, reading: float, least_fine: float, least_coarse: float) -> None:
    """Move both variances towards one more reading's squared differences."""
    near = (reading - 2 * state[RECENT] + state[RECENT + 1]) ** 2 / 6
    far = (reading - 2 * state[RECENT + LAG - 1] + state[RECENT + 2 * LAG - 1]) ** 2 / 6
    state[LOUD] = (state[LOUD] + 1) * (near > CLIP * state[FINE])
    state[CALM] = (state[CALM] + 1) * (near < CALM_SHARE * state[FINE])
    # A streak means that the noise has changed at a stroke, which a clipped average would take long to follow.
    stride = 1.3 if state[LOUD] >= STREAK else 0.5 if state[CALM] >= STREAK else 1.0
    fine = state[FINE] + GAIN * (min(near, CLIP * state[FINE]) - CLIPPED_MEAN * state[FINE])
    coarse = state[COARSE] + RATE * (min(far, COARSE_CLIP * state[COARSE]) - state[COARSE])
    state[FINE] = max(fine * stride, least_fine)
    state[COARSE] = max(coarse * (min(stride, 1.0) if far < CALM_SHARE * coarse else 1.0), least_coarse)


@compiled
def _follow(
    readings: Array, elapsed: Array, usual: Array, leaks: Array, limits: Array, gaps: Array, angles: Array,
    states: Array, extra: Array, peaks: Array,
) -> None:  # fmt: skip
    for channel in range(readings.shape[1]):
        if not gaps[channel]:
            continue
        state, fine, coarse = states[channel], usual[channel, 0], usual[channel, 1]
        for row in range(readings.shape[0]):
            if elapsed[row] == np.inf:
                state[FINE], state[COARSE], state[IS_NOISY] = fine, coarse, 0.0
                state[LOUD] = state[CALM] = 0.0
            state[AGE] += elapsed[row]
            reading = readings[row, channel]
            if reading != reading:
                continue
            if angles[channel]:
                reading -= 2 * np.pi * np.rint((reading - state[RECENT]) / (2 * np.pi))
            if reading != state[RECENT]:  # a held value is no new reading
                state[COUNT] = state[COUNT] + 1 if state[AGE] <= gaps[channel] else 1.0
                if state[COUNT] > 2 * LAG:
                    _learn(state, reading, fine, coarse)
                    growth, leaked = state[FINE] / fine, leaks[channel] * (state[COARSE] - coarse) / fine
                    peaks[channel] = max(peaks[channel], growth - leaked / 2)
                    if state[IS_NOISY]:  # it takes less to stay suspect than to become so
                        state[IS_NOISY] = growth - leaked / 2 > np.sqrt(limits[channel])
                    else:
                        state[IS_NOISY] = growth - leaked > limits[channel]
                for older in range(len(state) - 1, RECENT, -1):
                    state[older] = state[older - 1]
                state[RECENT], state[AGE] = reading, 0.0
            extra[row, channel] = state[IS_NOISY] * (state[FINE] - fine)
