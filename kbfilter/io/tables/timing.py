"""Which of a table's columns hold its times, and the times that they give together."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.columns import find_name
from kbfilter.data.zones import localised
from kbfilter.io.tables import dates, figures, parts
from kbfilter.io.tables.cells import CLOCK, DATE, DURATION, MONTH, NUMBER, SAYS_TIME, Column, share, text_of
from kbfilter.io.tables.dates import MONTH_NUMBERS, Clocks
from kbfilter.io.tables.sheet import Sheet

SAYS_CLOCK = re.compile("time|hour|hora|heure|zeit|tijd|clock|utc", re.IGNORECASE)
COLON_CLOCK = re.compile(rf"(?=.*[:MmZ]){CLOCK.pattern}")  # 10.30 may just be a number
MONTH_NAME = re.compile(MONTH, re.IGNORECASE)
PADDED = re.compile(r"0\d{3}(?:\d\d)?")
MOSTLY = 0.9
LEAST_DISTINCT = 8  # figures under a name that says nothing are dates only if this many all fit
DAY = pd.Timedelta(days=1)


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
    found = [find_name(name, sheet.names) for name in sheet.notation.time_parts]
    return () if None in found else tuple(sheet.names[k] for k in found if k is not None)


def holds_dates(sheet: Sheet, name: str) -> bool:
    cells, notation = sheet.cells[name], sheet.notation
    if cells.dtype.kind == "M" or (cells.dtype.kind == "O" and share(cells, DATE) > 0.5):
        return True
    is_named = SAYS_TIME.fullmatch(name) or figures.SAYS_DATE.search(name)
    if is_named and notation.date_format and name not in parts.named_parts(sheet.names).values():
        return bool(_by_format(sheet, name).notna().mean() > 0.5) and not share(cells, COLON_CLOCK)
    first = pd.to_numeric(cells.iloc[: figures.JUDGED_ROWS], errors="coerce") if _leads_with_figures(cells) else None
    if first is None or notation.time_kind == "numbers" or notation.date_format == figures.NUMBERS:
        return False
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
    clock = () if not day else (name,) if is_clock and name not in day else _clock_columns(sheet, day)
    if clock and are_whole_days(sheet, day):
        return (*day, *clock)
    if not day and name in (hours := _clock_parts(sheet))[:1] and len(hours) > 1:
        return hours
    return day if name in day else (name,)


def read_times(sheet: Sheet, name: str, runs: "Column | None" = None) -> Column:
    """Dates, durations or numbers. Rows with the same label in `runs` follow each other."""
    columns = time_columns(sheet, name)
    try:
        times = _alone(sheet, name) if len(columns) == 1 else _joined(sheet, columns)
    except InputError:
        raise
    except (ValueError, OverflowError, AttributeError) as error:
        raise InputError(f"{sheet.source}, column {name}: the dates cannot be read ({error})") from None
    _require_read(sheet, name, times)
    if (zone := sheet.notation.zone) and times.dtype.kind == "M":
        times = localised(times, zone, runs)
        fault = f"is a time that the clocks skipped in {zone}; if they were not put forward, give --zone an offset"
        sheet.require(columns[-1], times.notna(), f"{fault}, such as +01:00")
    return times.rename(name)


def _require_read(sheet: Sheet, name: str, times: "Column | Array") -> None:
    sheet.require(name, pd.notna(times), "is not a time; delete notes and totals, or give --date-format")


def _leads_with_figures(cells: Column) -> bool:
    """A quick test, as a table may have thousands of columns."""
    return len(cells) > 0 and re.fullmatch(r"\d{5,14}(?:\.\d*)?", str(cells.iloc[0]).strip()) is not None


def _calendar_parts(sheet: Sheet) -> dict[str, str]:
    """The columns of the year and of its parts down to the day, if they make dates."""
    named = {part: name for part, name in parts.named_parts(sheet.names).items() if part not in parts.OF_THE_DAY}
    if "year" not in named or len(named) < 2 or sheet.cells.empty:
        return {}
    named = {"year": named["year"]} | named
    first = sheet.cells.iloc[: figures.JUDGED_ROWS]
    numbers = {part: pd.to_numeric(_month_numbers(first[name]), errors="coerce") for part, name in named.items()}
    # A column named "day" may well hold weekdays.
    numbers = {part: own.astype(float) for part, own in numbers.items() if part == "year" or own.notna().any()}
    if len(named["year"]) == 1 and not numbers["year"].between(*figures.YEARS).all():
        return {}  # y is mostly a coordinate
    is_dated = len(numbers) > 1 and parts.days_from(numbers).notna().mean() > MOSTLY
    return {part: named[part] for part in numbers} if is_dated else {}


def _month_numbers(cells: Column) -> Column:
    if cells.dtype.kind == "O" and share(cells, MONTH_NAME) > 0.5:
        return text_of(cells).str[:3].str.lower().map(MONTH_NUMBERS).astype(float)
    return cells


def are_whole_days(sheet: Sheet, day: Sequence[str]) -> bool:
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
    if hours and (len(day) > 1 or len(hours) > 1 or sheet.notation.time_kind == "dates"):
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
    cells, kind = sheet.cells[name].iloc[: figures.JUDGED_ROWS], sheet.notation.time_kind
    if not SAYS_TIME.fullmatch(name) or not SAYS_CLOCK.search(name) or kind == "numbers" or cells.empty:
        return False
    if sheet.notation.date_format == figures.NUMBERS:
        return False
    if cells.dtype.kind not in "Oiuf" or np.isnat(_clock_in_figures(cells)).any():
        return False
    numbers = pd.to_numeric(cells)
    is_clock = numbers.max() >= 100 and figures.is_steadier(
        _past_midnight(pd.Series(_clock_in_figures(cells))), numbers
    )
    return kind == "dates" or share(cells, PADDED) > 0 or bool(is_clock)


def _clock_in_figures(cells: Column) -> Array:
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    has_seconds = numbers.max() > 2400 or share(cells, re.compile(r"\d{6}.*")) > 0
    return parts.elapsed_from_figures(numbers, bool(has_seconds))


def _is_running_clock(sheet: Sheet, name: str) -> bool:
    """A clock that goes one way, as a runner's pace or the time of sunrise does not for long."""
    cells = sheet.cells[name].iloc[: figures.JUDGED_ROWS]
    if cells.dtype.kind != "O" or max(share(cells, COLON_CLOCK), share(cells, DURATION)) <= MOSTLY:
        return False
    steps = _durations(text_of(cells)).dt.total_seconds().diff().dropna()
    return bool(len(steps) and max((steps > 0).mean(), (steps < 0).mean()) > MOSTLY)


