"""One channel of a training series, as the steps of its fit see it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.series.kalman import Inputs
from kbfilter.filters.series.structural import clock_leads, steps_since_start
from kbfilter.filters.series.structure import Structure

LEAST_VARIANCE = 1e-14


@dataclass(frozen=True)
class Readings:
    """One channel's values, with the rows that they are in."""

    values: Array
    rows: Rows

    @cached_property
    def times(self) -> Array:
        return steps_since_start(self.rows.elapsed)

    @cached_property
    def leads(self) -> Array:
        """(row,) how far the local clock is ahead of `times`."""
        return clock_leads(self.rows)

    @cached_property
    def runs(self) -> list[Array]:
        """The rows of each run that have a reading."""
        seen = np.flatnonzero(np.isfinite(self.values))
        numbers = np.isinf(self.rows.elapsed).cumsum()[seen]
        return np.split(seen, np.flatnonzero(np.diff(numbers)) + 1)

    @cached_property
    def later(self) -> Array:
        """The rows whose reading follows another in its run."""
        return np.concatenate([run[1:] for run in self.runs])

    @property
    def is_flat(self) -> bool:
        return len(np.unique(self.values[np.isfinite(self.values)])) < 2

    def inputs(self, structure: Structure) -> Inputs:
        return structure.inputs(self.rows, self.times, self.leads)

    def latest(self, count: int) -> "Readings":
        end = int(np.isfinite(self.values).cumsum().argmax()) + 1
        kept = slice(max(end - count, 0), end)
        return Readings(self.values[kept], as_one_start(self.rows[kept]))

    def evenly_spaced(self) -> list[Array]:
        """Each run at whole steps of the local clock, with straight lines across its gaps."""
        spaced = []
        for run in filter(len, self.runs):
            times, first = np.unique((self.times + self.leads)[run], return_index=True)  # autumn repeats an hour
            spaced.append(np.interp(np.arange(times[0], times[-1] + 0.5), times, self.values[run[first]]))
        return spaced

    def regress(self, design: Array) -> tuple[Array, float]:
        """Each row's terms (row, column) by least squares on its run's changes, and the variance of a change."""
        terms = np.zeros(design.shape)
        numbers = np.isinf(self.rows.elapsed).cumsum()
        squares = freedom = 0.0
        for run in (run for run in self.runs if len(run) > 1):
            changes = np.diff(self.values[run])
            steps = np.diff(np.c_[design[run], self.times[run]], axis=0)
            coefficients = solve_positive(steps.T @ steps + 1e-6 * np.eye(steps.shape[1]), steps.T @ changes)
            whole = slice(*numbers.searchsorted([numbers[run[0]], numbers[run[0]] + 1]))
            terms[whole] = design[whole] * coefficients[:-1]
            squares += ((changes - steps @ coefficients) ** 2).sum()
            freedom += max(len(changes) - design.shape[1], len(changes) / 4)
        return terms, max(squares / freedom if freedom else 1.0, LEAST_VARIANCE)


def as_one_start(rows: Rows) -> Rows:
    """With a run that starts at the first row."""
    return replace(rows, elapsed=np.r_[np.inf, rows.elapsed[1:]])
