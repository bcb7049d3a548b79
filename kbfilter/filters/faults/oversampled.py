"""Readings that come faster than in training may share their errors, and must not count as independent.

Errors of variance r, with correlation ρ from one reading to the next, tell as much about a slow state as independent
errors of variance r (1 + ρ) / (1 − ρ) do. Half the mean squared step between the readings is r (1 − ρ), which gives ρ.
"""

import math

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled

MEMORY = 100  # readings
BY_CHANCE = 0.25  # a correlation that so few readings may show when there is none
LAST, WAIT, COUNT, SEMIVARIANCE, WIDTH = range(5)  # the columns of a channel's state, which starts as zeros


@compiled
def follow_oversampling(readings: Array, elapsed: Array, noises: Array, states: Array, extra: Array) -> None:
    """Fill in the `extra` variance (row, channel) of readings whose `noises` are r, and move `states` on."""
    for channel in range(readings.shape[1]):
        state, noise = states[channel], noises[channel]
        for row in range(readings.shape[0] if noise else 0):
            state[WAIT] += elapsed[row]
            reading = readings[row, channel]
            if math.isnan(reading):
                continue
            if 0 < state[WAIT] < 1 and state[COUNT]:
                semivariance = min((reading - state[LAST]) ** 2 / 2, 10 * noise)
                state[SEMIVARIANCE] += (semivariance - state[SEMIVARIANCE]) / min(state[COUNT] + 1, MEMORY)
                correlation = max(1 - state[SEMIVARIANCE] / noise / (1 - BY_CHANCE), 0.0)
                # At worst, the readings within a step count as one.
                extra[row, channel] = noise * (min((1 + correlation) / (1 - correlation), 1 / state[WAIT]) - 1)
                state[COUNT] += 1
            elif not state[COUNT]:
                state[SEMIVARIANCE] = noise
                state[COUNT] = 1.0
            state[LAST] = reading
            state[WAIT] = 0.0
