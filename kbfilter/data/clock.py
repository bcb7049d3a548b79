"""From time labels to steps. Jitter is one step, a gap is missing rows, and uneven steps are measured."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import LONGEST_GAP, require_within
from kbfilter.core.tags import stored
from kbfilter.data.calendars import DAY, STRAYS, Calendar, dates_after, find_calendar, seasons_of, wall_clock
from kbfilter.data.sequences import Run, is_row_count
from kbfilter.data.times import comparable
from kbfilter.data.zones import in_zone, zone_name

JITTER = 0.25
EARLIEST = 0.52
PUNCTUAL = 0.005  # steps; the least jitter that is allowed for
LONGEST_LOCAL_STEP = 7200.0  # seconds; a change of the clocks is too small a part of a longer step to follow
COUNTABLE = 8  # steps; a longer gap need not be a whole number of them


class OffGridError(InputError):
    """The rows are not whole steps apart."""


class Ticks(NamedTuple):
    """A run's rows, with hidden ones where its gaps are."""

    elapsed: Array  # (tick,)
    shown: Array  # (row,) each real row's tick
    step: float | None = None  # in the run's own labels, where its rows were off the grid of whole steps
    shifts: Array | None = None  # (tick,) as in `Rows`
    events: Array | None = None  # (row,) which rows only mark an event; None if there is none

    def spread(self, values: Array) -> Array:
        if len(self.shown) == len(self.elapsed):
            return values
        spread = np.full((len(self.elapsed), values.shape[1]), np.nan, values.dtype)
        spread[self.shown] = values
        return spread


def kind_of(times: "pd.Index[Any] | None") -> str:
    """Labels that are not times, such as words, count as rows."""
    if times is None or is_row_count(times):
        return "rows"
    if isinstance(times, pd.PeriodIndex):
        return "numbers"
    return {"M": "dates", "m": "numbers", "i": "numbers", "u": "numbers", "f": "numbers"}.get(times.dtype.kind, "rows")


def intervals(run: Run) -> Array:
    """The time (row − 1,) from each row to the next, in seconds for dates."""
    times = run.times
    if times is None or (kind_of(times) == "rows" and not is_row_count(times)):
        return np.ones(max(len(run) - 1, 0))
    if times.hasnans:
        raise InputError(f"the time is missing in {run.place(int(times.isna().argmax()))}")
    if times.dtype.kind in "Mm":
        gaps = np.diff(times.to_numpy(cast(Any, times.dtype).base)) / np.timedelta64(1, "s")  # zoned dates give UTC
    else:
        numbers = (
            times.asi8
            if isinstance(times, pd.PeriodIndex)
            else times.to_numpy(float if times.dtype.kind == "f" else np.int64)
        )
        gaps = np.diff(numbers).astype(float)
    if not (is_fine := (gaps > 0) & (gaps < np.inf)).all():
        row = int(is_fine.argmin()) + 1
        raise InputError(
            f"times must increase, but {run.place(row)} has {times.name or 'time'} {times[row]} after "
            f"{times[row - 1]}; sort the rows, drop repeats, or mark separate runs in a sequence column"
        )
    return np.asarray(gaps)


