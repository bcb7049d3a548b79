"""What a cell looks like: a number, a date, a time of day or nothing."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import pandas as pd

Column: TypeAlias = "pd.Series[Any]"

NOTHING = ("", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat", "-", "--", "?")
GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"
NUMBER = re.compile(r"(?i:[-+−]?(?:[\d.,'\s]*\d[.,]?(?:e[-+−]?\d+)?|inf)|true|false)")
MONTHS = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
MONTH = "(?:" + "|".join([*MONTHS, "sept", *(month[:3] for month in MONTHS)]) + ")"
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
IN_FIGURES = (
    r"\d{1,4}(?:[-/]\d\d?[-/]|\. ?\d\d?\. ?)\d{1,4}|\d{8}(?=[T _:-]\d\d)"
    r"|\d{4}(?:[-/M]\d\d|[- ]?Q\d|-?W\d\d)|\d\d?/\d{4}|Q\d[- /]\d{4}"
)
IN_WORDS = (
    rf"\d{{1,4}}(?:st|nd|rd|th)?\W{{0,2}}{MONTH}\W{{0,2}}\d{{1,4}}|\d{{4}}[- ]{MONTH}"
    rf"|{MONTH}\W{{0,2}}(?:\d\d?(?:st|nd|rd|th)?\W{{1,2}}\d{{2,4}}|\d{{1,4}})"
)
BEFORE_CLOCK = r"[\sT,_]+|,? at | - |(?<=\d{4}):|-(?=\d\d)"
DATE = re.compile(rf"(?i:{WEEKDAY}(?P<day>{IN_FIGURES}|{IN_WORDS})(?:(?:{BEFORE_CLOCK})(?P<clock>\d.*))?)")
CLOCK = re.compile(
    r"(?i:(?:(?:\d\d?:\d\d?|\d\d?\.\d\d(?=\.)|\d\d\.[0-5]\d)(?:[:.]\d\d?(?:[.,]\d+)?)?|\d\d?(?= ?[ap]\.?m))"
    r"(?: ?[ap]\.?m\.?)?(?: ?(?:Z|UTC|GMT)?(?:[-+]\d\d:?\d\d)?))"
)
DURATION = re.compile(r"(?:\d+ days?,? )?\d+:\d\d(?::\d\d(?:\.\d*)?|\.\d+)")
SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
UNCALCULATED = "#UNCALCULATED!"  # stands for a formula that was saved without its result
FAULT = re.compile(rf"{SPREADSHEET_ERROR.pattern}|ERR|ERROR")  # what programs write in place of a value
MARK = re.compile(rf"^\s*(?:(?!#N/A|{SPREADSHEET_ERROR.pattern})#|%|//)+ *")  # of a comment
SAYS_TIME = re.compile(  # the whole name, with or without its unit
    r"(?:t|(?i:ts|(?:utc|gps|unix|epoch|elapsed|local|date)?.?(?:time|time.?stamp)|stamp|epoch|elapsed|clock|utc|zeit"
    r"|sec(?:ond)?s|millis|micros|frame.?|date|datum|fecha|day|week|month|year|period|y{2,4}m{2}[dhms]*))"
    r"(?i:[_ ](?:[nµum]?s|secs?|seconds|min|h|utc)| ?[(\[].*)?"
)
SAMPLE_CELLS = 200

Row = Sequence[str]


def is_value(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (NUMBER, DATE, CLOCK, DURATION, FAULT))


def width_of(row: Row) -> int:
    """Up to its last cell that is not empty."""
    return max((k + 1 for k, cell in enumerate(row) if cell), default=0)


def text_of(column: Column) -> Column:
    text = column.astype("string").str.strip()
    return text.mask(text.str.lower().isin(NOTHING))


def share(column: Column, pattern: re.Pattern[str]) -> float:
    """How many of a column's first cells match."""
    if len(first := column.iloc[:SAMPLE_CELLS].dropna()) < min(len(column), SAMPLE_CELLS):
        first = column.dropna().iloc[:SAMPLE_CELLS]
    cells = [text for cell in first.tolist() if (text := str(cell).strip()).lower() not in NOTHING]
    return sum(bool(pattern.fullmatch(cell)) for cell in cells) / len(cells) if cells else float(pattern is NUMBER)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that some cell shows to be the decimal one, or None where cells such as 1,234 leave it open."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        for mark, other in (".,", ",."):
            if re.fullmatch(rf"[-+−]?[\d{other}'\s]*\{mark}\d+(?:[eE][-+]?\d+)?", cell):
                votes[mark] += not re.fullmatch(GROUPED.format(rf"\{mark}", rf"\{other}"), cell)
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None
