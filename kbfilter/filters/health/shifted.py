"""A channel has shifted when it alone keeps disagreeing with what the other channels predict for it.

This is fault isolation in the parity space (Chow and Willsky 1984). With P the precision of the readings when the state
may be nearly anywhere, z = P (y − mean) hardly feels the state, and a shift of b in channel c adds b P[:, c] to it.
The prediction is linear, so it is believed only among the readings that training saw. A row costs channels².
"""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored

RATE = 0.06
VAGUE = 100.0  # the state's variance, in training variances
MARGIN = 2.0  # times the greatest disagreement on held-out rows
FOLDS = 3
WILD = 4.0  # spreads
SWEEPS, SETTLED = 12, 0.05
MOST_UNPREDICTED = 0.9  # of a channel's variance; the others have nothing to say about one that has more
MOST_CHANNELS = 64
LEAST_ROWS = 200
CONFUSABLE = 0.85  # two channels whose disagreements correlate more than this cannot be told apart


@stored("shift-check")
@dataclass(frozen=True)
class ShiftCheck:
    channels: Array  # those that are compared
    ranges: Array  # (3, compared): their least, mean and greatest training readings
    scales: Array  # (compared,) the spread of each one's error of prediction, 1 / √P[c, c]
    coupling: Array  # (compared, compared) P, scaled to a unit diagonal
    limits: Array  # (compared,) on the running average of the errors, in those spreads
    can_blame: Array  # (compared,)

    @classmethod
    def fit(cls, readings: Array, signals: Array, is_watched: Array) -> "ShiftCheck | None":
        """`signals` is the part of the `readings` that the states explain. None if no culprit could be named."""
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
        check = cls._unlimited(channels, readings, signals)
        return replace(check, limits=MARGIN * peaks) if check.can_blame.any() else None

    @classmethod
    def _unlimited(cls, channels: Array, readings: Array, signals: Array) -> "ShiftCheck":
        readings, signals = readings[:, channels], signals[:, channels]
        errors = readings - signals
        noise = np.cov((np.nan_to_num(errors) / np.sqrt(np.isfinite(errors).mean(0))).T)
        precision = np.linalg.inv(noise + np.diag(0.01 * noise.diagonal() + 1e-8) + VAGUE * np.cov(signals.T))
        scales = precision.diagonal() ** -0.5
        coupling = precision * np.outer(scales, scales)
        is_distinct = abs(coupling - np.eye(len(channels))).max(0) < CONFUSABLE
        can_blame = is_distinct & (scales**2 < MOST_UNPREDICTED * np.nanvar(readings, axis=0))
        ranges = np.array([np.nanmin(readings, 0), signals.mean(0), np.nanmax(readings, 0)])
        return cls(channels, ranges, scales, coupling, np.full(len(channels), np.inf), can_blame)

    def start(self) -> Array:
        """Each channel's average error, and last the culprit's position, or −1."""
        return np.append(np.zeros(len(self.channels)), -1.0)

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> Array:
        """Which `readings` (row, channel) are shifted. Moves `state` on in place."""
        return self._follow(state, readings, elapsed)[0]

    def _follow(self, state: Array, readings: Array, elapsed: Array) -> tuple[Array, Array]:
        is_shifted, scratch = np.zeros(readings.shape, bool), np.zeros((3, len(self.channels)))
        model = self.channels, self.ranges, self.scales, self.coupling, self.limits, self.can_blame
        _isolate(readings, elapsed, *model, state, scratch, is_shifted)
        return is_shifted, scratch[2]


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
            if np.isnan(row[channels[k]]):
                centred[k] -= error
                change = max(change, abs(error))
        if change < SETTLED:
            return True
    return False


@compiled
def _isolate(
    readings: Array, elapsed: Array, channels: Array, ranges: Array, scales: Array, coupling: Array, limits: Array,
    can_blame: Array, state: Array, scratch: Array, shifted: Array,
) -> None:  # fmt: skip
    size, centred, errors, peaks = len(channels), scratch[0], scratch[1], scratch[2]
    for row in range(readings.shape[0]):
        if elapsed[row] == np.inf:
            for k in range(size):
                state[k] = 0.0
            state[size] = -1.0
        missing = 0
        for k in range(size):
            reading = readings[row, channels[k]]
            missing += reading != reading
            centred[k] = (reading - ranges[1, k]) / scales[k] if reading == reading else 0.0
        if 2 * missing < size and _disagree(readings[row], channels, coupling, centred, errors):
            worst = culprit = 0
            for k in range(size):
                worst = k if abs(errors[k]) > abs(errors[worst]) else worst
            # One wild row must not raise the alarm, and a row in a new place says nothing.
            weight = min(1.0, WILD / abs(errors[worst]))
            for k in range(size):
                mended = ranges[1, k] + scales[k] * (centred[k] - (k == worst) * errors[k])
                weight *= ranges[0, k] <= mended <= ranges[2, k]
            for k in range(size):
                state[k] += RATE * (weight * errors[k] - state[k])
                peaks[k] = max(peaks[k], abs(state[k]))
                culprit = k if abs(state[k]) > abs(state[culprit]) else culprit
            # It takes less to stay suspect than to become so.
            is_guilty = can_blame[culprit] and abs(state[culprit]) > limits[culprit] / (1 + (culprit == state[size]))
            for k in range(size):
                is_guilty &= abs(state[k] - coupling[k, culprit] * state[culprit]) < limits[k] / MARGIN
            state[size] = culprit if is_guilty else -1
        if state[size] >= 0:
            shifted[row, channels[int(state[size])]] = True
