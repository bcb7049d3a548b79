"""Take a fitted model through a batch of runs, and label what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from tqdm import tqdm

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.core.threads import one_thread
from kbfilter.data.backlog import Backlog, Checkpoint
from kbfilter.data.batches import Batch, read_batch
from kbfilter.data.columns import Columns
from kbfilter.data.fitted import Fitted, Position
from kbfilter.data.frame import Frame
from kbfilter.data.sequences import Run, Table
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters import smoothing
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.posterior.eager import Posterior
from kbfilter.recovery.series import Series
from kbfilter.tracker import Tracker

Found = TypeVar("Found")
Outcome = tuple[Series, "pd.Index[Any]"]


@dataclass(frozen=True)
class Runner:
    """Every run starts from the same prior, and all are checked before any is worked on."""

    fitted: Fitted
    code: dict[str, Any]
    prior: Belief | None = None

    @cached_property
    def start(self) -> Progress:
        return self.fitted.start(self.prior)

    def tracker(self, window: Any = None) -> Tracker:
        if window is None:
            return Tracker(self.fitted, Position(self.start), self.code)
        length = pd.Timedelta(window).total_seconds() if isinstance(window, timedelta | np.timedelta64) else window
        if not (isinstance(length, Real) and 0 <= float(length) < np.inf):
            raise InputError(f"window must be a length of time from 0, not {window!r}")
        backlog = Backlog(float(length), (Checkpoint(0, 0, self.start),), {})
        return Tracker(self.fitted, Position(self.start, backlog=backlog), self.code)

    def filtered(self, runs: Sequence[Run], keep: bool = True) -> list[tuple[Tracker, Outcome]]:
        trackers, results = [self.tracker() for _ in runs], []
        prepared = [tracker.prepare(run) for tracker, run in zip(trackers, runs, strict=True)]
        with one_thread(), progress_bar("filtering", " rows", sum(len(times) for *_, times in prepared)) as bar:
            for tracker, run, (rows, ticks, times) in zip(trackers, runs, prepared, strict=True):
                parts = [part for part in tracker.advance(run, rows, ticks, bar.update) if keep]
                results.append((tracker, (Series(parts, self.fitted.ensemble.space), times)))
        return results

    def smoothed(self, runs: Sequence[Run], lag: int | None) -> list[Outcome]:
        ensemble = self.fitted.ensemble

        def smoothed(rows: Rows, shown: Array) -> Series:
            part = smoothing.smooth(ensemble, self.start, rows, lag)[shown] if len(shown) else ensemble.nothing(rows)
            return Series([part], ensemble.space)

        return self.each(runs, smoothed)

    def each(self, runs: Sequence[Run], work: Callable[[Rows, Array], Found]) -> list[tuple[Found, "pd.Index[Any]"]]:
        """What `work` makes of each run's rows and the places of those that get a result, beside their labels."""
        prepared, results = [self.tracker().prepare(run) for run in runs], []
        with one_thread(), progress_bar("working", " rows", sum(len(times) for *_, times in prepared)) as bar:
            for rows, ticks, times in prepared:
                results.append((work(rows, ticks.shown), times))
                bar.update(len(times))
        return results

    def paths(self, batch: Batch, draw: Callable[[Ensemble, Progress, Rows], Array], count: int, *dims: str) -> Any:
        ensemble, states = self.fitted.ensemble, self.fitted.schema.states
        require_within("numbers in one result", count * states.space.size * sum(map(len, batch.runs)))
        if not all(map(len, batch.runs)):
            raise InputError("a path needs at least one row")
        found = self.each(batch.runs, lambda rows, shown: states.restore(draw(ensemble, self.start, rows)[shown]))
        return self.labelled(batch, found, *dims)

    def planned(self, runs: Sequence[Run], future_controls: Any) -> list[tuple[Tracker, Table | None]]:
        """A tracker at the end of each run, with the controls that are planned for it."""
        planned = [None] * len(runs) if future_controls is None else read_batch(controls=future_controls).runs
        if len(planned) != len(runs):
            raise InputError(f"expected future_controls for {len(runs)} sequences, got {len(planned)}")
        pairs = zip(self.filtered(runs, keep=False), planned, strict=True)
        return [(tracker, None if plan is None else plan.tables["controls"]) for (tracker, _), plan in pairs]

    def labelled(self, batch: Batch, found: Sequence[tuple[Array, "pd.Index[Any]"]], *dims: str, **coords: Any) -> Any:
        columns = self.fitted.schema.states.columns
        paths = [
            Frame({"time": times}, columns, {}, run.time_attrs)
            .label(path, *dims, "state", in_units=True)
            .assign_coords(coords)
            for (path, times), run in zip(found, batch.runs, strict=True)
        ]
        if batch.form == "tracks":
            return xr.concat(paths, pd.Index([run.label for run in batch.runs], name="track"))
        return paths[0] if batch.form == "one" else paths

    def posteriors(self, batch: Batch, outcomes: Sequence[Outcome], columns: Columns | None = None) -> Any:
        fitted = self.fitted
        columns = columns or fitted.schema.states.columns
        channels = fitted.schema.observations.columns.names
        if batch.form == "tracks":
            if not all(times.equals(outcomes[0][1]) for _, times in outcomes):
                raise InputError("the tracks of one result need the same times; give at as one list for all")
            series = Series([part for one, _ in outcomes for part in one.parts], outcomes[0][0].space)
            axes = {"track": pd.Index([run.label for run in batch.runs]), "time": outcomes[0][1]}
            return Posterior(series, Frame(axes, columns, {}, batch.runs[0].time_attrs), fitted.settings, channels)
        labels = [{} if run.positions is None else {"sequence": run.label} for run in batch.runs]
        posteriors = [
            Posterior(series, Frame({"time": times}, columns, label, run.time_attrs), fitted.settings, channels)
            for (series, times), label, run in zip(outcomes, labels, batch.runs, strict=True)
        ]
        return posteriors[0] if batch.form == "one" else posteriors


class _Bar(tqdm):  # type: ignore[type-arg]
    """Closed by `with`. tqdm's own finaliser is Python code, which swallows a Ctrl-C that comes during a collection."""

    __del__ = staticmethod(int)  # type: ignore[assignment]


def progress_bar(desc: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    """Shown only on a terminal, and only once the work has taken a while."""
    return _Bar(desc=desc, unit=unit, total=total, disable=None, delay=1.5, leave=False)
