"""Readings that have become rougher have gained noise, or follow a livelier state.

Each channel has a hidden Markov mode, and each mode is an autoregression on the steps d_t = y_t − y_{t−1}:

- *Sound:* with the covariance C that successive steps had in training.
- *Noisy,* at each of many levels r: with C + r D, where D is the covariance of the steps of unit white noise.
- *Lively,* at each of the same sizes: with coefficients that adapt by normalised least mean squares.

The forward algorithm gives the modes' probabilities (Rabiner 1989). A lively mode can mimic a noisy one, but pays for
its freedom. So white noise is put down to the sensor, and faster motion or a vibration to the state.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.filters.faults.stuck import last_digit

ORDER = 4
LEVELS = np.r_[0, 2.0 ** np.arange(-1, 18)]  # r, in variances of the sound mode's innovation; the first is that mode
MODES = len(LEVELS)
WHITE_STEPS = 2 * np.eye(ORDER + 1) - np.eye(ORDER + 1, k=1) - np.eye(ORDER + 1, k=-1)  # D
ONSET, RECOVERY, DRIFT = 1e-7, 1e-4, 1e-3  # chances at a reading: of a mode of another kind, the sound one, a new level
ADAPTATION = 0.1
FREEDOM_PRICE = 0.97  # of a lively mode's likelihood
CLIP, CLIP_RATE = 4.0, 0.05  # steps are clipped at so many running deviations, so that one glitch is no change of mode
LEAST_STEPS = 50

# The columns of a channel's state, which starts as zeros.
LAST, WAIT, COUNT, EXCESS, STEPS = range(5)  # EXCESS is the steps' running variance, less that in training
ADAPTED = STEPS + ORDER  # the lively coefficients, less the sound ones
NOISY = ADAPTED + ORDER  # the probability of each level; the first stays 0
LIVELY = NOISY + MODES
WIDTH = LIVELY + MODES


@stored("noise-model")
@dataclass(frozen=True)
class NoiseModel:
    covariances: Array  # (channel, ORDER + 1, ORDER + 1) C, with the latest step first
    blames: Array  # (channel, level) the probability that white noise of that level is the sensor's
    gaps: Array  # (channel,) the longest time between readings that still make a step; 0 where it is not watched
    angles: Array  # (channel,)

    @classmethod
    def fit(cls, readings: Array, elapsed: Array, signals: Array, angles: Array, is_watched: Array) -> "NoiseModel":
        """`signals` is the part of the `readings` (row, channel) that the states and controls explain."""
        size = len(angles)
        times = np.cumsum(np.minimum(elapsed, 1e6))
        covariances = np.tile(WHITE_STEPS, (size, 1, 1))
        blames, gaps = np.zeros((size, 1)), np.zeros(size)
        for channel in np.flatnonzero(is_watched):
            rows = np.flatnonzero(np.isfinite(readings[:, channel]))
            rows = rows[np.diff(readings[rows, channel], prepend=np.nan) != 0]
            waits = np.diff(times[rows])
            if (waits < 1e6).sum() < 2 * LEAST_STEPS:
                continue
            gap = 1.5 * np.quantile(waits[waits < 1e6], 0.9)
            column = np.unwrap(readings[rows, channel]) if angles[channel] else readings[rows, channel]
            own = _step_covariance(column, waits <= gap)
            if np.isfinite(own).all():
                covariances[channel] = own + (last_digit(column) ** 2 / 12 + 1e-6 * own[0, 0]) * WHITE_STEPS
                blames[channel] = _blame(own, _step_covariance(signals[rows, channel], waits <= gap))
                gaps[channel] = gap
        model = cls(covariances, np.ones((size, MODES)) * (LEVELS > 0), gaps, angles)
        chances, variances = model(model.start(), readings, elapsed)
        # A level that training reached is ordinary, and noise that varied there will vary more in a longer run.
        peaks = 1 + (variances * (chances > 0.5)).max(0) / model.usual
        return replace(model, blames=blames * (1.6 * peaks[:, None] ** 1.5 <= 1 + LEVELS))

    def start(self) -> Array:
        return np.zeros((len(self.gaps), WIDTH))

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> tuple[Array, Array]:
        """The probability (row, channel) that a sensor has gained noise, and its variance if so. Moves `state` on."""
        chances, variances = np.zeros(readings.shape), np.zeros(readings.shape)
        model = self.covariances, *self._autoregressions, self.blames, self.gaps, self.angles
        _follow_modes(readings, elapsed, *model, state, chances, variances)
        return chances, variances

    @cached_property
    def usual(self) -> Array:
        """(channel,) the variance of the sound mode's innovation."""
        return np.asarray(1 / np.linalg.inv(self.covariances)[:, 0, 0])

    @cached_property
    def white(self) -> Array:
        """(channel,) the most white noise that the steps leave room for: a sixth of their differences' variance."""
        return np.asarray((self.covariances[:, 0, 0] - self.covariances[:, 0, 1]) / 3)

    @cached_property
    def _autoregressions(self) -> tuple[Array, Array]:
        """Each level's coefficients (channel, level, lag) and innovation's sd, from the first row of its precision."""
        noises = np.multiply.outer(np.outer(self.usual, LEVELS), WHITE_STEPS)
        precisions = np.linalg.inv(self.covariances[:, None] + noises)[:, :, 0]
        return plain(-precisions[..., 1:] / precisions[..., :1]), plain(precisions[..., 0] ** -0.5)


