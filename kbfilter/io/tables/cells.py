"""Numbers and dates as people write them."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import pandas as pd

Column: TypeAlias = "pd.Series[Any]"

NOTHING = ("", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat", "-", "--", "?")
GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"
NUMBER = re.compile(r"(?i:[-+−]?(?:[\d.,'\s]*\d[.,]?(?:e[-+−]?\d+)?|inf)|true|false)")
NAMED = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
CLOCK = re.compile(r"(?i:(?:\d\d?:\d\d|\d\d?\.\d\d(?=\.)|\d\d\.[0-5]\d)(?:[:.]\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?)")
IN_FIGURES = r"\d{1,4}(?:[-/]\d\d?[-/]|\.\d\d?\.)\d{1,4}|\d{8}(?=[T ]\d\d)|\d{4}(?:[-/]\d\d|-?Q\d)|\d\d?/\d{4}"
IN_WORDS = rf"(?:\d{{1,4}}[a-z]{{0,2}}\W{{0,2}})?{NAMED}\W{{0,2}}\d{{1,4}}(?:\w{{0,2}}\W{{1,2}}\d{{2,4}})?"
DATE = re.compile(rf"(?i:(?:[a-z]{{3,9}},? )?(?:{IN_FIGURES}|{IN_WORDS})(?:[\sT,_]+\d.*)?)")
DURATION = re.compile(r"(?:\d+ days? )?\d+:\d\d:\d\d(?:\.\d*)?")
FAULT = re.compile(r"#[A-Z/0]+[!?]|ERR|ERROR")  # what programs write in place of a value


def is_value(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (NUMBER, DATE, CLOCK, DURATION, FAULT))


def text_of(column: Column) -> Column:
    text = column.astype("string").str.strip()
    return text.mask(text.str.lower().isin(NOTHING))


def share(column: Column, pattern: re.Pattern[str]) -> float:
    """How many of a column's first cells match."""
    cells = [text for cell in column.dropna().iloc[:200] if (text := str(cell).strip()).lower() not in NOTHING]
    return sum(bool(pattern.fullmatch(cell)) for cell in cells) / len(cells) if cells else float(pattern is NUMBER)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that some cell shows to be the decimal one, or None where cells such as 1,234 leave it open."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        for mark, other in (".,", ",."):
            if re.fullmatch(rf"[-+−]?[\d{other}'\s]*\{mark}\d+(?:[eE][-+]?\d+)?", cell):
                votes[mark] += not re.fullmatch(GROUPED.format(rf"\{mark}", rf"\{other}"), cell)
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def date_readings(text: Column) -> dict[str, Column]:
    """The dates under each order of day, month and year that their spelling leaves open. pandas reads the rest."""
    is_zoned = share(text, re.compile(r".*:\d\d(?:[.,]\d+)?\s*(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)")) > 0
    if (
        share(text, re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.+Z-]*)?")) == 1
    ):  # the usual, and ten times as quick
        return {"": pd.to_datetime(text, format="ISO8601", errors="coerce", utc=is_zoned)}
    text = text.where(text.str.fullmatch(DATE.pattern).fillna(False))
    text = text.str.replace(r"(\d[\sT,_]+\d\d?)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3", regex=True)
    text = text.str.replace(r"(\d[\sT,_]+\d\d?)\.(\d\d(?: ?[APap][Mm])?)$", r"\1:\2", regex=True)
    parts = text.str.extract(r"^(?:[A-Za-z]+,? )?(\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d))\b[\sT,_]*(.*)")
    days = parts[0].str.replace(r"\D", " ", regex=True)
    readings: dict[str, Column] = {}
    for order in ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"):
        spelled = {day: pd.to_datetime(day, format=order, errors="coerce") for day in days.dropna().unique()}
        if (iso := {day: f"{date:%Y-%m-%d} " for day, date in spelled.items() if pd.notna(date)}) or not readings:
            plain = text.mask(days.notna(), days.map(iso).astype("string") + parts[1]).str.strip()
            dates = pd.to_datetime(plain, format="mixed", errors="coerce", utc=is_zoned)
            readings[order] = dates.where(dates.dt.year > 1)  # which stands for no year at all
    # Two-digit years come first so seldom that this reading counts only if it makes the table shorter.
    spans = {order: dates.max() - dates.min() for order, dates in readings.items() if dates.notna().any()}
    if "%y %m %d" in spans and spans["%y %m %d"] >= min(
        spans.get(o, pd.Timedelta.max) for o in ("%d %m %y", "%m %d %y")
    ):
        del readings["%y %m %d"]
    return readings
