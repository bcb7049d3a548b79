"""Calendars, on which months are equally long and no time passes while the doors are closed.

A calendar turns dates into seconds of its own time, so that the clock can count even steps in them, and it names the
dates that come next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.data.zones import in_zone, zone_name

DAY = 86_400.0
YEAR = 365.25 * DAY
MONTH = YEAR / 12
EVERY_DAY = "1111111"  # a week mask, from Monday
STRAYS = 0.05  # the share of rows that may fall outside the calendar


@stored("weeks")
@dataclass(frozen=True)
class Weeks:
    """Some or all days of the week, and some or all hours of those days."""

    zone: str | None
    mask: str = EVERY_DAY
    opens: float = 0.0  # seconds after midnight
    length: float = DAY  # seconds from then until closing

    @classmethod
    def fit(cls, runs: Sequence[Array], zone: str | None, step: float) -> "Weeks | None":
        days, hours = _days_and_hours(np.concatenate(runs))
        is_daily = step > 0.9 * DAY
        if is_daily and np.ptp(hours) > DAY / 4:
            return None
        spans = np.concatenate([np.arange(run[0], run[-1] + np.timedelta64(1, "D"), dtype="M8[D]") for run in runs])
        met = np.concatenate([np.unique(run.astype("M8[D]")) for run in runs])
        passed, seen = (np.bincount(_weekday(part), minlength=7) for part in (spans, met))
        is_closed = (passed >= 2) & (seen <= passed / 4)
        # A day is closed only if the others are kept nearly without fail. Otherwise rows just drop out.
        is_kept = seen[~is_closed].sum() > 0.8 * passed[~is_closed].sum() and is_closed.sum() < 6
        is_closed &= is_kept and seen[is_closed].sum() <= STRAYS * len(met)
        mask, length = _mask(~is_closed), float(np.ptp(hours) + step)
        if not is_daily and length < DAY and len(met) > 3 and len(days) * step > 0.8 * len(met) * length:
            return cls(zone, mask, float(hours.min()), length)
        return cls(zone, mask) if is_daily or is_closed.any() else None

    @property
    def cycles(self) -> tuple[float, ...]:
        """A day, a week and a year, in this calendar's seconds."""
        week = self.mask.count("1") * self.length
        return self.length, week, week * YEAR / (7 * DAY)

    def even(self, step: float) -> float:
        return round(step / DAY) * DAY if step > 0.9 * DAY else step

    def seconds(self, dates: Array) -> Array:
        """NaN while closed."""
        days, hours = _days_and_hours(dates)
        since = hours - self.opens + 0.01 * (self.length < DAY) * self.length  # a stamp may be a little early
        is_open = np.is_busday(days, self.mask) & (since >= 0) & (since < self.length)
        return np.where(is_open, np.busday_count(np.datetime64(0, "D"), days, self.mask) * self.length + hours, np.nan)

    def following(self, dates: Array, step: float, count: int) -> Array:
        day, hour = _days_and_hours(dates[-1:])
        steps, hour = step * np.arange(1, count + 1), np.minimum(hour - self.opens, self.length - 1e-6)
        later = (hour + steps + min(step, DAY) / 2 * (self.length < DAY)) // self.length
        days = np.busday_offset(day, later.astype(int), "backward", self.mask)
        return np.asarray(days + ((self.opens + hour + steps - later * self.length) * 1e6).round().astype("m8[us]"))