def _alone(sheet: Sheet, name: str) -> Column:
    cells, layout = sheet.cells[name], sheet.notation.date_format
    if cells.dtype.kind in "Mm":
        return cells
    if layout == figures.NUMBERS:
        return sheet.stamps(name)
    if layout:
        return _by_format(sheet, name)
    if share(cells, NUMBER) > 0.5 >= share(cells, DATE):
        return _from_numbers(sheet, name)
    text = text_of(cells)
    if share(text, DATE) <= 0.5 < max(share(text, DURATION), share(text, CLOCK)):
        return _past_midnight(_durations(text))
    if (usual := dates.iso_dates(text)) is not None:
        return usual
    days, clocks = dates.days_and_clocks(text)
    return _at(sheet, name, _settled_days(sheet, name, days), dates.read_clocks(clocks))


def _from_numbers(sheet: Sheet, name: str) -> Column:
    numbers, kind = sheet.stamps(name), sheet.notation.time_kind
    if kind == "numbers" or numbers.hasnans:
        return numbers
    if layout := figures.sure_layout(name, numbers, kind == "dates"):
        # Later rows may show that they were only numbers after all.
        return numbers if (times := figures.from_figures(numbers, layout)).isna().mean() > 0.5 else times
    if layout := figures.doubtful_layout(numbers):
        raise InputError(
            f"{sheet.source}, column {name}: {numbers.iloc[0]} and the rest could be dates or plain numbers; "
            f"say which, as in --date-format {layout} or --date-format {figures.NUMBERS}"
        )
    return numbers


def _by_format(sheet: Sheet, name: str) -> Column:
    """The user's format is for whole cells, or else for their days, which any time of day may follow."""
    cells, layout = sheet.cells[name], str(sheet.notation.date_format)
    day_layout = re.split(r"[\sT,_]*%[HI]", layout)[0]
    if layout in (figures.EXCEL, figures.NUMBERS) or re.fullmatch("(?:%[YGyVmdjHMS]){2,}", layout):
        numbers = sheet.numbers(name) if share(cells, NUMBER) > 0.5 else None
        if numbers is not None and layout == figures.NUMBERS:
            return pd.Series(pd.NaT, cells.index)
        if numbers is not None and (times := figures.from_figures(numbers, layout)).notna().any():
            return times
    text = text_of(cells)
    if not (times := dates.formatted(text, layout)).hasnans or not day_layout:
        return times
    days, clocks = dates.days_and_clocks(text)
    pieced = _at(sheet, name, dates.formatted(days, day_layout), dates.read_clocks(clocks))
    return pieced if pieced.count() > times.count() else times


