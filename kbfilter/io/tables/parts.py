"""Times that are split over columns for the year, month, day, hour, minute and second."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.io.tables.cells import Column
from kbfilter.io.tables.dates import DAY_SECONDS, formatted

SPELLINGS = {
    "year": "y|yy|yyyy|yr|year|jahr|a[nñ]o|anno|ann[eé]e",
    "quarter": "qtr|quarter",
    "month": "m|mm|mn|mo|mon|mth|mnth|month|monat|mes|mois",
    "day_of_year": "doy|ddd|[jy]day|day.?of.?year|julian.?day",
    "day": "d|dd|dy|da|day|day.?of.?month|tag|d[ií]a|jour",
    "hour": "h|hh|hr|hour|hhmm|hr.?mn|hour.?minute|hour.?ending|stunde|hora|heure",
    "minute": "m|mm|mn|mi|min|minute|minuto",
    "second": "s|ss|sec|second|sekunde",
    "millisecond": "ms|msec|millisecond",
}
PATTERNS = {
    part: re.compile(rf"(?:utc.?)?(?:{spellings})(?:.?utc| ?[(\[].*)?", re.IGNORECASE)
    for part, spellings in SPELLINGS.items()
}
# Each part counts only beside the one before it, since "min" alone is more likely the day's least temperature.
FOLLOWS = {"minute": "hour", "second": "minute", "millisecond": "second"}
OF_THE_DAY = {"hour": (3600, 24), "minute": (60, 60), "second": (1, 61), "millisecond": (1e-3, 1000)}  # unit, most
CENTURY_PIVOT = 69  # as strptime's %y has it


def named_parts(names: Iterable[str]) -> dict[str, str]:
    """The column of each part. Of two named like "mm", the first is the month and the one after the hour the minute."""
    found: dict[str, str] = {}
    for name in names:
        fitting = [part for part, pattern in PATTERNS.items() if part not in found and pattern.fullmatch(name)]
        if fitting := [part for part in fitting if FOLLOWS.get(part) in (None, *found)]:
            found[fitting[-1] if "hour" in found else fitting[0]] = name
    return found


def days_from(parts: Mapping[str, Column]) -> Column:
    """NaT where the numbers make no date. With no month, a day is counted from the start of its year."""
    year = parts["year"]
    year = year.mask(year < 100, year + np.where(year < CENTURY_PIVOT, 2000, 1900))
    day_of_year = parts.get("day_of_year", parts.get("day"))
    if day_of_year is not None and not ("month" in parts and "day" in parts):
        fields = {"%Y": year, "%j": day_of_year}
    else:
        month = parts["month"] if "month" in parts else 3 * parts["quarter"] - 2
        fields = {"%Y": year, "%m": month} | ({"%d": parts["day"]} if "day" in parts else {})
    table = pd.DataFrame(fields).fillna(-1)
    codes = table.groupby(list(fields), sort=False).ngroup().to_numpy()
    distinct = table.drop_duplicates().to_numpy()
    text = pd.Series([" ".join(f"{number:g}" for number in row) for row in distinct.tolist()], dtype=object)
    days = formatted(text, " ".join(fields))
    days = days.where(days.dt.year == distinct[:, 0])  # day 366 of a common year spills over
    return days.take(codes).set_axis(year.index)


def elapsed_from(parts: Mapping[str, Column]) -> Array:
    """The time since midnight (row,), with NaT where a part is out of its range."""
    seconds = np.zeros(len(next(iter(parts.values()))))
    for part, (unit, most) in OF_THE_DAY.items():
        if part in parts:
            seconds += unit * parts[part].where(parts[part].between(0, most)).to_numpy()
    return _as_elapsed(seconds)


def elapsed_from_figures(numbers: Column, has_seconds: bool) -> Array:
    """As `elapsed_from`, for a clock without its colons, such as 930 for half past nine."""
    whole = numbers.where(numbers.between(0, 240_000)).to_numpy() * (1 if has_seconds else 100)
    minutes = whole // 100 % 100
    seconds = whole % 100
    is_valid = (minutes < 60) & (seconds < 60) & (has_seconds | (seconds == 0))
    return _as_elapsed(np.where(is_valid, whole // 10_000 * 3600 + minutes * 60 + seconds, np.nan))


def _as_elapsed(seconds: Array) -> Array:
    return np.asarray(np.where(seconds <= DAY_SECONDS, seconds * 1e6, np.nan).round().astype("m8[us]"))
