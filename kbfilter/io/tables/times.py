"""A table's times, from one column or from several together, in the user's zone."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.zones import localised
from kbfilter.io.tables import dates, parts, stamps
from kbfilter.io.tables.cells import NUMBER, Column, share, text_of
from kbfilter.io.tables.dates import Clocks
from kbfilter.io.tables.sheet import Sheet
from kbfilter.io.tables.timing import PADDED, holds_clock, time_columns


def read_times(sheet: Sheet, name: str, runs: "Column | None" = None) -> Column:
    """Dates, durations or numbers. Rows with the same label in `runs` follow each other."""
    columns = time_columns(sheet, name)
    try:
        times = stamps.times_in(sheet, name) if len(columns) == 1 else _joined(sheet, columns)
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


def _joined(sheet: Sheet, columns: Sequence[str]) -> Column:
    named = {part: name for part, name in parts.named_parts(columns).items() if not holds_clock(sheet, name)}
    day = {part: name for part, name in named.items() if part not in parts.OF_THE_DAY}
    if not day and list(columns) == list(named.values()):  # a clock with no date
        elapsed = _read_clock(sheet, columns, named).elapsed
        return stamps.past_midnight(pd.Series(elapsed, sheet.cells.index))
    if "year" in day and len(day) > 1:
        days = parts.days_from({part: _part(sheet, name) for part, name in day.items()})
        sheet.require(day["year"], days.notna(), f"and the rest of {', '.join(day.values())} make no date")
        rest = [name for name in columns if name not in day.values()]
    else:
        days = stamps.times_in(sheet, columns[0])
        _require_read(sheet, columns[0], days)
        rest = list(columns[1:])
    if days.dtype.kind != "M" or (len(rest) > 1 and not set(rest) <= set(named.values())):
        raise InputError(f"{sheet.source}: the columns {', '.join(columns)} are not a day and then a time of day")
    if not rest:
        return days
    clocks = _read_clock(sheet, rest, named)
    _require_read(sheet, rest[0], clocks.elapsed)
    return stamps.at_clocks(sheet, rest[0], days, clocks)


def _part(sheet: Sheet, name: str) -> Column:
    cells = sheet.cells[name]
    return sheet.numbers(name) if (months := stamps.month_numbers(cells)) is cells else months


def _read_clock(sheet: Sheet, columns: Sequence[str], named: dict[str, str]) -> Clocks:
    cells = sheet.cells[columns[0]]
    if holds_clock(sheet, columns[0]) or share(cells, NUMBER) <= 0.5:
        return dates.read_clocks(text_of(cells))
    numbers = {part: sheet.numbers(name) for part, name in named.items() if name in columns}
    is_counted = "hour" in numbers and (len(columns) > 1 or numbers["hour"].max() <= 24)
    is_counted &= not (share(cells, PADDED) or re.search("mm|mn|min", columns[0], re.IGNORECASE))
    elapsed = parts.elapsed_from(numbers) if is_counted else stamps.clock_in_figures(cells)
    return Clocks(elapsed, np.full(len(cells), "NaT", "m8[s]"))