@stored("clock")
@dataclass(frozen=True)
class Clock:
    kind: str  # "rows", "numbers" or "dates"
    step: float
    uneven: tuple[float, float] | None = None  # the range of steps that the motion has learned, if they vary
    calendar: Calendar | None = None  # if there is one, the step is in its seconds
    seasons: tuple[float, ...] = ()  # the periods, in rows, that the dates suggest
    zone: str | None = None  # whose changes of the clocks a plain series' seasons may follow
    jitter: float | None = None  # in steps, how far a plain series' even stamps may be off their grid

    @classmethod
    def fit(cls, runs: Sequence[Run], is_series: bool = False) -> "Clock":
        timed = [run for run in runs if kind_of(run.times) != "rows"]
        kinds = {kind_of(run.times) for run in timed}
        if len(kinds) > 1:
            raise InputError("some sequences are timed by dates and others by numbers")
        gaps = np.concatenate([intervals(run) for run in timed or runs])
        if not len(gaps):
            return cls("rows", 1.0)
        kind = kinds.pop() if kinds else "rows"
        clock, labels = cls.of_gaps(kind, gaps), [run.times for run in timed if run.times is not None]
        if kind == "dates" and (calendar := find_calendar(labels, clock.step, is_series)):
            gaps = np.concatenate([cls(kind, clock.step, None, calendar).intervals(run) for run in timed])
            if (gaps > 0).all() and not (kept := cls.of_gaps(kind, gaps)).uneven:
                clock = cls(kind, calendar.even(kept.step), None, calendar)
        if is_series and labels and not clock.uneven:
            clock = clock._for_series(timed)
        seconds = clock.step * _unit(labels[0]) if labels and not clock.uneven else 0
        return replace(clock, seasons=seasons_of(seconds, clock.calendar)) if seconds else clock

    def _for_series(self, runs: Sequence[Run]) -> "Clock":
        """With the stamps' jitter and their zone. A calendar keeps local time by itself."""
        misfit = _misfit(np.concatenate([self.intervals(run) for run in runs]) / self.step)
        jitter = min(PUNCTUAL + 3 * float(np.quantile(misfit, 0.9)), JITTER)
        times = runs[0].times
        if self.calendar or self.step > LONGEST_LOCAL_STEP or not isinstance(times, pd.DatetimeIndex) or not times.tz:
            return replace(self, jitter=jitter)
        zone = zone_name(times)
        return replace(self, jitter=jitter, zone=None if zone.startswith("UTC") else zone)

    @classmethod
    def of_gaps(cls, kind: str, gaps: Array) -> "Clock":
        """The step is the typical gap or, where rows often drop out, the typical short one."""
        for guess in np.quantile(gaps, [0.5, 0.1], method="nearest"):
            step = float(np.median(gaps[abs(gaps / guess - 1) < 0.45]))
            ratios = gaps / step
            is_off, is_counted = _misfit(ratios) > JITTER, ratios < COUNTABLE
            is_left = ~_is_displaced(ratios) | (is_off[is_counted].mean() > 0.25)
            if (is_off & is_left)[is_counted].mean() < 0.05 and not (is_left & (ratios < EARLIEST)).any():
                return cls(kind, step)
        step = float(np.median(gaps))
        return cls(kind, step, (float(gaps.min() / step), float(np.quantile(gaps, 0.995, method="nearest") / step)))

    def step_for(self, run: Run) -> float:
        """One step in this run's own labels."""
        kind = kind_of(run.times)
        if kind == self.kind:
            return self.step
        if kind == "rows":
            if self.uneven:
                raise InputError("the model was trained on uneven time steps, so it needs time labels")
            return 1.0
        if self.kind != "rows":
            raise InputError(f"the model was trained on times given as {self.kind}, but these are {kind}")
        return self.step if len(run) < 2 else Clock.fit([run]).step

    def ticks(self, run: Run, step: float | None = None, longest: int = LONGEST_GAP) -> Ticks:
        """After more than `longest` missing steps, the run starts afresh."""
        if run.times is None and not self.uneven:
            shifts = np.zeros(len(run)) if self.zone else None
            return Ticks(np.r_[np.inf, np.ones(len(run))][: len(run)], np.arange(len(run)), shifts=shifts)
        counts, lengths = self.steps(run, step)
        is_long = counts > longest + 1
        counts = np.r_[1, np.where(is_long, 1, counts)][: len(run)].astype(int)
        require_within("rows in one call, counting those in gaps", counts.sum())
        lengths = np.r_[np.inf, np.where(is_long, np.inf, lengths)][: len(run)]
        return Ticks(np.repeat(lengths, counts), counts.cumsum() - 1, shifts=self.shifts(run.times, counts))

    def shifts(self, times: "pd.Index[Any] | None", counts: Array) -> Array | None:
        """(tick,) the steps by which the clocks went forward. `counts` (row,) ticks lead to each of the `times`."""
        if self.zone is None:
            return None
        shifts = np.zeros(counts.sum())
        if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
            offsets = (wall_clock(times, self.zone) - wall_clock(times, "UTC")) / np.timedelta64(1, "s")
            shifts[counts.cumsum()[1:] - 1] = np.diff(offsets) / self.step
        return shifts

    def shifts_after(self, recent: "pd.Index[Any] | None", times: "pd.Index[Any]") -> Array | None:
        """(row,) likewise, for `times` that follow the labels `recent` a step apart."""
        if self.zone is None or recent is None:
            return None
        return cast(Array, self.shifts(appended(recent[-1:], times), np.ones(1 + len(times), int)))[1:]

    def steps(self, run: Run, step: float | None = None) -> tuple[Array, Array]:
        """How many steps (row − 1,) lead to each later row, and how long they are."""
        step = step or self.step_for(run)
        ratios = self.intervals(run) / step
        if self.uneven:
            counts = np.where(ratios <= self.uneven[1] * 1.001, 1, np.maximum(ratios.round(), 2))
            return counts, ratios / counts
        self._require_even(run, ratios, step)
        # Stamps come late more often than early, and a live run cannot wait for the next one to tell.
        is_late = (ratios > 1 + JITTER) & (ratios < 2 - JITTER)
        is_late[1:] &= ~is_late[:-1]
        return np.where(is_late, 1, ratios.round().clip(1)), np.ones(len(ratios))

    def measuring(self) -> "Clock":
        """One that takes every gap as it is, for a given motion that is told the elapsed time."""
        kind = "numbers" if self.kind == "rows" else self.kind
        return replace(self, kind=kind, uneven=self.uneven or (0.0, 1 + JITTER))

    def known_step(self, run: Run) -> float | None:
        """None while a model trained without times has seen too little of this run's."""
        is_unknown = self.kind == "rows" != kind_of(run.times) and len(run.times if run.times is not None else ()) < 2
        return None if is_unknown else self.step_for(run)

    def ticks_after(self, recent: "pd.Index[Any] | None", run: Run, step: float | None) -> Ticks:
        """For rows that continue a run whose last labels were `recent`."""
        if recent is None or run.times is None or kind_of(recent) != kind_of(run.times):
            if recent is None and kind_of(run.times) == "rows" and not self.uneven:
                ticks = self.ticks(run)
                return ticks._replace(elapsed=np.r_[1, ticks.elapsed[1:]])
            raise InputError("these rows must be timed in the same way as the ones before")
        # Two labels, as a short gap is in order after a late stamp.
        times, before = appended(recent[-2:], run.times), len(recent[-2:])
        ticks = self.ticks(Run({}, times, positions=np.arange(-before, len(run))), step)
        first = ticks.shown[before - 1] + 1
        shifts = None if ticks.shifts is None else ticks.shifts[first:]
        return Ticks(ticks.elapsed[first:], ticks.shown[before:] - first, shifts=shifts)

    def following(self, times: "pd.Index[Any]", step: float | None, count: int) -> "pd.Index[Any]":
        """The `count` labels after `times`, on the calendar if there is one."""
        ahead, last, step = np.arange(1, count + 1), times[-1], step or self.step
        if isinstance(times, pd.PeriodIndex):
            return pd.PeriodIndex.from_ordinals(last.ordinal + (ahead * step).round().astype(int), freq=last.freqstr)
        if isinstance(times, pd.DatetimeIndex):
            # A model that was trained without a calendar has only these few dates to go by.
            clock = self if self.calendar or self.uneven or step < 0.9 * DAY else Clock.fit([Run({}, times)])
            if clock.calendar and abs(clock.step / step - 1) < JITTER:
                return dates_after(clock.calendar, times, clock.step, count)
        if times.dtype.kind not in "Mmiuf":
            return pd.Index(ahead)
        stride: Any = int(step) if times.dtype.kind in "iu" and float(step).is_integer() else step
        if times.dtype.kind in "Mm":
            stride = pd.Timedelta(seconds=step).round("us" if step > 1e-3 else "ns")
        future: pd.Index[Any] = pd.Index(ahead) * stride + last
        return future.rename(times.name)

    def planned(self, recent: "pd.Index[Any]", times: "pd.Index[Any]", step: float | None) -> Array:
        """The elapsed steps (row,) of future rows, whose labels must carry straight on from `recent`."""
        expected = self.following(recent, step, len(times))
        with suppress(InputError, TypeError):
            if kind_of(recent) == kind_of(times) == kind_of(joined := appended(recent[-1:], times)):
                ratios = self.intervals(Run({}, joined)) / (step or self.step)
                drift = abs(ratios.cumsum() - np.arange(1, len(times) + 1))
                if (ratios <= self.uneven[1] * 1.001 if self.uneven else drift <= 0.48).all():
                    return ratios if self.uneven else np.ones(len(times))
        raise InputError(
            f"the future_controls must be for the steps from {expected[0]} to {expected[-1]}; "
            "label them so, or give them without times"
        )

    def intervals(self, run: Run) -> Array:
        """On the calendar. A stray row outside it, such as one working Saturday, is a step of its own."""
        gaps = intervals(run)
        if self.calendar is None or not isinstance(run.times, pd.DatetimeIndex):
            return gaps
        seconds = self.calendar.seconds(wall_clock(run.times, self.calendar.zone))
        if (is_stray := np.isnan(seconds)).sum() > 2 + 2 * STRAYS * len(run):
            row = int(is_stray.argmax())
            raise InputError(
                f"{run.place(row)} falls on {run.times[row]:%A %Y-%m-%d %H:%M}, outside the days and hours that the "
                "model was trained on; drop such rows, or train on them too"
            )
        return np.where(is_stray[1:] | is_stray[:-1], np.minimum(gaps, self.step), np.diff(seconds))

    def _require_even(self, run: Run, ratios: Array, step: float) -> None:
        misfit = _misfit(ratios)
        is_off = (ratios < EARLIEST) | ((misfit > 0.48) & (np.r_[0, misfit[:-1]] > JITTER))
        is_off &= ~_is_displaced(ratios)
        if len(ratios) >= 8 and (misfit > JITTER).mean() > 0.25:
            is_off |= misfit > JITTER
        if run.positions is not None:
            is_off &= run.positions[1:] >= 0  # the others were passed in an earlier call
        if is_off.any():
            row = int(is_off.argmax())
            raise OffGridError(
                f"{run.place(row + 1)} comes {ratios[row] * step:.4g} after the last, but the model moves in even "
                f"steps of {step:.4g}; resample the data, or train on times as uneven as these"
            )


