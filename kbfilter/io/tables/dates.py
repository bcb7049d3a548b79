"""Dates and times of day from text, strictly: a column has one format, and a cell that breaks it is not read.

A stamp is a day and a clock. Each repeats far more than the whole does, so each spelling is parsed only once.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.io.tables.cells import DATE, MONTHS, Column

ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"
ISO_ZONED = ISO + r"(?:Z|[-+]\d\d:?\d\d)"
YEAR_LAST = r"^(\D+\d\d?) (\d\d?:\d\d.*) (\d{4})$"  # as C's ctime writes it
TIME_OF_DAY = re.compile(
    r"(?P<hour>\d\d?)(?:(?P<mark>[:.h-]?)(?P<minute>\d\d|(?<=:)\d)"
    r"(?:(?P=mark)(?P<second>\d\d|(?<=:)\d)(?:[.,](?P<fraction>\d+))?)?)?(?:\s*(?P<half>[ap])\.?m\b\.?)?"
    r"\s*(?P<utc>Z|UTC?|GMT)?\s*(?:(?P<sign>[-+])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?)?"
    r"\s*(?P<zone>(?-i:[A-Z]{1,4}[TZ])|\([^)]*\))?",
    re.IGNORECASE,
)
FIELD = re.compile(r"\d+|[a-z]{3,}|q|w")
MONTH_NUMBERS = {name[:3]: str(number) for number, name in enumerate(MONTHS, 1)}
# The orders that each shape of day allows. Y is four figures, n one or two, and b a month's name.
ORDERS = {
    "Ynn": ("%Y %m %d",),
    "nnY": ("%d %m %Y", "%m %d %Y"),
    "nnn": ("%d %m %y", "%m %d %y", "%y %m %d"),
    "Ybn": ("%Y %m %d",),
    "nbY": ("%d %m %Y",),
    "bnY": ("%m %d %Y",),
    "nbn": ("%d %m %y", "%y %m %d"),
    "bnn": ("%m %d %y",),
    "Yn": ("%Y %m",),
    "Yb": ("%Y %m",),
    "nY": ("%m %Y",),
    "bY": ("%m %Y",),
    "bn": ("%m %y",),
    "Yqn": ("%Y q %m",),
    "qnY": ("q %m %Y",),
    "Ywn": ("%G w %V",),
}
NOT_READ = np.iinfo(np.int64).min  # the integer that NumPy takes for NaT
DAY_SECONDS = 86_400


class Clocks(NamedTuple):
    """Times of day (row,)."""

    elapsed: Array  # since midnight, or NaT where a cell cannot be read
    offset: Array  # east of Greenwich, or NaT where the cell does not say
    zones: frozenset[str] = frozenset()  # abbreviations such as CST, which stand for no one offset


def iso_dates(text: Column) -> "Column | None":
    """The usual spelling, which pandas reads strictly and ten times as fast. None if any cell is spelled otherwise."""
    for pattern in (ISO, ISO_ZONED):
        if text.iloc[:1].str.fullmatch(pattern).all() and text.str.fullmatch(pattern).all():
            dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=pattern is ISO_ZONED, cache=False)
            return None if dates.hasnans else dates
    return None


def days_and_clocks(text: Column) -> tuple[Column, Column]:
    """Each cell's two parts. A day alone has an empty clock, and what is not a date is all day."""
    if text.iloc[:1].str.match(YEAR_LAST).any():
        text = text.str.replace(YEAR_LAST, r"\1 \3 \2", regex=True)
    days = []
    clocks = []
    lead = day = "\n"  # the last date's text before its clock, which the next most often shares
    for cell in text.fillna("").tolist():
        if cell.startswith(lead):
            clock = cell[len(lead) :] or "?"
        elif (found := DATE.fullmatch(cell)) and found["clock"]:
            lead = cell[: found.start("clock")]
            day, clock = found.group("day", "clock")
        else:
            lead = "\n"
            day = found["day"] if found else cell
            clock = ""
        days.append(day)
        clocks.append(clock)
    return pd.Series(days, text.index, object), pd.Series(clocks, text.index, object)


