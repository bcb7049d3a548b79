"""The last few rows of a live run, kept so that one that comes late can be put in its place."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.data.clock import JITTER
from kbfilter.data.times import offsets, union
from kbfilter.filters.ensemble import Progress


@stored("checkpoint")
@dataclass(frozen=True)
class Checkpoint:
    """Where the filters were after some of a backlog's rows."""

    rows: int
    ticks: int  # since the run began
    progress: Progress


@stored("backlog")
@dataclass(frozen=True)
class Backlog:
    window: float  # how late a row may be, in the units of the time labels
    checkpoints: tuple[Checkpoint, ...]
    cells: dict[str, Array]  # (row, column) for each role, in standard units

    def with_rows(
        self, own_times: "pd.Index[Any] | None", times: "pd.Index[Any]", cells: dict[str, Array]
    ) -> tuple["Backlog", "pd.Index[Any]", Array, int]:
        """Also every row's time, the places of the new rows, and the first row whose belief they change."""
        own_times = times[:0] if own_times is None else own_times
        if len(own_times) and (delay := -offsets(times[:1], own_times[-1:])[0]) > self.window * (1 + 1e-9):
            raise InputError(
                f"the row for {times[0]} comes {delay:.4g} late, and this tracker's window is {self.window:.4g}"
            )
        every, (old, new) = union([own_times, times])
        merged = {}
        for role, given in cells.items():
            merged[role] = table = np.full((len(every), given.shape[1]), np.nan)
            table[old] = self.cells.get(role, np.nan)
            table[new] = np.where(np.isnan(given), table[new], given)
        # A control also drives the rows since the one before it.
        first = int(new[0])
        for column in merged["controls"][: new[0], np.isfinite(cells["controls"]).any(0)].T:
            first = min(first, np.flatnonzero(np.isfinite(column)).max(initial=-1) + 1)
        first = max(first, self.checkpoints[0].rows)
        kept = tuple(checkpoint for checkpoint in self.checkpoints if checkpoint.rows <= first)
        return replace(self, checkpoints=kept, cells=merged), every, new, first

    def settled(self, times: "pd.Index[Any]", step: float) -> int:
        """How many of the first rows can no longer change."""
        return int((offsets(times, times[-1:]) < -self.window - (1 + JITTER) * step).sum())

    def without_settled(self, settled: int) -> tuple["Backlog", int]:
        """Also how many rows went. The last settled one stays, as the next gap is measured from it."""
        oldest = max((own.rows for own in self.checkpoints if own.rows <= settled), default=0)
        gone = max(oldest - 1, 0)
        kept = tuple(replace(own, rows=own.rows - gone) for own in self.checkpoints if own.rows >= oldest)
        return Backlog(self.window, kept, {role: table[gone:] for role, table in self.cells.items()}), gone
