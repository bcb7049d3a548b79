"""Everything needed to bring a user's rows into standard units. Input is checked here, and only here."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.data.clock import Clock, Ticks
from kbfilter.data.columns import Columns
from kbfilter.data.sequences import Run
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

    def rows(self, run: Run, ticks: Ticks, first_number: int = 0) -> Rows:
        observations = ticks.spread(self.observations.read(run))
        controls = ticks.spread(self.controls.read(run))
        return Rows(observations, controls, ticks.elapsed, np.arange(first_number, first_number + len(controls)))
