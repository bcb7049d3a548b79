"""The times that one column holds, with errors that say how to settle a doubt."""

import re

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.io.tables import dates, figures, parts
from kbfilter.io.tables.cells import CLOCK, DATE, DURATION, MONTH, NUMBER, Column, share, text_of
from kbfilter.io.tables.dates import MONTH_NUMBERS, Clocks
from kbfilter.io.tables.sheet import Sheet

MONTH_NAME = re.compile(MONTH, re.IGNORECASE)
DAY = pd.Timedelta(days=1)


def times_in(sheet: Sheet, name: str) -> Column:
    """Dates, durations or numbers, with NaT or NaN for a cell that is none."""
    cells = sheet.cells[name]
    layout = sheet.notation.date_format
    if cells.dtype.kind in "Mm":
        return cells
    if layout and layout != figures.NUMBERS:
        return by_format(sheet, name)
    if share(cells, NUMBER) > 0.5 >= share(cells, DATE):
        return _from_numbers(sheet, name)
    text = text_of(cells)
    if share(text, DATE) <= 0.5 < max(share(text, DURATION), share(text, CLOCK)):
        return past_midnight(durations(text))
    if (usual := dates.iso_dates(text)) is not None:
        return usual
    days, clocks = dates.days_and_clocks(text)
    return at_clocks(sheet, name, _settled_days(sheet, name, days), dates.read_clocks(clocks))


def _from_numbers(sheet: Sheet, name: str) -> Column:
    numbers = sheet.stamps(name)
    if sheet.notation.has_plain_numbers or numbers.hasnans:
        return numbers
    if layout := figures.sure_layout(name, numbers, sheet.notation.time_kind == "dates"):
        # Later rows may show that they were only numbers after all.
        return numbers if (times := figures.from_figures(numbers, layout)).isna().mean() > 0.5 else times
    if layout := figures.doubtful_layout(numbers):
        raise InputError(
            f"{sheet.source}, column {name}: {numbers.iloc[0]} and the rest could be dates or plain numbers; "
            f"say which, as in --date-format {layout} or --date-format {figures.NUMBERS}"
        )
    return numbers


def by_format(sheet: Sheet, name: str) -> Column:
    """The user's format is for whole cells, or else for their days, which any time of day may follow."""
    cells = sheet.cells[name]
    layout = str(sheet.notation.date_format)
    day_layout = re.split(r"[\sT,_]*%[HI]", layout)[0]
    is_in_figures = layout == figures.EXCEL or re.fullmatch("(?:%[YGyVmdjHMS]){2,}", layout)
    if is_in_figures and share(cells, NUMBER) > 0.5:
        numbers = sheet.numbers(name)
        times = figures.from_figures(numbers, layout)
        return times if times.count() or day_layout.count("%") < 2 else figures.from_figures(numbers, day_layout)
    text = text_of(cells)
    if not (times := dates.formatted(text, layout)).hasnans or not day_layout:
        return times
    days, clocks = dates.days_and_clocks(text)
    pieced = at_clocks(sheet, name, dates.formatted(days, day_layout), dates.read_clocks(clocks))
    return pieced if pieced.count() > times.count() else times


def _settled_days(sheet: Sheet, name: str, text: Column) -> Column:
    """Under the one order of day, month and year that fits the most rows."""
    readings = dates.day_readings(text)
    found = sheet.notation.found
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


def at_clocks(sheet: Sheet, name: str, days: Column, clocks: Clocks) -> Column:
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


def durations(text: Column) -> Column:
    if share(text, DURATION) > 0.5:
        text = text.str.replace(r"^(\d+:\d\d\.\d+)$", r"0:\1", regex=True)  # minutes and seconds
        return pd.to_timedelta(text.where(text.str.contains(r":.*:").fillna(False)), errors="coerce")
    return pd.Series(dates.read_clocks(text).elapsed, text.index)


def past_midnight(times: Column) -> Column:
    """A clock with no date starts the next day where it falls back by a day less a few steps."""
    steps = times.diff()
    wrapped = (steps + DAY).where(steps < -DAY / 2)
    is_midnight = (wrapped > pd.Timedelta(0)) & (wrapped <= 3 * steps.where(steps > pd.Timedelta(0)).median())
    return pd.Series(times + DAY * is_midnight.cumsum()) if is_midnight.any() else times


def clock_in_figures(cells: Column) -> Array:
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    has_seconds = numbers.max() > 2400 or share(cells, re.compile(r"\d{6}.*")) > 0
    return parts.elapsed_from_figures(numbers, bool(has_seconds))


def month_numbers(cells: Column) -> Column:
    if cells.dtype.kind == "O" and share(cells, MONTH_NAME) > 0.5:
        return text_of(cells).str[:3].str.lower().map(MONTH_NUMBERS).astype(float)
    return cells