def _step_covariance(column: Array, is_step: Array) -> Array:
    """Of ORDER + 1 successive steps, with the largest clipped. It is NaN if there are too few."""
    windows = sliding_window_view(np.where(is_step, np.diff(column), np.nan), ORDER + 1)[:, ::-1]
    windows = windows[np.isfinite(windows).all(1)]
    if len(windows) < LEAST_STEPS:
        return np.full(WHITE_STEPS.shape, np.nan)
    largest = np.quantile(abs(windows[:, 0]), 0.99)
    windows = windows.clip(-largest, largest)
    return np.asarray(windows.T @ windows / len(windows))


def _blame(own: Array, signal: Array) -> float:
    """Where the signal is itself white and much of the reading, more white noise may well be more signal."""
    if not signal[0, 0] > 0:
        return 1.0
    whiteness = np.clip(-2 * signal[0, 1] / signal[0, 0], 0, 1)
    return float(1 - whiteness**2 * min(signal[0, 0] / own[0, 0], 1))


@compiled
def _likelihood(innovation: float, deviation: float) -> float:
    """Student's t with 7 degrees of freedom and this standard `deviation`, up to a constant."""
    return 1 / (deviation * (1 + (innovation / deviation) ** 2 / 5) ** 4)


@compiled
def _forward(state: Array, step: float, coefficients: Array, deviations: Array) -> None:
    """One step of the forward algorithm, and of the lively modes' adaptation."""
    noisy, lively, power = 0.0, 0.0, 0.0
    for level in range(MODES):
        noisy += state[NOISY + level]
        lively += state[LIVELY + level]
    sound_innovation, lively_innovation = step, step
    for lag in range(ORDER):
        sound_innovation -= coefficients[0, lag] * state[STEPS + lag]
        lively_innovation -= (coefficients[0, lag] + state[ADAPTED + lag]) * state[STEPS + lag]
        power += state[STEPS + lag] ** 2
    total = (max(1 - noisy - lively, 0.0) + RECOVERY) * _likelihood(sound_innovation, deviations[0])
    for level in range(MODES):
        innovation = step
        for lag in range(ORDER):
            innovation -= coefficients[level, lag] * state[STEPS + lag]
        state[NOISY + level] += (ONSET + DRIFT * noisy) / MODES
        state[NOISY + level] *= _likelihood(innovation, deviations[level]) * (level > 0)
        state[LIVELY + level] += (ONSET + DRIFT * lively) / MODES
        state[LIVELY + level] *= _likelihood(lively_innovation, deviations[level]) * FREEDOM_PRICE
        total += state[NOISY + level] + state[LIVELY + level]
    for mode in range(NOISY, WIDTH):
        state[mode] /= total
    for lag in range(ORDER):
        state[ADAPTED + lag] += ADAPTATION * lively_innovation * state[STEPS + lag] / (power + step**2 + 1e-300)


@compiled
def _take(state: Array, step: float, usual: float, coefficients: Array, deviations: Array) -> None:
    """One more `step`, whose variance in training was `usual`."""
    largest = CLIP * math.sqrt(usual + max(state[EXCESS], 0.0))
    step = min(max(step, -largest), largest)
    state[EXCESS] += CLIP_RATE * (step**2 - usual - state[EXCESS])
    if state[COUNT] > ORDER:
        _forward(state, step, coefficients, deviations)
    for lag in range(ORDER - 1, 0, -1):
        state[STEPS + lag] = state[STEPS + lag - 1]
    state[STEPS] = step


@compiled
def _follow_modes(
    readings: Array, elapsed: Array, covariances: Array, coefficients: Array, deviations: Array, blames: Array,
    gaps: Array, angles: Array, states: Array, chances: Array, variances: Array,
) -> None:  # fmt: skip
    for channel in range(readings.shape[1]):
        if not gaps[channel]:
            continue
        state = states[channel]
        for row in range(readings.shape[0]):
            if elapsed[row] == np.inf:
                for column in range(WIDTH):
                    state[column] = 0.0
            state[WAIT] += elapsed[row]
            reading = readings[row, channel]
            if not math.isnan(reading) and reading != state[LAST]:  # a held value is no new reading
                state[COUNT] *= state[WAIT] <= gaps[channel]
                step = reading - state[LAST]
                step -= angles[channel] * 2 * np.pi * np.rint(step / (2 * np.pi))
                if state[COUNT]:
                    _take(state, step, covariances[channel, 0, 0], coefficients[channel], deviations[channel])
                state[COUNT] += 1
                state[LAST] = reading
                state[WAIT] = 0.0
            chance, level_sum = 0.0, 0.0
            for level in range(MODES):
                chance += blames[channel, level] * state[NOISY + level]
                level_sum += blames[channel, level] * state[NOISY + level] * LEVELS[level]
            chances[row, channel] = chance
            variances[row, channel] = deviations[channel, 0] ** 2 * level_sum / (chance + 1e-300)
