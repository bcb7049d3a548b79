"""From rows with gaps to the complete inputs that the learners need, and a measure of what the gaps have cost."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.models.examples import Examples

SPANS = np.array([1.0, 3.0, 9.0, 27.0, 81.0])
"""Coldness is the share of the last so many rows that was not seen, for each of these spans."""

WILD = 3  # a reading this many ranges beyond the training range counts as missing
SKEWED = 1.0  # the skewness from which an upper tail counts as long
OFTEN = 0.02  # where a channel is missing more often than this, its being missing is an input too


@stored("decoder-channels")
@dataclass(frozen=True)
class Channels:
    """The columns are the observations and then the controls, with each angle as a cosine and a sine."""

    angles: Array  # (observation + control,)
    zeros: Array  # (observation,) the user's 0 where it is taken as a root, which steadies its noise; otherwise NaN
    centre: Array  # (column,)
    scale: Array  # (column,) infinite where training never saw it move
    limits: Array  # (2, column)
    persistence: Array  # (column,) correlation from one row to the next
    patience: Array  # (column,) the longest gap that was common in training, in rows
    flagged: Array  # indices of the columns whose absence is an input
    steps: Array  # (2,) the least and the most time between rows that was common in training

    @classmethod
    def fit(cls, examples: Examples) -> "Channels":
        rows, zeros = examples.rows, _zeros_of_sizes(examples)
        controls = np.resize(examples.control_angles, rows.controls.shape[1])
        angles = np.r_[examples.observation_angles, controls]
        values = _columns(rows, angles, zeros)
        summaries = np.array([_summary(column) for column in values.T]).T.copy()
        centre, scale, low, high, persistence, patience = summaries
        limits = np.array([low - WILD * (high - low), high + WILD * (high - low)])
        flagged = np.flatnonzero(abs(np.isnan(values).mean(0) - 0.5) < 0.5 - OFTEN)
        steps = np.quantile(rows.elapsed[np.isfinite(rows.elapsed)], [0.02, 0.98]) * [0.8, 1.25]
        return cls(angles, zeros, centre, scale, limits, persistence, patience, flagged, steps)

    def __call__(self, rows: Rows, memory: Array | None) -> tuple[Array, Array, Array]:
        """Inputs (row, input), coldness (row, span), and the memory with which to take the next rows.

        A missing reading is replaced by the last. In an unusual gap, that fades to the mean as its correlation does.
        """
        values, size = _columns(rows, self.angles, self.zeros), len(self.centre)
        memory = np.r_[np.zeros(3 * size), np.ones(len(SPANS))] if memory is None else memory.copy()
        inputs, coldness = (
            np.empty((len(rows), size + len(self.flagged)), np.float32),
            np.empty((len(rows), len(SPANS))),
        )
        elapsed = np.ascontiguousarray(rows.elapsed, float)
        _fill(values, elapsed, self._table, self.flagged, self.steps, memory, inputs, coldness)
        return inputs, coldness, memory

    @cached_property
    def _table(self) -> Array:
        return np.column_stack([self.centre, self.scale, *self.limits, self.persistence, self.patience])


def _zeros_of_sizes(examples: Examples) -> Array:
    """Counts, and readings that are never negative and have a long upper tail, are noisier the larger they are."""
    space, readings = examples.observation_space, np.ma.masked_invalid(examples.rows.observations)
    zeros, gaps = -space.centre / space.scale, readings - readings.mean(0)
    is_size = (readings.min(0) > zeros - 1e-9) & ((gaps**3).mean(0) > SKEWED * gaps.var(0) ** 1.5) & ~space.angles
    return np.where(examples.counts | is_size.filled(False), zeros, np.nan)


def _columns(rows: Rows, angles: Array, zeros: Array) -> Array:
    values = np.concatenate([rows.observations, rows.controls], 1, dtype=float)
    if len(sizes := np.flatnonzero(np.isfinite(zeros))):
        values[:, sizes] = np.sqrt(np.maximum(values[:, sizes] - zeros[sizes], 0))
    return np.ascontiguousarray(lift(values.T, angles).T)


def _summary(column: Array) -> tuple[float, ...]:
    seen = np.flatnonzero(np.isfinite(column))
    if len(seen) < 3 or np.ptp(values := column[seen]) == 0:
        return 0.0, np.inf, 0.0, 0.0, 1.0, np.inf
    gaps, centred = np.diff(seen), values - values.mean()
    correlation = np.clip(1 - np.diff(centred).var() / (2 * centred.var()), 0, 1)
    persistence, patience = correlation ** (1 / np.median(gaps)), np.quantile(gaps, 0.995) - 1
    return values.mean(), values.std(), values.min(), values.max(), persistence, patience


@compiled
def _fill(
    values: Array,
    elapsed: Array,
    table: Array,
    flagged: Array,
    steps: Array,
    memory: Array,
    inputs: Array,
    coldness: Array,
) -> None:
    """`memory` holds each column's last value, its rows without one and the share of it still known; then coldness."""
    size = len(table)
    last, waits, kept, cold = memory[:size], memory[size : 2 * size], memory[2 * size : 3 * size], memory[3 * size :]
    for t in range(len(values)):
        lost = 0.0
        for c in range(len(last)):
            if elapsed[t] == np.inf:
                last[c], waits[c], kept[c] = 0, 0, 0
            centre, scale, low, high, persistence, patience = table[c]
            if low <= values[t, c] <= high:
                last[c], waits[c], kept[c] = (values[t, c] - centre) / scale, 0, 1
            else:
                waits[c] += 1
                if waits[c] > patience:
                    last[c], kept[c] = last[c] * persistence, kept[c] * persistence**2
                    lost += 1 - kept[c]
            inputs[t, c] = last[c]
        for k in range(len(flagged)):
            inputs[t, len(last) + k] = waits[flagged[k]] > 0
        # The root, as the channels that are lost may be the ones that matter.
        unseen = 1.0 if elapsed[t] < steps[0] else np.sqrt(lost / len(last))
        for k in range(len(cold)):
            if elapsed[t] > steps[1]:
                cold[k] = 1 - (1 - cold[k]) * np.exp((steps[1] - elapsed[t]) / SPANS[k])
            coldness[t, k] = cold[k] = cold[k] + (unseen - cold[k]) / SPANS[k]
