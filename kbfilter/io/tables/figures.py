"""Dates that are written as plain numbers, such as 202312 or Excel's 45292.5, told from numbers that only count."""

import re

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.io.tables.cells import Column
from kbfilter.io.tables.dates import DAY_SECONDS, formatted

EXCEL = "excel"  # these two may be given as the date format
NUMBERS = "numbers"
# By their count of figures. Other numbers almost never fit these in every row.
YEAR_FIRST = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Counters fit these often enough that the user is asked.
DOUBTFUL = {
    3: ("%H%M",),
    4: ("%H%M",),
    5: ("%H%M%S", "%y%j", "%d%m%y", "%m%d%y"),
    6: ("%G%V", "%y%m%d", "%H%M%S", "%d%m%y", "%m%d%y"),
    7: ("%Y%j",),
    8: ("%d%m%Y", "%m%d%Y"),
    10: ("%y%m%d%H%M",),
    12: ("%y%m%d%H%M%S",),
}
WIDTHS = {"Y": 4, "G": 4, "j": 3}  # every other field has two figures
YEARS = (1700, 2100)
EXCEL_EPOCH = pd.Timestamp("1899-12-30")  # right from March 1900 on, after Excel's leap day that never was
EXCEL_DAYS = (18_264, 54_789)  # 1950 to 2050, which leaves out today's modified Julian dates
# Seconds between loggers' rows that are no round fraction of a day.
USUAL_STEPS = (
    1,
    2,
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    900,
    1200,
    1800,
    *(3600 * hours for hours in range(24) if hours % 3),
)
SAYS_DATE = re.compile("date|datum|fecha", re.IGNORECASE)
JUDGED_ROWS = 5000


def from_figures(numbers: Column, layout: str) -> Column:
    """The dates that `numbers` spell, with NaT where they spell none."""
    if layout == EXCEL:
        seconds = numbers.where(numbers.between(1, 100_000)) * DAY_SECONDS
        is_quick = 0 < seconds.diff().abs().median() < 0.9
        milliseconds = (1000 * seconds).round(0 if is_quick else -3)  # the last decimal of a day is only rounding
        return EXCEL_EPOCH + pd.to_timedelta(milliseconds, "ms")
    whole = numbers.where((numbers % 1 == 0) & (numbers.abs() < 10**18), -1).astype("int64")
    # strptime lets a field have one figure, and would read 202313 as 3 January. Spaces keep the fields apart.
    fields = layout.split("%")[1:]
    places = np.cumsum([WIDTHS.get(field, 2) for field in fields][::-1])[::-1]
    text = (whole // 10 ** places[1]).astype(str).str.zfill(places[0] - places[1])
    for high, low in zip(places[1:], [*places[2:], 0], strict=True):
        text = text + " " + (whole % 10**high // 10**low).astype(str).str.zfill(high - low)
    return formatted(text, " ".join(f"%{field}" for field in fields))


def sure_layout(name: str, numbers: Column, expects_dates: bool = False) -> str | None:
    """The format of numbers that can hardly be anything but dates. Only the first rows are judged."""
    if (numbers := numbers.iloc[:JUDGED_ROWS].dropna()).empty or not numbers.between(0, 10**14).all():
        return None
    steps = _steps(numbers)
    if numbers.between(*EXCEL_DAYS).all():
        return EXCEL if expects_dates or SAYS_DATE.search(name) or _are_days(numbers, steps) else None
    layout = YEAR_FIRST.get(figures := _figures(numbers))
    if not (layout and (numbers // 10 ** (figures - 4)).between(*YEARS).all()):
        return None
    # A count of milliseconds in steps of 100 would pass for the same month of every year.
    if layout == "%Y%m" and len(steps) and steps.min() > 90 and not (expects_dates or SAYS_DATE.search(name)):
        return None
    if _fits(numbers, layout):
        return layout
    # With a few faulty cells, such as month 13 for the year's total, they still jump as only dates do.
    dates = from_figures(numbers, layout)
    return layout if dates.notna().mean() > 0.9 and is_steadier(dates.dropna(), numbers[dates.notna()]) else None


def doubtful_layout(numbers: Column) -> str | None:
    """A format under which the numbers are all dates, and keep a steadier pace than they do as numbers."""
    numbers = numbers.iloc[:JUDGED_ROWS]
    if len(steps := _steps(numbers)) < 2 or not _irregular(steps):
        return None
    for layout in DOUBTFUL.get(_figures(numbers), ()):
        if _fits(numbers, layout) and is_steadier(from_figures(numbers, layout), numbers):
            return layout
    return None


def is_steadier(times: Column, numbers: Column) -> bool:
    """Whether the `times` that some `numbers` spell have fewer irregular steps than the numbers have."""
    return _irregular(_steps(times)) < _irregular(_steps(numbers))


def _figures(numbers: Column) -> int:
    return len(str(int(numbers.max())))


def _fits(numbers: Column, layout: str) -> bool:
    # The first few rule out nearly every wrong format, and at once.
    return all(from_figures(own, layout).notna().all() for own in (numbers.iloc[:70], numbers))


def _steps(times: Column) -> Array:
    steps = abs(np.diff(times.to_numpy()).astype(float))
    return np.asarray(steps[steps > 0])


def _irregular(steps: Array) -> int:
    """How many steps are far from the usual one."""
    return int((abs(steps / np.median(steps) - 1) > 0.25).sum()) if len(steps) else 0


def _are_days(numbers: Column, steps: Array) -> bool:
    """Whether, counted in days, the steps are months, working days or a round number of seconds."""
    if len(steps) < 2:
        return False
    usual = steps[abs(steps / np.quantile(steps, 0.5, method="nearest") - 1) < 0.25]
    is_monthly = {30, 31} <= set(usual) <= {28, 29, 30, 31}
    is_weekdays = (steps == 3).sum() > 2 and set(numbers % 7) == {2, 3, 4, 5, 6}  # Excel's day 0 is a Saturday
    return is_monthly or bool(is_weekdays or np.isclose(usual.mean() * DAY_SECONDS, USUAL_STEPS, rtol=1e-3).any())
