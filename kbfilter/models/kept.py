"""The training rows that a model keeps, so that it can state its equations and tell whether a new run is like them."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.models.examples import Examples

MOST_ROWS = 20_000
MOST_CELLS = 500_000
LEAST_ROWS = 1000  # however many columns there are
STRETCHES = 20


@stored("kept-rows")
@dataclass(frozen=True)
class KeptRows:
    """In standard units and single precision, with NaN where a cell is missing."""

    states: Array  # (row, coordinate)
    observations: Array  # (row, channel)
    controls: Array  # (row, control)
    elapsed: Array  # (row,) training steps since the row before; infinite where a run or a stretch starts
    folds: Array  # (row,)

    @classmethod
    def of(cls, examples: Examples) -> "KeptRows":
        """All the rows or, if they are too many, evenly spaced stretches of them."""
        tables = examples.states, examples.rows.observations, examples.rows.controls
        total = len(examples.states)
        most = int(np.clip(MOST_CELLS // sum(table.shape[1] for table in tables), LEAST_ROWS, MOST_ROWS))
        rows = np.arange(total)
        if total > most:
            rows = np.concatenate([part[: most // STRETCHES] for part in np.array_split(rows, STRETCHES)])
        follows_on = np.diff(rows, prepend=-2) == 1
        elapsed = np.where(follows_on, examples.rows.elapsed[rows], np.inf)
        states, observations, controls = (table[rows].astype(np.float32) for table in tables)
        return cls(states, observations, controls, elapsed.astype(np.float32), examples.folds[rows].astype(np.int8))
