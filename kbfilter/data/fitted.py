"""All that `fit` learns, and all that a tracker remembers."""

import json
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.data.backlog import Backlog
from kbfilter.data.clock import Moment
from kbfilter.data.schema import Schema
from kbfilter.data.training import Usage
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters import explanations
from kbfilter.filters.baselines import KalmanDecoder
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.faults.offsets import Offsets
from kbfilter.filters.protocol import Filter
from kbfilter.filters.series.blend import follows_series
from kbfilter.models.kept import KeptRows
from kbfilter.recovery.estimate import Estimate
from kbfilter.recovery.series import at_steps, lightened
from kbfilter.selection.mixing import Candidate

CHUNK = 1024  # rows


@stored("fitted")
@dataclass(frozen=True)
class Fitted:
    schema: Schema
    ensemble: Ensemble
    baseline: KalmanDecoder
    usage: Usage
    candidates: tuple[Candidate, ...]
    settings: str  # JSON, as recorded in every file
    seed: int
    spare: Filter[Any] | None = None  # the best with a sensor, where the mix has none; it only draws and explains
    training: KeptRows | None = None  # for the equations and for `check`; None in older files, and for a plain series

    def start(self, prior: Belief | None = None) -> Progress:
        return self.ready(self.ensemble.start(prior))

    def ready(self, progress: Progress) -> Progress:
        """Able to weigh faults and learn offsets, as far as the sensor's model allows."""
        if not self._takes_gaps:
            progress = replace(progress, faults=None)
        if progress.offsets is None and self.ensemble.sensing and self.expects_readings:
            return replace(progress, offsets=Offsets.none(self.schema.observations.space))
        return progress

    def filtered(
        self, progress: Progress, rows: Rows, shown: Array, on_rows: Callable[[int], Any] = lambda count: None
    ) -> Generator[Estimate, None, Progress]:
        """The estimates at the rows `shown`. Returns where the run has then got to."""
        held = 0
        for chunk in blocks(len(rows), 1, CHUNK):
            parts, progress = explanations.run(self.ensemble, progress, rows[chunk])
            for part in at_steps(parts, shown, chunk.start) if len(shown) < len(rows) else parts:
                held += part.bytes
                on_rows(len(part))
                yield lightened(part, held)
        return progress

    @property
    def sensing(self) -> Filter[Any] | None:
        """A filter that can say what readings a state calls for."""
        return self.ensemble.sensing or self.spare

    @cached_property
    def expects_readings(self) -> bool:
        return self.sensing is not None and json.loads(self.settings).get("sensor") != "Likelihood"

    @cached_property
    def _takes_gaps(self) -> bool:
        """Whether a reading can be left out of a row. A user's likelihood may not be written for that."""
        if json.loads(self.settings).get("sensor") != "Likelihood":
            return True
        row = Rows.empty(1, self.schema.observations.space.size, self.schema.controls.space.size)
        row.observations[0, 1:] = 0
        try:
            self.ensemble.lead.run(self.ensemble.lead.start(None), row)
        except Exception:  # whatever their code raises
            return False
        return True

    def require_able(self, rows: Rows) -> None:
        """Refuse rows that a member cannot use."""
        members = self.ensemble.members
        if rows.known is not None and not all(member.heeds_known_states for member in members):
            raise InputError(f"{self._name} cannot use known_states")
        is_off_grid = rows.is_split and not np.isin(rows.elapsed, (1, np.inf)).all()
        if is_off_grid and not all(member.splits_steps for member in members):
            raise InputError(
                f"{self._name} moves only in even steps of {self.schema.clock.step:.4g}, and these rows fall between "
                "them; resample the data, or train on times as uneven as these"
            )

    @property
    def _name(self) -> str:
        if follows_series(self.ensemble.lead):
            return "a model of a plain series"
        rule = json.loads(self.settings)["rule"]
        return f"rule {rule['name'] if isinstance(rule, dict) else rule!r}"


@stored("position")
@dataclass(frozen=True)
class Position:
    """Where a tracker has got to."""

    progress: Progress
    ticks: int = 0  # rows so far, counting those in gaps
    rows: int = 0
    step: float | None = None  # in the run's own time labels
    recent: Moment | None = None
    is_split: bool = False  # some row has been off the grid of whole steps
    backlog: Backlog | None = None  # its rows' times are `recent`
