"""Everything needed to bring a user's rows into standard units. Input is checked here, and only here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.data.clock import Clock, Ticks
from kbfilter.data.columns import Columns
from kbfilter.data.resampling import is_scored, path_at
from kbfilter.data.sequences import Run
from kbfilter.data.splitting import held
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space

FARTHEST = 1e9  # spreads; keeps single precision finite


@stored("role")
@dataclass(frozen=True)
class Role:
    columns: Columns
    space: Space

    def read(self, run: Run) -> Array:
        values = self.columns.read(run)
        return self.standardise(values) if values.size else values

    def read_some(self, run: Run, role: str) -> Array:
        """As `read`, with NaN in the columns that are left out."""
        if (table := run.tables.get(role)) is None:
            return np.full((len(run), len(self.columns)), np.nan)
        return self.standardise(replace(self.columns, role=role).values(self.columns.completed(table), run))

    def require_possible(self, standard: Array, name: str) -> None:
        is_wrong = (standard < self.space.low - 1e-9) | (standard > self.space.high + 1e-9)
        for j in np.flatnonzero(self.space.is_discrete):
            is_wrong[:, j] = abs(standard[:, [j]] - self.space.classes[j]).min(1) > 1e-9
        if is_wrong.any():
            row, j = np.argwhere(is_wrong)[0]
            value = self.space.restore(standard[row])[j]
            raise InputError(f"the {name} give {self.columns.names[j]} as {value:g}, which it can never be")

    def restore(self, standard: Array) -> Array:
        """Points in the user's units, within their bounds and on their classes."""
        return self.columns.on_classes(self.space.restore_within(standard))

    def standardise(self, values: Array) -> Array:
        standard = self.space.standardise(values)
        return self.space.wrapped(standard).clip(-FARTHEST, FARTHEST)


@stored("schema")
@dataclass(frozen=True)
class Schema:
    states: Role
    observations: Role
    controls: Role
    clock: Clock

    def cells(self, run: Run, in_part: bool = False) -> dict[str, Array]:
        """What a filter reads of a run (row, column), by role. `in_part` lets columns and whole roles be left out."""
        roles = {"observations": self.observations, "controls": self.controls}
        found = {role: own.read_some(run, role) if in_part else own.read(run) for role, own in roles.items()}
        if in_part or "known_states" in run.tables:
            found["known_states"] = known = self.states.read_some(run, "known_states")
            self.states.require_possible(known, "known_states")
        return found

    def rows(self, cells: Mapping[str, Array], ticks: Ticks, first_number: int = 0) -> Rows:
        observations, controls = ticks.spread(cells["observations"]), ticks.spread(cells["controls"])
        known = cells.get("known_states")
        return Rows(
            observations,
            controls if ticks.step is None else held(controls, ticks.elapsed),
            ticks.elapsed,
            np.arange(first_number, first_number + len(controls)),
            known=None if known is None or np.isnan(known).all() else ticks.spread(known),
            is_split=ticks.step is not None and not self.clock.uneven,
            shifts=ticks.shifts,
        )

    def truth(self, run: Run) -> Array:
        """The true states (row, coordinate) at the rows that get a result; NaN where they cannot be told."""
        values = self.states.columns.read(run)
        if run.shown is not None and run.times is not None:
            own = run.times[mask := np.any([rows for role, rows in run.clocks if role == "states"], 0)]
            wanted = run.times[run.shown]
            values = path_at(values[mask], own, wanted, self.states.space)
            values[~is_scored(own, wanted)] = np.nan
        return self.states.standardise(values)