def formatted(text: Column, layout: str) -> Column:
    """By a format of strptime. A week with no day is its Monday."""
    if re.search("%[VWU]", layout) and not re.search("%[uwaA]", layout):
        text = text + " 1"
        layout += " %u"
    try:
        return pd.to_datetime(text, format=layout, errors="coerce", utc="%z" in layout)
    except (ValueError, re.error) as error:
        raise InputError(f"the date format {layout} cannot be used ({error})") from None


def day_readings(text: Column) -> dict[str, Column]:
    """The days under each order of day, month and year that the column's commonest shape leaves open."""
    codes, spellings = pd.factorize(text)
    shaped = [_shaped(spelling) for spelling in spellings]
    counts = Counter(shape for shape, _ in shaped if shape in ORDERS)
    usual = max(counts, key=counts.__getitem__, default="Ynn")
    fields = pd.Series([own if shape == usual else "" for shape, own in shaped], dtype=object)
    readings = {order: formatted(fields, order) for order in ORDERS[usual]}
    spans = {order: days.max() - days.min() for order, days in readings.items() if days.notna().any()}
    # Two-digit years come first so seldom that this reading counts only if it makes the table shorter.
    if "%y %m %d" in spans and any(span <= spans["%y %m %d"] for o, span in spans.items() if o != "%y %m %d"):
        del readings["%y %m %d"]
    # Jan 15 and Jan 16 are more likely days with no year than months a year apart.
    if "%m %y" in spans and not readings["%m %y"].diff().abs().median() < pd.Timedelta(days=360):
        readings["%m %y"] = readings["%m %y"].shift(len(fields))
    return {order: days.take(codes).set_axis(text.index) for order, days in readings.items()}


def _shaped(day: str) -> tuple[str, str]:
    """A day's key in `ORDERS`, and its fields as numbers between spaces."""
    if not DATE.fullmatch(f"{day} 00"):
        return "", ""
    fields = [day[:4], day[4:6], day[6:]] if day.isdigit() else FIELD.findall(day.lower())
    shape = "".join(map(_kind, fields))
    if "q" in shape:  # a quarter stands for its first month
        place = shape.index("q") + 1
        fields[place] = str(3 * int(fields[place]) - 2)
    return shape, " ".join(MONTH_NUMBERS.get(field[:3], field) for field in fields)


def _kind(field: str) -> str:
    if field.isdigit():
        return {1: "n", 2: "n", 4: "Y"}.get(len(field), "?")
    return "b" if field[:3] in MONTH_NUMBERS else field


def read_clocks(text: Column) -> Clocks:
    """An empty clock is midnight, and 24:00 is the end of its day."""
    codes, spellings = pd.factorize(text.fillna("?"))
    parsed = [_clock(spelling or "0") for spelling in spellings.tolist()]
    elapsed = np.array([own[0] for own in parsed], np.int64).view("m8[ns]")
    offset = np.array([own[1] for own in parsed], np.int64).view("m8[s]")
    if not (elapsed[~np.isnat(elapsed)] % np.timedelta64(1, "us")).any():
        elapsed = elapsed.astype("m8[us]")  # nanoseconds reach only from 1678 to 2262
    return Clocks(elapsed[codes], offset[codes], frozenset(own[2] for own in parsed) - {""})


def _clock(text: str) -> tuple[int, int, str]:
    """Nanoseconds since midnight, seconds east of Greenwich, and the zone's abbreviation if that is all it has."""
    if not (found := TIME_OF_DAY.fullmatch(text)):
        return NOT_READ, NOT_READ, ""
    hour, _, minute, second, fraction, half, utc, sign, hours, minutes, zone = found.groups("")
    seconds = 3600 * int(hour) + 60 * int(minute or 0) + int(second or 0)
    if int(minute or 0) > 59 or int(second or 0) > 60 or seconds > DAY_SECONDS or (half and int(hour) > 12):
        return NOT_READ, NOT_READ, ""
    if half:
        seconds = seconds % (DAY_SECONDS // 2) + (DAY_SECONDS // 2) * (half in "pP")
    elapsed = seconds * 10**9 + int(fraction[:9].ljust(9, "0"))
    if sign:
        return elapsed, int(f"{sign}1") * (3600 * int(hours) + 60 * int(minutes or 0)), ""
    return (elapsed, 0, "") if utc else (elapsed, NOT_READ, zone)