def _joined(sheet: Sheet, columns: Sequence[str]) -> Column:
    named = {part: name for part, name in parts.named_parts(columns).items() if not holds_clock(sheet, name)}
    day = {part: name for part, name in named.items() if part not in parts.OF_THE_DAY}
    if not day and list(columns) == list(named.values()):  # a clock with no date
        elapsed = _read_clock(sheet, columns, named).elapsed
        return _past_midnight(pd.Series(elapsed, sheet.cells.index))
    if "year" in day and len(day) > 1:
        days = parts.days_from({part: _part(sheet, name) for part, name in day.items()})
        sheet.require(day["year"], days.notna(), f"and the rest of {', '.join(day.values())} make no date")
        rest = [name for name in columns if name not in day.values()]
    else:
        days = _alone(sheet, columns[0])
        _require_read(sheet, columns[0], days)
        rest = list(columns[1:])
    if days.dtype.kind != "M" or (len(rest) > 1 and not set(rest) <= set(named.values())):
        raise InputError(f"{sheet.source}: the columns {', '.join(columns)} are not a day and then a time of day")
    if not rest:
        return days
    clocks = _read_clock(sheet, rest, named)
    _require_read(sheet, rest[0], clocks.elapsed)
    return _at(sheet, rest[0], days, clocks)


def _part(sheet: Sheet, name: str) -> Column:
    cells = sheet.cells[name]
    return sheet.numbers(name) if (months := _month_numbers(cells)) is cells else months


def _read_clock(sheet: Sheet, columns: Sequence[str], named: dict[str, str]) -> Clocks:
    cells = sheet.cells[columns[0]]
    if holds_clock(sheet, columns[0]) or share(cells, NUMBER) <= 0.5:
        return dates.read_clocks(text_of(cells))
    numbers = {part: sheet.numbers(name) for part, name in named.items() if name in columns}
    is_counted = "hour" in numbers and (len(columns) > 1 or numbers["hour"].max() <= 24)
    is_counted &= not (share(cells, PADDED) or re.search("mm|mn|min", columns[0], re.IGNORECASE))
    elapsed = parts.elapsed_from(numbers) if is_counted else _clock_in_figures(cells)
    return Clocks(elapsed, np.full(len(cells), "NaT", "m8[s]"))


def _at(sheet: Sheet, name: str, days: Column, clocks: Clocks) -> Column:
    """Those days at those times. Times with offsets become UTC."""
    times = days + clocks.elapsed
    if not (is_local := np.isnat(clocks.offset)).all():
        sheet.require(name, ~is_local | times.isna(), "has no offset from UTC, and other rows have")
        return pd.Series((times - clocks.offset).dt.tz_localize("UTC"))
    if len(clocks.zones) > 1 and not sheet.notation.zone:
        raise InputError(
            f"{sheet.source}, column {name}: {' and '.join(sorted(clocks.zones)[:4])} mean different things in "
            "different countries; name the zone, as in --zone Europe/Berlin"
        )
    return times


def _settled_days(sheet: Sheet, name: str, text: Column) -> Column:
    """Under the one order of day, month and year that fits the most rows."""
    readings, found = dates.day_readings(text), sheet.notation.found
    if found.get(name) in readings:  # by a stream's earlier rows
        return readings[found[name]]
    most = max(days.count() for days in readings.values())
    best, *others = (order for order, days in readings.items() if days.count() == most)
    for other in others:
        is_same = (readings[best] == readings[other]) | readings[best].isna()
        first = "year" if other.startswith("%y") else "month"
        sheet.require(name, is_same, f"could be day first or {first} first; say which, as in --date-format %d/%m/%Y")
    if not others:
        found[name] = best
    return readings[best]


def _durations(text: Column) -> Column:
    if share(text, DURATION) > 0.5:
        text = text.str.replace(r"^(\d+:\d\d\.\d+)$", r"0:\1", regex=True)  # minutes and seconds
        return pd.to_timedelta(text.where(text.str.contains(r":.*:").fillna(False)), errors="coerce")
    return pd.Series(dates.read_clocks(text).elapsed, text.index)


def _past_midnight(times: Column) -> Column:
    """A clock with no date starts the next day where it falls back by a day less a few steps."""
    steps = times.diff()
    wrapped = (steps + DAY).where(steps < -DAY / 2)
    is_midnight = (wrapped > pd.Timedelta(0)) & (wrapped <= 3 * steps.where(steps > pd.Timedelta(0)).median())
    return pd.Series(times + DAY * is_midnight.cumsum()) if is_midnight.any() else times
