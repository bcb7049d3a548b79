"""Rows of a plain series that only mark an event, such as a logger's download.

Such a row holds no value and falls between the steps. It takes no time, so the steps stay on the readings' grid.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.data.calendars import STRAYS, wall_clock
from kbfilter.data.clock import EARLIEST, Clock, Ticks, appended, intervals, kind_of
from kbfilter.data.sequences import Run


def event_rows(clock: Clock, run: Run, recent: "pd.Index[Any] | None" = None) -> Array:
    """(row,) which rows are empty, and no whole number of steps from the rows with values on either side.

    The labels `recent` are those of the steps before the run.
    """
    none = np.zeros(len(run), bool)
    if clock.jitter is None or run.times is None or run.clocks or kind_of(run.times) != clock.kind:
        return none
    if not (is_empty := _is_empty(run)).any():
        return none
    times = run.times
    if recent is not None and kind_of(recent) == clock.kind:
        times = appended(recent[-1:], times)
        is_empty = np.r_[False, is_empty]
    filled = np.flatnonzero(~is_empty)
    if not len(filled):
        return none
    before = len(times) - len(run)
    positions = np.arange(-1, len(run)) if before else run.positions
    seconds = np.r_[0, intervals(Run({}, times, run.label, positions)).cumsum()]
    if clock.calendar and isinstance(times, pd.DatetimeIndex):
        seconds = clock.calendar.seconds(wall_clock(times, clock.calendar.zone))  # NaN while closed
    later = filled.searchsorted(np.arange(len(times)))
    neighbours = filled[np.clip([later - 1, later], 0, len(filled) - 1)]
    steps = abs(seconds - seconds[neighbours]) / clock.step
    is_step = (abs(steps - steps.round()) <= clock.jitter).any(0)
    is_step[1:] |= abs(np.diff(seconds) / clock.step - 1) <= clock.jitter  # stamps may drift through a long gap
    is_step &= ~(steps < EARLIEST).any(0)
    return np.asarray(is_empty & ~is_step)[before:]


def with_events(ticks: Ticks, is_event: Array, is_first: bool) -> Ticks:
    """The `ticks` of the other rows, with one of no length for each event. `is_first` says that the run starts here."""
    places = np.r_[0, ticks.shown + 1][(~is_event).cumsum()[is_event]]
    elapsed = np.insert(ticks.elapsed, places, 0)
    if is_first:
        elapsed[(places == 0).sum()] = 0
        elapsed[0] = np.inf
    shown = np.empty(len(is_event), int)
    shown[is_event] = places + np.arange(len(places))
    shown[~is_event] = ticks.shown + places.searchsorted(ticks.shown, "right")
    shifts = None if ticks.shifts is None else np.insert(ticks.shifts, places, 0)
    return Ticks(elapsed, shown, ticks.step, shifts, is_event)


def without_events(runs: Sequence[Run]) -> Sequence[Run]:
    """Training runs, less their few event rows. Where such rows are many, they are steps with the reading missing."""
    filled = [run.take(~_is_empty(run)) for run in runs]
    total = sum(map(len, runs))
    if sum(map(len, filled)) in (0, total):
        return runs
    clock = Clock.fit([run for run in filled if len(run)], is_series=True)
    events = [event_rows(clock, run) for run in runs]
    if sum(is_event.sum() for is_event in events) > 2 * len(runs) + STRAYS * total:
        return runs
    return [run.take(~is_event) if is_event.any() else run for run, is_event in zip(runs, events, strict=True)]


def _is_empty(run: Run) -> Array:
    return np.asarray(np.all([np.isnan(table.values).all(1) for table in run.tables.values()], 0))
