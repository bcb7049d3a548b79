"""A run in progress. Batch filtering is a tracker that is handed every row at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.core.threads import one_thread
from kbfilter.data.arguments import as_count
from kbfilter.data.backlog import Backlog
from kbfilter.data.batches import read_batch
from kbfilter.data.clock import Moment, Ticks, kind_of
from kbfilter.data.fitted import Fitted, Position
from kbfilter.data.frame import Frame
from kbfilter.data.replay import replay
from kbfilter.data.sequences import Run, Table, read_row
from kbfilter.data.splitting import split_ticks, ticks_of
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.forecasting import forecast_observations, forecast_states
from kbfilter.io import models
from kbfilter.io.files import PathLike
from kbfilter.posterior.eager import Posterior
from kbfilter.recovery.estimate import Estimate
from kbfilter.recovery.series import Series

RECENT = 4  # enough dates to recognise a calendar

Subject = Literal["states", "observations"]
Prepared = tuple[Rows, Ticks, "pd.Index[Any]"]


class Tracker:
    """Takes rows as they come, in constant memory, and gives the same results as one batch run.

    One that was started with a `window` also takes rows out of order, and rows that name only some columns.
    """

    def __init__(self, fitted: Fitted, position: Position, code: dict[str, Any]) -> None:
        self._fitted, self._code, self._progress = fitted, code, fitted.ready(position.progress)
        self._ticks, self._rows, self._step = position.ticks, position.rows, position.step
        self._is_split, self._backlog = position.is_split, position.backlog
        self._recent = None if position.recent is None else position.recent.times()

    def __repr__(self) -> str:
        return f"<Tracker of {', '.join(self._fitted.schema.states.columns.names)} after {self._rows:,} rows>"

    def step(self, y: Any = None, control: Any = None, time: Any = None, *, known_state: Any = None) -> Posterior:
        """Take one observation, and the control that led to it. Returns a one-row posterior.

        `time` defaults to the time that a labelled row carries. After a late row, the result is for the latest time.
        """
        schema = self._fitted.schema
        tables = {"observations": read_row(y, "observations", len(schema.observations.columns))}
        if control is not None:
            tables["controls"] = read_row(control, "controls", len(schema.controls.columns))
        if known_state is not None:
            tables["known_states"] = read_row(known_state, "known_states", len(schema.states.columns))
        carried = (table.times for table in tables.values() if kind_of(table.times) != "rows")
        return self._taken(Run(tables, next(carried, None) if time is None else pd.Index([time], name="time")))

    def extend(
        self, observations: Any = None, controls: Any = None, *, known_states: Any = None, at: Any = None
    ) -> Posterior:
        """Take many rows of one sequence."""
        batch = read_batch(at, observations=observations, controls=controls, known_states=known_states)
        if len(batch.runs) != 1:
            raise InputError(f"a tracker follows one sequence, and there are {len(batch.runs)}")
        return self._taken(batch.runs[0])

    def forecast(self, steps: int = 20, future_controls: Any = None, of: Subject = "states") -> Posterior:
        """The next `steps` rows, without moving the tracker. `of` may also be "observations"."""
        table = None if future_controls is None else read_batch(controls=future_controls).runs[0].tables["controls"]
        with one_thread():
            series, times = self.ahead(steps, table, of)
        schema = self._fitted.schema
        return Posterior(series, Frame({"time": times}, getattr(schema, of).columns), self._fitted.settings)

    def save(self, path: PathLike) -> None:
        """The model too, so that `load` gives a tracker that carries on from here."""
        fitted = replace(self._fitted, training=None)  # a tracker has no use for them
        models.save(path, "tracker", (fitted, self.position), self._fitted.settings, self._code)

    @property
    def position(self) -> Position:
        recent = None if self._recent is None else Moment.of(self._recent)
        return Position(self._progress, self._ticks, self._rows, self._step, recent, self._is_split, self._backlog)

    def prepare(self, run: Run) -> Prepared:
        """Check a run's rows and count their steps, changing nothing. Also returns the labels of the results."""
        schema, recent, count = self._fitted.schema, self._recent, len(run)
        clock = schema.clock
        if not self._rows or not count:
            ticks = ticks_of(clock, run)
        elif run.times is None and not clock.uneven:
            ticks = Ticks(np.ones(count), np.arange(count))
        elif recent is None:
            ticks = clock.ticks_after(None, run, self._step)
        else:
            ticks = (split_ticks if self._is_split else ticks_of)(clock, run, recent, self._step)
        rows = schema.rows(schema.cells(run), ticks, self._ticks)
        self._fitted.require_able(rows)
        times = self._numbered(count) if run.times is None else run.times
        if run.shown is not None:
            ticks, times = ticks._replace(shown=ticks.shown[run.shown]), times[run.shown]
        return rows, ticks, times

    def advance(
        self, run: Run, rows: Rows, ticks: Ticks, on_rows: Callable[[int], Any] = lambda count: None
    ) -> Iterator[Estimate]:
        """Filter prepared rows chunk by chunk. The tracker moves only once all of them have gone through."""
        if not len(ticks.shown):
            yield self._fitted.ensemble.nothing(rows)
        if not len(rows):
            return
        progress = yield from self._fitted.filtered(self._progress, rows, ticks.shown, on_rows)
        if run.times is None:
            self._recent = None
        else:
            times, recent = run.times if ticks.events is None else run.times[~ticks.events], self._recent
            if recent is not None and len(times) < RECENT and kind_of(recent) == kind_of(times):
                times = recent.append(times)
            self._recent, self._is_split = times[-RECENT:], ticks.step is not None
            self._step = self._step or ticks.step or self._fitted.schema.clock.known_step(replace(run, times=times))
        self._progress, self._ticks, self._rows = progress, self._ticks + len(rows), self._rows + len(run)

    def ahead(self, steps: int, planned: Table | None, of: Subject) -> tuple[Series, "pd.Index[Any]"]:
        fitted, schema = self._fitted, self._fitted.schema
        if of not in ("states", "observations"):
            raise InputError(f"of must be 'states' or 'observations', not {of!r}")
        rows, times = self.upcoming(steps, planned)
        if of == "states":
            return Series(forecast_states(fitted.ensemble, self._progress, rows), schema.states.space), times
        space = schema.observations.space
        require_within(
            "state coordinates", space.size, "A forecast of the observations is a density over all their channels"
        )
        return Series(forecast_observations(fitted.ensemble, self._progress, rows, space, fitted.seed), space), times

    def upcoming(self, steps: int, planned: Table | None) -> tuple[Rows, "pd.Index[Any]"]:
        """The next rows, with nothing observed in them, and their labels."""
        schema = self._fitted.schema
        require_within("forecast steps", as_count(steps, "steps"))
        if planned is None and len(schema.controls.columns):
            raise InputError("the model was trained with controls, so pass future_controls; NaN marks an unknown one")
        controls = (
            np.zeros((steps, 0))
            if planned is None
            else schema.controls.standardise(schema.controls.columns.values(planned))
        )
        if len(controls) != steps:
            raise InputError(f"expected {steps} rows of future_controls, one per step, got {len(controls)}")
        unseen = np.full((steps, schema.observations.space.size), np.nan)
        clock, recent, elapsed = schema.clock, self._recent, np.ones(steps)
        times = self._numbered(steps) if recent is None else clock.following(recent, self._step, steps)
        given = None if planned is None else planned.times
        if recent is not None and given is not None and "rows" not in (kind_of(recent), kind_of(given)):
            elapsed = clock.planned(recent, given, self._step)
            times = given if clock.uneven else times
        shifts = clock.shifts_after(recent, times)
        return Rows(unseen, controls, elapsed, self._ticks + np.arange(steps), shifts=shifts), times

    def _taken(self, run: Run) -> Posterior:
        with one_thread():
            if self._backlog and len(run):
                return self._replayed(self._backlog, run)
            rows, ticks, times = self.prepare(run)
            return self._posterior(list(self.advance(run, rows, ticks)), times, run)

    def _replayed(self, backlog: Backlog, run: Run) -> Posterior:
        parts, times, self._backlog, self._recent, self._step = replay(
            self._fitted, backlog, self._recent, self._step, run
        )
        latest = self._backlog.checkpoints[-1]
        self._progress, self._ticks, self._rows = latest.progress, latest.ticks, self._rows + len(run)
        return self._posterior(parts, times, run)

    def _numbered(self, count: int) -> "pd.Index[Any]":
        return pd.RangeIndex.from_range(range(self._rows, self._rows + count))

    def _posterior(self, parts: Sequence[Estimate], times: "pd.Index[Any]", run: Run) -> Posterior:
        states = self._fitted.schema.states
        frame = Frame({"time": times}, states.columns, time_attrs=run.time_attrs)
        channels = self._fitted.schema.observations.columns.names
        return Posterior(Series(parts, states.space), frame, self._fitted.settings, channels)