def appended(recent: "pd.Index[Any]", times: "pd.Index[Any]") -> "pd.Index[Any]":
    recent = comparable(recent, times) if times.dtype.kind == "M" else recent
    return recent.append(times).rename(times.name)


def _misfit(ratios: Array) -> Array:
    return np.where(ratios < COUNTABLE, abs(ratios - ratios.round().clip(1)), 0)


def _is_displaced(ratios: Array) -> Array:
    """The gaps on both sides of one late or early stamp: one is short, and together they make whole steps."""
    both, is_off = ratios[1:] + ratios[:-1], abs(ratios - 1) > JITTER
    is_pair = (np.minimum(ratios[1:], ratios[:-1]) < 1 - JITTER) & is_off[1:] & is_off[:-1]
    is_pair &= abs(both - both.round().clip(2)) <= JITTER
    return np.asarray(np.r_[is_pair, False] | np.r_[False, is_pair])[: len(ratios)]


def _unit(times: "pd.Index[Any]") -> float:
    """The seconds in one unit of `intervals`, or 0 for plain numbers."""
    if isinstance(times, pd.PeriodIndex):
        ends = pd.PeriodIndex.from_ordinals([0, 48], freq=times.freqstr).to_timestamp()  # whole leap cycles
        return (ends[1] - ends[0]).total_seconds() / 48
    return float(times.dtype.kind in "Mm")


@stored("moment")
@dataclass(frozen=True)
class Moment:
    """A few time labels, in a form that can be saved."""

    labels: tuple[str | int | float, ...]
    dtype: str
    name: str | None

    @classmethod
    def of(cls, times: "pd.Index[Any]") -> "Moment":
        labels = times.tolist() if times.dtype.kind in "iuf" else map(str, times)
        is_zoned = isinstance(times, pd.DatetimeIndex) and times.tz is not None
        dtype = f"datetime64[{cast(Any, times).unit}, {zone_name(cast(Any, times))}]" if is_zoned else str(times.dtype)
        return cls(tuple(labels), dtype, None if times.name is None else str(times.name))

    def times(self) -> "pd.Index[Any]":
        if zoned := re.fullmatch(r"datetime64\[(\w+), (.*)\]", self.dtype):
            dates = pd.to_datetime(list(map(str, self.labels)), utc=True, format="ISO8601")
            return in_zone(dates.as_unit(cast(Any, zoned[1])), zoned[2]).rename(self.name)
        return pd.Index(self.labels, name=self.name).astype(self.dtype)
