"""A channel has shifted when it alone keeps disagreeing with what the other channels predict for it.

This is fault isolation in the parity space (Chow and Willsky 1984). With P the precision of the readings when the state
may be nearly anywhere, z = P (y − mean) hardly feels the state, and a shift of b in channel c adds b P[:, c] to it.
The prediction is linear, so it is believed only among the readings that training saw. A row costs channels².
"""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.models.history import running_average

RATE = 0.06
VAGUE = 100.0  # the state's variance, in training variances
MARGIN = 2.0  # times the greatest disagreement on held-out rows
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
        complete = np.ix_(np.isfinite(signals[:, channels] + readings[:, channels]).all(1), channels)
        readings, signals = readings[complete], signals[complete]
        if len(readings) < LEAST_ROWS:
            return None
        peaks = np.full(len(channels), 0.5)
        for held in np.array_split(np.arange(len(readings)), 3):
            others = np.delete(readings, held, 0)
            scales, coupling = _precision(others, np.delete(signals, held, 0))
            errors = ((readings[held] - others.mean(0)) / scales) @ coupling
            peaks = np.maximum(peaks, abs(running_average(errors, RATE, np.zeros(len(channels)))).max(0))
        scales, coupling = _precision(readings, signals)
        can_blame = (scales**2 < 0.8 * readings.var(0)) & (abs(coupling - np.eye(len(scales))).max(0) < CONFUSABLE)
        ranges = np.array([readings.min(0), readings.mean(0), readings.max(0)])
        return cls(channels, ranges, scales, coupling, MARGIN * peaks, can_blame) if can_blame.any() else None

    def start(self) -> Array:
        """Each channel's average error, and last the culprit's position, or −1."""
        return np.append(np.zeros(len(self.channels)), -1.0)

    def __call__(self, state: Array, readings: Array, elapsed: Array) -> Array:
        """Which `readings` (row, channel) are shifted. Moves `state` on in place."""
        is_shifted = np.zeros(readings.shape, bool)
        model = self.channels, self.ranges, self.scales, self.coupling, self.limits, self.can_blame
        _isolate(readings, elapsed, *model, state, np.empty((2, len(self.channels))), is_shifted)
        return is_shifted


def _precision(readings: Array, signals: Array) -> tuple[Array, Array]:
    noise = np.cov((readings - signals).T)
    precision = np.linalg.inv(noise + np.diag(0.01 * noise.diagonal() + 1e-8) + VAGUE * np.cov(signals.T))
    scales = precision.diagonal() ** -0.5
    return scales, precision * np.outer(scales, scales)


@compiled
def _isolate(
    readings: Array, elapsed: Array, channels: Array, ranges: Array, scales: Array, coupling: Array, limits: Array,
    can_blame: Array, state: Array, scratch: Array, shifted: Array,
) -> None:  # fmt: skip
    size, centred, errors = len(channels), scratch[0], scratch[1]
    for row in range(readings.shape[0]):
        if elapsed[row] == np.inf:
            for k in range(size):
                state[k] = 0.0
            state[size] = -1.0
        for k in range(size):
            centred[k] = (readings[row, channels[k]] - ranges[1, k]) / scales[k]
        worst = 0
        for k in range(size):
            error = 0.0
            for j in range(size):
                error += coupling[k, j] * centred[j]
            errors[k] = error
            worst = k if abs(error) > abs(errors[worst]) else worst
        if errors[0] == errors[0]:  # an incomplete row changes nothing
            # One wild row must not raise the alarm, and a row in a new place says nothing.
            weight = min(1.0, 4 * limits[worst] / abs(errors[worst]))
            for k in range(size):
                mended = readings[row, channels[k]] - (k == worst) * errors[k] * scales[k]
                weight *= ranges[0, k] <= mended <= ranges[2, k]
            culprit = 0
            for k in range(size):
                state[k] += RATE * (weight * errors[k] - state[k])
                culprit = k if abs(state[k]) > abs(state[culprit]) else culprit
            # It takes less to stay suspect than to become so.
            is_guilty = can_blame[culprit] and abs(state[culprit]) > limits[culprit] / (1 + (culprit == state[size]))
            for k in range(size):
                is_guilty &= abs(state[k] - coupling[k, culprit] * state[culprit]) < limits[k] / MARGIN
            state[size] = culprit if is_guilty else -1
        if state[size] >= 0:
            shifted[row, channels[int(state[size])]] = True
