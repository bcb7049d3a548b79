"""Which of a table's columns hold its times."""

import re
from collections.abc import Sequence

import pandas as pd

from kbfilter.data.columns import find_name
from kbfilter.io.tables import dates, figures, parts, stamps
from kbfilter.io.tables.cells import CLOCK, DATE, DURATION, SAYS_TIME, Column, share, text_of
from kbfilter.io.tables.sheet import Sheet

SAYS_CLOCK = re.compile("time|hour|hora|heure|zeit|tijd|clock|utc", re.IGNORECASE)
COLON_CLOCK = re.compile(rf"(?=.*[:MmZ]){CLOCK.pattern}")  # 10.30 may just be a number
PADDED = re.compile(r"0\d{3}(?:\d\d)?")
MOSTLY = 0.9
LEAST_DISTINCT = 8  # figures under a name that says nothing are dates only if this many all fit


def find_time(sheet: Sheet, taken: str | None = None) -> str | None:
    """The column that stands for the times of a table with none named time: dates, a year, or a running clock."""
    names = [name for name in sheet.names if name != taken]
    if given := given_parts(sheet):
        return given[0]
    dated = next((name for name in names if holds_dates(sheet, name)), None)
    year = _calendar_parts(sheet).get("year")
    hours = _clock_parts(sheet)
    # With a day but no year, the hours alone would only go round.
    hour = hours[0] if len(hours) > 1 and len(hours[0]) > 1 and "day" not in parts.named_parts(names) else None
    return dated or year or hour or next((name for name in names if _is_running_clock(sheet, name)), None)


def given_parts(sheet: Sheet) -> tuple[str, ...]:
    """The columns that the user or the model has named as the time's, if the table has them all."""
    found = list(map(sheet.named, sheet.notation.time_parts))
    return () if None in found else tuple(filter(None, found))


def holds_dates(sheet: Sheet, name: str) -> bool:
    cells = sheet.cells[name]
    notation = sheet.notation
    if cells.dtype.kind == "M" or (cells.dtype.kind == "O" and share(cells, DATE) > 0.5):
        return True
    is_named = SAYS_TIME.fullmatch(name) or figures.SAYS_DATE.search(name)
    if (
        is_named
        and notation.date_format not in (None, figures.NUMBERS)
        and name not in parts.named_parts(sheet.names).values()
    ):
        return bool(stamps.by_format(sheet, name).notna().mean() > 0.5) and not share(cells, COLON_CLOCK)
    if notation.has_plain_numbers or not _leads_with_figures(cells):
        return False
    first = pd.to_numeric(cells.iloc[: figures.JUDGED_ROWS], errors="coerce")
    layout = figures.sure_layout(name, first, bool(is_named) and notation.time_kind == "dates")
    return bool(layout and (is_named or (layout != figures.EXCEL and first.nunique() >= LEAST_DISTINCT)))


def holds_clock(sheet: Sheet, name: str) -> bool:
    cells = sheet.cells[name]
    pattern = CLOCK if SAYS_CLOCK.search(name) else COLON_CLOCK
    return cells.dtype.kind in "Om" and share(cells, pattern) > MOSTLY


def time_columns(sheet: Sheet, name: str) -> tuple[str, ...]:
    """Where the day and the time of day are in several columns, any one of them stands for all. The day is first."""
    if name in (given := given_parts(sheet)):
        return given
    is_clock = holds_clock(sheet, name) or _is_clock_in_figures(sheet, name)
    calendar = tuple(_calendar_parts(sheet).values())
    day = calendar if name in calendar else ()
    if is_clock or name == parts.named_parts(sheet.names).get("hour"):
        day = next(((other,) for other in sheet.names if other != name and holds_dates(sheet, other)), calendar)
    if not day and holds_dates(sheet, name):  # last, as a clock such as 11.30.00 looks like a date too
        day = (name,)
    if not day:
        hours = _clock_parts(sheet)
        return hours if name in hours[:1] else (name,)
    clock = (name,) if is_clock and name not in day else _clock_columns(sheet, day)
    if clock and are_whole_days(sheet, day):
        return (*day, *clock)
    return day if name in day else (name,)


def _leads_with_figures(cells: Column) -> bool:
    """A quick test, as a table may have thousands of columns."""
    return len(cells) > 0 and re.fullmatch(r"\d{5,14}(?:\.\d*)?", str(cells.iloc[0]).strip()) is not None


