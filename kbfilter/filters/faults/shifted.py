"""A channel that alone keeps disagreeing with the others has shifted, or sees a move that they cannot.

This is fault isolation in the parity space (Chow and Willsky 1984). With P the precision of the readings when the state
may be nearly anywhere, z = P (y − mean) hardly feels the state, and a shift of b in channel c adds b P[:, c] to it.
While all is well, a running average m of z has the tails of Student's t, and under a shift it may be anything. So

    odds(channel c is off) = (m_c / limit_c) ** TAIL.

That is the sensor's fault only as far as the others vouch for the channel: a state that it alone sees explains it too.
The prediction is linear, so it is believed only among the readings that training saw. A row costs channels².
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored

RATE = 0.06
VAGUE = 100.0  # the state's variance, in training variances
MARGIN = 2.0  # the odds are even at so many times the greatest disagreement on held-out rows
TAIL = 8
FOLDS = 3
WILD = 4.0  # standard deviations
SWEEPS, SETTLED = 12, 0.05
MOST_CHANNELS = 64
LEAST_ROWS = 200
CONFUSABLE = 0.85  # two channels whose disagreements correlate more than this cannot be told apart


@stored("shift-model")
@dataclass(frozen=True)
class ShiftModel:
    channels: Array  # those that are compared
    ranges: Array  # (3, compared): their least, mean and greatest training readings
    scales: Array  # (compared,) the standard deviation of each one's error of prediction, 1 / √P[c, c]
    coupling: Array  # (compared, compared) P, scaled to a unit diagonal
    limits: Array  # (compared,) in those standard deviations
    blames: Array  # (compared,) the probability that a channel which is off is at fault

    @classmethod
    def fit(cls, readings: Array, signals: Array, is_watched: Array) -> "ShiftModel | None":
        """`signals` is the part of the `readings` that the states explain. None if no channel could be blamed."""
        channels = np.flatnonzero(is_watched & (np.isfinite(readings).mean(0) > 0.5))
        if not 3 <= len(channels) <= MOST_CHANNELS:
            return None
        is_known = np.isfinite(signals[:, channels]).all(1)
        readings, signals = readings[is_known], signals[is_known]
        if np.isfinite(readings[:, channels]).sum(0).min() < LEAST_ROWS:
            return None
        peaks = np.full(len(channels), 0.5)
        for fold in range(FOLDS):
            is_held = np.arange(len(readings)) * FOLDS // len(readings) == fold
            if np.isfinite(readings[~is_held][:, channels]).sum(0).min() < LEAST_ROWS / 4:
                return None
            trial = cls._unlimited(channels, readings[~is_held], signals[~is_held])
            peaks = np.maximum(peaks, trial._follow(trial.start(), readings[is_held], np.ones(is_held.sum()))[1])
        model = cls._unlimited(channels, readings, signals)
        return replace(model, limits=MARGIN * peaks) if model.blames.any() else None

    @classmethod
    def _unlimited(cls, channels: Array, readings: Array, signals: Array) -> "ShiftModel":
        readings, signals = readings[:, channels], signals[:, channels]
        errors = readings - signals
        noise = np.cov((np.nan_to_num(errors) / np.sqrt(np.isfinite(errors).mean(0))).T)
        noise += np.diag(0.01 * noise.diagonal() + 1e-8)
        precision = np.linalg.inv(noise + VAGUE * np.cov(signals.T))
        scales = precision.diagonal() ** -0.5
        coupling = precision * np.outer(scales, scales)
        # The others vouch for the share of a channel that they predict, as far as their error is noise and not state.
        predicted = (1 - scales**2 / np.nanvar(readings, axis=0)).clip(0)
        from_noise = (precision @ noise @ precision).diagonal() * scales**2
        is_distinct = abs(coupling - np.eye(len(channels))).max(0) < CONFUSABLE
        ranges = np.array([np.nanmin(readings, 0), signals.mean(0), np.nanmax(readings, 0)])
        limits = np.full(len(channels), np.inf)
        return cls(channels, ranges, scales, coupling, limits, is_distinct * predicted * from_noise)

    def start(self) -> Array:
        """(compared,) m."""
        return np.zeros(len(self.channels))

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> Array:
        """The probability (row, channel) that a channel has shifted. Moves `state` on in place."""
        return self._follow(state, readings, elapsed)[0]

    def _follow(self, state: Array, readings: Array, elapsed: Array) -> tuple[Array, Array]:
        """Also the greatest size that each average reached."""
        chances, scratch = np.zeros(readings.shape), np.zeros((3, len(self.channels)))
        model = self.channels, self.ranges, self.scales, self.coupling, self.limits, self.blames
        _isolate(readings, elapsed, *model, state, scratch, chances)
        return chances, scratch[2]


@compiled
def _disagree(row: Array, channels: Array, coupling: Array, centred: Array, errors: Array) -> bool:
    """Fill in each channel's error. A missing one takes what the others predict; false if that does not settle."""
    for _ in range(SWEEPS):
        change = 0.0
        for k in range(len(channels)):
            error = 0.0
            for j in range(len(channels)):
                error += coupling[k, j] * centred[j]
            errors[k] = error
            if math.isnan(row[channels[k]]):
                centred[k] -= error
                change = max(change, abs(error))
        if change < SETTLED:
            return True
    return False


@compiled
def _largest(values: Array) -> int:
    place = 0
    for k in range(len(values)):
        place = k if abs(values[k]) > abs(values[place]) else place
    return place


@compiled
def _isolate(
    readings: Array, elapsed: Array, channels: Array, ranges: Array, scales: Array, coupling: Array, limits: Array,
    blames: Array, averages: Array, scratch: Array, chances: Array,
) -> None:  # fmt: skip
    size = len(channels)
    centred, errors, peaks = scratch[0], scratch[1], scratch[2]
    for row in range(readings.shape[0]):
        missing = 0
        for k in range(size):
            averages[k] *= elapsed[row] < np.inf
            reading = readings[row, channels[k]]
            missing += math.isnan(reading)
            centred[k] = 0.0 if math.isnan(reading) else (reading - ranges[1, k]) / scales[k]
        if 2 * missing < size and _disagree(readings[row], channels, coupling, centred, errors):
            # One wild row says little, and a row in a new place nothing.
            worst = _largest(errors)
            weight = min(1.0, WILD / abs(errors[worst]))
            for k in range(size):
                mended = ranges[1, k] + scales[k] * (centred[k] - (k == worst) * errors[k])
                weight *= ranges[0, k] <= mended <= ranges[2, k]
            for k in range(size):
                averages[k] += RATE * (weight * errors[k] - averages[k])
                peaks[k] = max(peaks[k], abs(averages[k]))
        culprit = _largest(averages)
        odds = (averages[culprit] / limits[culprit]) ** TAIL
        chance = blames[culprit] * odds / (1 + odds)
        for k in range(size):  # its shift must also account for the others' disagreement
            chance /= 1 + (MARGIN * (averages[k] - coupling[k, culprit] * averages[culprit]) / limits[k]) ** TAIL
        chances[row, channels[culprit]] = chance