@stored("months")
@dataclass(frozen=True)
class Months:
    """The same days of each month, quarter or year, perhaps moved to the nearest working day or Friday."""

    zone: str | None
    days: tuple[int, ...]  # 31 is any month's last
    mask: str = EVERY_DAY
    forward: bool = True  # which way a date moves to meet the mask

    @classmethod
    def fit(cls, runs: Sequence[Array], zone: str | None, step: float) -> "Months | None":
        dates = np.unique(np.concatenate(runs).astype("M8[D]"))[-240:]
        months = dates.astype("M8[M]")
        numbers = (dates - months).astype(int) + 1
        if step < 0.9 * MONTH:
            days = np.unique(np.where((dates + 1).astype("M8[M]") > months, 31, numbers))
            return cls(zone, tuple(days.tolist())) if len(days) == round(MONTH / step) < len(dates) / 2 else None
        masks = (EVERY_DAY, "1111100", _mask(np.arange(7) == _weekday(dates)[-1]))
        rules = [cls(zone, (day,), *way) for *way, day in product(masks, (True, False), (31, *range(1, 31)))]
        misses = np.array([abs(rule._dates(months) - dates).astype(int) for rule in rules])
        best = int(misses.sum(1).argmin())
        gaps = np.concatenate([np.diff(run.astype("M8[D]")) for run in runs]).astype(int)
        is_fixed = not (gaps % max(gaps.min(), 1)).any()  # every 28 or 30 days, say
        is_exact = not misses[best].any() and (rules[best].mask == EVERY_DAY or not is_fixed)
        return rules[best] if is_exact or (not is_fixed and np.quantile(misses[best], 1 - STRAYS) <= 3) else None

    @property
    def cycles(self) -> tuple[float, ...]:
        return (YEAR,)

    def even(self, step: float) -> float:
        return MONTH / len(self.days) if len(self.days) > 1 else max(round(step / MONTH), 1) * MONTH

    def seconds(self, dates: Array) -> Array:
        months = dates.astype("M8[M]")
        return np.asarray(MONTH * (months.astype(int) + (dates - months) / ((months + 1).astype("M8[D]") - months)))

    def following(self, dates: Array, step: float, count: int) -> Array:
        days = dates.astype("M8[D]")
        day, months = days[-1], days.astype("M8[M]")
        if len(self.days) == 1 and not np.isin(days, self._dates(months)).any():  # another day than in training
            own = 31 if (days + 1).astype("M8[M]")[-1] > months[-1] else int((day - months[-1]).astype(int)) + 1
            return Months(self.zone, (own,)).following(dates, step, count)
        around = months[-1] + np.arange(-1, 2)
        month = around[abs(self._dates(around) - day).argmin() // len(self.days)]
        later = self._dates(month + np.arange(count + 2) * max(round(step / MONTH), 1))
        nearest = int(abs(later - day).argmin())
        return np.asarray(later[nearest + 1 :][:count] + (dates[-1] - day))

    def _dates(self, months: Array) -> Array:
        first, last = months.astype("M8[D]")[:, None], (months + 1).astype("M8[D]")[:, None] - 1
        dates = np.minimum(first + np.array(self.days) - 1, last).ravel()
        return np.asarray(np.busday_offset(dates, 0, "forward" if self.forward else "backward", self.mask))


Calendar = Weeks | Months


def find_calendar(runs: Sequence["pd.Index[Any]"], step: float, is_series: bool) -> Calendar | None:
    """The calendar of some runs of dates, given their typical gap in seconds.

    A hidden state goes on moving overnight, so only a plain series can have opening hours.
    """
    dated = [pd.DatetimeIndex(times) for times in runs if len(times)]
    zone = None if dated[0].tz is None else zone_name(dated[0])
    if step < (60 if is_series else 0.9 * DAY):
        return None
    walls = [wall_clock(times, zone) for times in dated]
    return (Months.fit(walls, zone, step) if step > 9 * DAY else None) or Weeks.fit(walls, zone, step)


def wall_clock(times: pd.DatetimeIndex, zone: str | None) -> Array:
    """What a clock in the calendar's zone shows."""
    if times.tz is not None:
        times = (in_zone(times, zone) if zone else times).tz_localize(None)
    return times.to_numpy("M8[us]")


def dates_after(calendar: Calendar, times: pd.DatetimeIndex, step: float, count: int) -> pd.DatetimeIndex:
    dates = pd.DatetimeIndex(calendar.following(wall_clock(times, calendar.zone), step, count), name=times.name)
    if times.tz is None:
        return dates
    zone = in_zone(times, calendar.zone).tz if calendar.zone else times.tz
    return dates.tz_localize(zone, np.ones(count, bool), "shift_forward").tz_convert(times.tz)


def seasons_of(step: float, calendar: Calendar | None) -> tuple[float, ...]:
    """The two shortest of a day, a week and a year that span several steps, in steps."""
    periods = (round(cycle / step, 2) for cycle in (calendar or Weeks(None)).cycles)
    return tuple(period for period in periods if period >= 2)[:2]


def _days_and_hours(dates: Array) -> tuple[Array, Array]:
    days = dates.astype("M8[D]")
    return days, (dates - days) / np.timedelta64(1, "s")


def _weekday(days: Array) -> Array:
    return np.asarray((days.astype(int) + 3) % 7)  # 1970 began on a Thursday


def _mask(is_open: Array) -> str:
    return "".join(map(str, is_open.astype(int)))
