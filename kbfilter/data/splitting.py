"""Rows whose times are off the model's grid of steps, so that motion is split over parts of a step."""

from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import LONGEST_GAP, require_within
from kbfilter.data.batches import INPUTS
from kbfilter.data.clock import JITTER, Clock, OffGridError, Ticks, appended, kind_of
from kbfilter.data.events import event_rows, with_events
from kbfilter.data.sequences import Run, is_row_count
from kbfilter.data.times import comparable

ROUNDING = 1e-5  # steps


def ticks_of(clock: Clock, run: Run, recent: "pd.Index[Any] | None" = None, step: float | None = None) -> Ticks:
    """Whole steps where the rows keep to them, give or take some jitter, and otherwise parts of steps."""
    if (is_event := event_rows(clock, run, recent)).any():
        others = Ticks(np.zeros(0), np.zeros(0, int))
        if not is_event.all():
            others = ticks_of(clock, run.take(~is_event), recent, step)
        return with_events(others, is_event, is_first=recent is None)
    if not run.clocks:
        try:
            return clock.ticks(run) if recent is None else clock.ticks_after(recent, run, step)
        except OffGridError:
            if clock.kind == "rows":  # the step itself was only a guess
                raise
    return split_ticks(clock, run, recent, step)


def split_ticks(clock: Clock, run: Run, recent: "pd.Index[Any] | None" = None, step: float | None = None) -> Ticks:
    """For a run, or rows that go on from the labels `recent`. No tick is much longer than a step."""
    if run.times is None or (kind_of(run.times) == "rows" and not is_row_count(run.times)):
        raise InputError("rows that are off the model's steps need times, and so do all that follow them")
    if recent is None:
        gaps = np.r_[np.inf, clock.intervals(run)][: len(run)]
    else:
        times = appended(comparable(recent[-1:], run.times), run.times)
        gaps = clock.intervals(Run({}, times, positions=np.arange(-1, len(run))))
    step, longest = step or _step_for(clock, run), clock.uneven and clock.uneven[1]
    gaps = gaps / step
    gaps = np.where(gaps > LONGEST_GAP + 1, np.inf, gaps)
    finite = np.nan_to_num(gaps, posinf=0)
    gaps = np.where((abs(finite - finite.round()) < ROUNDING) & (finite > 0.5), finite.round(), gaps)
    counts = np.ceil(finite / longest - ROUNDING if longest else finite - JITTER).clip(1).astype(int)
    require_within("rows in one call, counting those in gaps", counts.sum())
    return Ticks(np.repeat(gaps / counts, counts), counts.cumsum() - 1, step, clock.shifts(run.times, counts))


def _step_for(clock: Clock, run: Run) -> float:
    """A model that was trained without times takes the controls' step, or else the first sensor's."""
    if clock.kind != "rows":
        return clock.step_for(run)
    paces = [own for role in INPUTS[::-1] for other, own in run.clocks if other == role and own.sum() > 1]
    if paces:
        return clock.step_for(Run({}, run.take(paces[0]).times))
    if kind_of(run.times) == "dates":
        raise InputError("the model was trained without times, so it cannot tell how many seconds a step is")
    return clock.step


def held(controls: Array, elapsed: Array) -> Array:
    """Each control (tick, control) over the whole interval that it drives, which ends at its own time.

    That is at most one step, or one of its own usual gaps. Where no later control reaches, the last one lasts as long.
    """
    times, filled = np.where(np.isinf(elapsed), 1e6, elapsed).cumsum(), controls.copy()
    for column, own in zip(controls.T, filled.T, strict=True):
        if not len(given := np.flatnonzero(np.isfinite(column))):
            continue
        stamps = times[given]
        reach = max(np.median(np.diff(stamps)) if len(given) > 2 else 1, 1) - ROUNDING
        later = stamps.searchsorted(times)
        for nearest in ((later - 1).clip(0), later.clip(max=len(given) - 1)):
            is_reached = abs(stamps[nearest] - times) < reach
            own[is_reached] = column[given[nearest[is_reached]]]
    return filled
