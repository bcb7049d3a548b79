"""Put rows that may be late in their places among the recent ones, and filter again from the first that they change."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.data.backlog import Backlog, Checkpoint
from kbfilter.data.clock import intervals, kind_of
from kbfilter.data.fitted import Fitted
from kbfilter.data.sequences import Run
from kbfilter.data.splitting import split_ticks
from kbfilter.data.times import offsets
from kbfilter.recovery.estimate import Estimate


class Replay(NamedTuple):
    estimates: list[Estimate]  # at the new rows, or at the latest time if they were all late
    times: "pd.Index[Any]"  # of those
    backlog: Backlog  # its last checkpoint is where the run has now got to
    recent: "pd.Index[Any]"  # the times of the backlog's rows
    step: float


def replay(fitted: Fitted, backlog: Backlog, recent: "pd.Index[Any] | None", step: float | None, run: Run) -> Replay:
    """`recent` are the times of the backlog's rows, and `step` is the length of one in those, if it is known."""
    schema = fitted.schema
    if run.times is None or kind_of(run.times) == "rows":
        raise InputError("a tracker with a window needs the time of every row")
    intervals(run)  # refuses times that do not rise
    backlog, times, new, first = backlog.with_rows(recent, run.times, schema.cells(run, in_part=True))
    ticks = split_ticks(schema.clock, Run({}, times), None, step)
    assert ticks.step is not None
    ends, start, settled = np.r_[0, ticks.shown + 1], backlog.checkpoints[-1], backlog.settled(times, ticks.step)
    rows = schema.rows(backlog.cells, ticks, start.ticks - ends[start.rows])
    fitted.require_able(rows)
    is_news = offsets(run.times, (times if recent is None else recent[-1:])) >= 0
    shown = new[is_news if run.shown is None else is_news & run.shown]
    shown = shown if len(shown) else np.array([len(times) - 1])
    checkpoints = list(backlog.checkpoints)

    def estimates() -> Iterator[Estimate]:
        # Stopping at the first change and at the window's edge keeps every later replay short.
        for stop in sorted({first, settled, len(times)}):
            if stop > (last := checkpoints[-1]).rows:
                own = ticks.shown[shown[(last.rows <= shown) & (shown < stop)]] - ends[last.rows]
                progress = yield from fitted.filtered(last.progress, rows[ends[last.rows] : ends[stop]], own)
                checkpoints.append(Checkpoint(stop, int(last.ticks + ends[stop] - ends[last.rows]), progress))

    found = list(estimates())
    backlog, gone = replace(backlog, checkpoints=tuple(checkpoints)).without_settled(settled)
    return Replay(found, times[shown], backlog, times[gone:], ticks.step)
