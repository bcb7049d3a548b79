"""Signs of having left the training conditions that the place of the posterior does not show.

Nothing was learned about a control far beyond those of training, or about a channel that never moved. And a filter
whose sensor was learned as a curve cannot follow a state beyond the training states, so it lingers at their fringe,
longer than they ever did.
"""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.models.examples import Examples

CONTROL_REACH = 2.0  # widths of the training range, on each side
DOUBT_KEPT = 0.25  # by each observed row, whose own surprise then tells whether the control mattered
RATE = 1 / 32
MARGIN = 0.25  # spreads of the training states


@stored("novelty")
@dataclass(frozen=True)
class Novelty:
    controls: Array  # (2, control) the range within which the learned models are believed
    fringe: Array  # (2, coordinate) the range of the state's running average; infinite for an angle
    constants: Array | None = None  # (channel,) its only value in training, or NaN; None if every channel moved

    @classmethod
    def fit(cls, examples: Examples, has_given_motion: bool) -> "Novelty":
        known = np.ma.masked_invalid(examples.rows.controls)
        low, high = known.min(0).filled(-np.inf), known.max(0).filled(np.inf)
        reach = CONTROL_REACH * (high - low) + 1e-6
        reach[np.flatnonzero(examples.control_angles & (high > low))] = np.inf
        reach[:] = np.inf if has_given_motion else reach  # the user has said what any control does
        states = examples.states[examples.known, : examples.space.size]
        averages = np.empty(states.shape)
        _average(states, np.isin(examples.known, examples.arrivals), averages)
        margin = np.where(examples.space.angles, np.inf, MARGIN)
        fringe = np.array([averages.min(0) - margin, averages.max(0) + margin])
        readings = np.ma.masked_invalid(examples.rows.observations)
        constants = np.ma.masked_where(readings.max(0) > readings.min(0), readings.max(0)).filled(np.nan)
        return cls(np.array([low - reach, high + reach]), fringe, constants if np.isfinite(constants).any() else None)

    def start(self) -> Array:
        """The running average of the posterior's mean, and last the doubt."""
        return np.zeros(self.fringe.shape[1] + 1)

    def run(self, state: Array, rows: Rows, means: Array, present: Array) -> tuple[Array, Array, Array]:
        """Which rows are novel, the doubt from 0 to 1 that strange controls leave on each, and the new state."""
        state, is_novel, doubts = state.copy(), np.zeros(len(rows), bool), np.zeros(len(rows))
        controls, means = np.ascontiguousarray(rows.controls, float), np.ascontiguousarray(means, float)
        elapsed = np.ascontiguousarray(rows.elapsed, float)
        _follow(controls, means, present > 0, elapsed, self.controls, self.fringe, state, is_novel, doubts)
        if self.constants is not None:
            is_novel |= (abs(rows.observations - self.constants) > 1e-6).any(1)
        return is_novel, doubts, state


@compiled
def _average(states: Array, continues: Array, averages: Array) -> None:
    for row in range(states.shape[0]):
        for k in range(states.shape[1]):
            before = averages[row - 1, k] if continues[row] else states[row, k]
            averages[row, k] = before + RATE * (states[row, k] - before)


@compiled
def _follow(
    controls: Array, means: Array, present: Array, elapsed: Array, believed: Array, fringe: Array,
    state: Array, is_novel: Array, doubts: Array,
) -> None:  # fmt: skip
    for row in range(len(elapsed)):
        if elapsed[row] == np.inf:
            for k in range(len(state)):
                state[k] = 0.0
        for k in range(controls.shape[1]):
            if controls[row, k] < believed[0, k] or controls[row, k] > believed[1, k]:
                state[-1] = 1.0
        is_novel[row] = state[-1] == 1
        state[-1] = doubts[row] = state[-1] * (DOUBT_KEPT if present[row] else 1.0)
        for k in range(means.shape[1]):
            state[k] += RATE * (means[row, k] - state[k])
            is_novel[row] |= max(state[k], means[row, k]) < fringe[0, k] or min(state[k], means[row, k]) > fringe[1, k]