def _calendar_parts(sheet: Sheet) -> dict[str, str]:
    """The columns of the year and of its parts down to the day, if they make dates."""
    named = {part: name for part, name in parts.named_parts(sheet.names).items() if part not in parts.OF_THE_DAY}
    if "year" not in named or len(named) < 2 or sheet.cells.empty or sheet.notation.time_kind == "numbers":
        return {}
    named = {"year": named["year"]} | named
    first = sheet.cells.iloc[: figures.JUDGED_ROWS]
    numbers = {part: pd.to_numeric(stamps.month_numbers(first[name]), errors="coerce") for part, name in named.items()}
    # A column named "day" may well hold weekdays.
    numbers = {part: own.astype(float) for part, own in numbers.items() if part == "year" or own.notna().any()}
    if len(named["year"]) == 1 and not numbers["year"].between(*figures.YEARS).all():
        return {}  # y is mostly a coordinate
    is_dated = len(numbers) > 1 and parts.days_from(numbers).notna().mean() > MOSTLY
    return {part: named[part] for part in numbers} if is_dated else {}


def are_whole_days(sheet: Sheet, day: Sequence[str]) -> bool:
    """Whether dates, or their parts, name a day and no time of it."""
    first = sheet.cells[day[0]].iloc[: figures.JUDGED_ROWS].dropna()
    if len(day) > 1:
        return bool({"day", "day_of_year"} & set(parts.named_parts(day)))
    if first.dtype.kind == "M":
        return bool((first == first.dt.normalize()).all())
    if _leads_with_figures(first) and share(first, DATE) == 0:
        numbers = pd.to_numeric(first, errors="coerce")
        return not ((numbers % 1 > 0) | (numbers >= 10**8)).any()
    clocks = dates.days_and_clocks(text_of(first))[1]
    return bool(clocks.str.fullmatch(r"(?:0?0:00(?::00)?|12:00(?::00)? AM)?").all())


def _clock_columns(sheet: Sheet, day: Sequence[str]) -> tuple[str, ...]:
    """The time of day that goes with some days. One under a strange name must tell rows of the same day apart,
    which the time of sunrise does not."""
    others = [name for name in sheet.names if name not in day]
    clocks = [name for name in others if holds_clock(sheet, name) or _is_clock_in_figures(sheet, name)]
    if familiar := [name for name in clocks if SAYS_CLOCK.search(name)]:
        return (familiar[find_name("time", familiar) or 0],)
    hours = _clock_parts(sheet)
    first = sheet.cells.iloc[: figures.JUDGED_ROWS]
    if hours and len(hours[0]) > 1 and (len(day) > 1 or len(hours) > 1):
        return hours
    if not (hours or clocks):
        return ()
    choices = [(), hours, *((name,) for name in clocks)]
    return min(choices, key=lambda own: first[[*day, *own]].duplicated().sum())


def _clock_parts(sheet: Sheet) -> tuple[str, ...]:
    """The columns of the hour and of its parts, if they hold such. A height may be named h too."""
    named = parts.named_parts(sheet.names)
    columns = tuple(named[part] for part in parts.OF_THE_DAY if part in named)
    if not columns:
        return ()
    hours = pd.to_numeric(sheet.cells[columns[0]].iloc[: figures.JUDGED_ROWS], errors="coerce").astype(float)
    is_hour = pd.notna(parts.elapsed_from_figures(hours, has_seconds=False))
    if len(columns[0]) > 1:
        is_hour |= hours.between(0, 24).to_numpy()
    is_spelled = len(columns[0]) > 1 or (hours.max() <= 24 and len(columns) > 1) or "day" in named
    return columns if is_spelled and len(hours) and is_hour.mean() > MOSTLY else ()


def _is_clock_in_figures(sheet: Sheet, name: str) -> bool:
    """Such as 0930. Without its zeros, it must keep a steadier pace as a clock than as a count."""
    if sheet.notation.has_plain_numbers or not (SAYS_TIME.fullmatch(name) and SAYS_CLOCK.search(name)):
        return False
    cells = sheet.cells[name].iloc[: figures.JUDGED_ROWS]
    if cells.empty or cells.dtype.kind not in "Oiuf" or (elapsed := pd.Series(stamps.clock_in_figures(cells))).hasnans:
        return False
    numbers = pd.to_numeric(cells)
    is_clock = numbers.max() >= 100 and figures.is_steadier(stamps.past_midnight(elapsed), numbers)
    return sheet.notation.time_kind == "dates" or share(cells, PADDED) > 0 or bool(is_clock)


def _is_running_clock(sheet: Sheet, name: str) -> bool:
    """A clock that goes one way, as a runner's pace or the time of sunrise does not for long."""
    cells = sheet.cells[name].iloc[: figures.JUDGED_ROWS]
    if cells.dtype.kind != "O" or max(share(cells, COLON_CLOCK), share(cells, DURATION)) <= MOSTLY:
        return False
    steps = stamps.durations(text_of(cells)).dt.total_seconds().diff().dropna()
    return bool(len(steps) and max((steps > 0).mean(), (steps < 0).mean()) > MOSTLY)
