"""Columns that look like times, and are not used as the time, are never passed over without a word."""

import shlex
import sys
from collections.abc import Collection, Iterator

import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.io.tables import timing
from kbfilter.io.tables.cells import NUMBER, SAYS_TIME, share
from kbfilter.io.tables.figures import EXCEL, EXCEL_DAYS
from kbfilter.io.tables.sheet import Sheet

NEWEST_FIRST = "falls, as if the newest row were first"
GAPS = "has gaps"


def mention(sheet: Sheet, time: str | None, sequence: str | None, used: Collection[str], is_training: bool) -> None:
    """Refuse if counting the rows as even steps is plainly wrong, and otherwise leave a note on standard error."""
    parts = timing.time_columns(sheet, time) if time else ()
    names = [name for name in sheet.names if name not in (*used, *parts, sequence)]
    if time:
        if is_training and len(parts) == 1:
            _mention_beside(sheet, time, names)
        return
    strays = list(_strays(sheet, names, sequence))
    for name, sign in strays:
        if SAYS_TIME.fullmatch(name) and (sign == NEWEST_FIRST or (sign == GAPS and is_training)):
            raise InputError(
                f"{sheet.source} has no time column, but {name} looks like one and {sign}; give "
                f"--time {shlex.quote(name)}{' and sort the rows' * (sign == NEWEST_FIRST)}, or --time '' if it is not"
            )
    if found := [name for name, sign in strays if sign or is_training]:
        _note(sheet, f"its rows count as even steps; if the column {found[0]} is the time", "--time", found[0])


def _mention_beside(sheet: Sheet, time: str, names: Collection[str]) -> None:
    """What may be missing from a time column: the time of day, or that its numbers are dates."""
    cells = sheet.cells[time]
    if timing.holds_dates(sheet, time):
        clock = next((name for name in names if timing.holds_clock(sheet, name)), None)
        if clock and timing.are_whole_days(sheet, [time]):
            _note(sheet, f"the column {clock} is not used; if it is the time of day", "--time", f"{time},{clock}")
    elif cells.dtype.kind != "m" and not sheet.notation.date_format:
        numbers = pd.to_numeric(cells, errors="coerce")
        if numbers.between(*EXCEL_DAYS).all() and (numbers % 0.125 == 0).all():
            _note(sheet, f"{time} is read as numbers; if they are a spreadsheet's dates", "--date-format", EXCEL)


def _note(sheet: Sheet, text: str, option: str, value: str) -> None:
    print(f"kbfilter: note: {sheet.source}: {text}, give {option} {shlex.quote(value)}", file=sys.stderr)


def _strays(sheet: Sheet, names: Collection[str], sequence: str | None) -> Iterator[tuple[str, str]]:
    """Each column that looks like times, and what it shows that the order of the rows does not."""
    runs = sheet.labels(sequence) if sequence else pd.Series(0, sheet.cells.index)
    for name in names:
        cells = sheet.cells[name]
        is_timely = SAYS_TIME.fullmatch(name) or timing.holds_dates(sheet, name)
        is_steady = False
        sign = ""
        if share(cells, NUMBER) > 0.5 and cells.dtype.kind != "b":
            text = cells if cells.dtype.kind in "iuf" else cells.astype(str).str.replace(",", ".")
            steps = pd.to_numeric(text, errors="coerce").astype(float).groupby(runs).diff().dropna()
            usual = steps.median()
            is_steady = bool(usual) and (abs(steps / usual - 1) < 0.1).mean() > 0.5
            if len(steps) > 1 and (steps <= 0).mean() > 0.95 and (steps < 0).mean() > 0.5:
                sign = NEWEST_FIRST
            elif (steps > 0).mean() > 0.95 and (steps > 1.75 * usual).any():
                sign = GAPS
        if is_timely or timing.holds_clock(sheet, name) or (is_steady and sign):
            yield name, sign
