"""A table's cells as they were read, and their conversion to numbers and times with errors that name the line."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.tseries.api import guess_datetime_format

from kbfilter.core.errors import InputError
from kbfilter.data.columns import spelling_free

NOTHING = ("", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "nat", "-", "--", "?")
GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"
PLAIN = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?|nan")
NUMBER = re.compile(r"[-+−]?[\d.,'\s]*\d[\d.,]*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Notation:
    """How numbers and dates are written, where the user has had to say."""

    decimal: str | None = None
    date_format: str | None = None


@dataclass(frozen=True)
class Sheet:
    source: str
    cells: pd.DataFrame  # indexed by line number
    notation: Notation
    gaps: tuple[int, ...] = ()  # lines between rows that hold only separators

    def __post_init__(self) -> None:
        if len(repeated := self.cells.columns[self.cells.columns.duplicated()]):
            position = list(self.cells.columns).index(repeated[0], list(self.cells.columns).index(repeated[0]) + 1)
            raise InputError(f"{self.source}, header line, column {position + 1}: {repeated[0]!r} is there twice")

    @property
    def names(self) -> list[str]:
        return list(self.cells.columns)

    def require_no_gaps(self) -> None:
        """Without times, an empty row may be a step with no reading or only spacing, and the two differ."""
        if self.gaps:
            raise InputError(
                f"{self.source}, line {self.gaps[0]} is empty and there is no time column to tell whether a step "
                "passed; write NaN in it if one did, and delete it if not"
            )

    def numbers(self, name: str) -> "pd.Series[float]":
        column = self.cells[name]
        if not self._is_plain(column):
            text = self._plain(name)
            self._require(name, pd.to_numeric(text, errors="coerce").notna() | text.isna(), "is not a number")
            column = text.astype(object).where(text.notna(), np.nan)
        values = column.astype(float)
        self._require(name, ~np.isinf(values.to_numpy()), "is infinite; leave a missing value empty")
        return values

    def is_mostly_numbers(self, name: str) -> bool:
        column = self.cells[name]
        if column.dtype.kind in "Mm" or self._is_plain(column):
            return column.dtype.kind not in "Mm"
        text = _text(column.iloc[:1000]).dropna()
        return bool(text.empty or text.str.fullmatch(NUMBER.pattern + "|(?i:true|false)").mean() > 0.5)

    def labels(self, name: str) -> "pd.Series[Any]":
        column = self.cells[name]
        if column.dtype.kind not in "iuf":
            column = column.astype("string").str.strip().replace("", None).astype(object)
        self._require(name, column.notna(), "is empty, and every row needs a label here")
        spellings: dict[str, Any] = {}
        for label in column.unique():
            if (first := spellings.setdefault(spelling_free(str(label)).rstrip("."), label)) != label:
                self._require(name, column != label, f"looks like {first!r}; spell one run alike, or name two apart")
        return _whole(column)

    def times(self, name: str) -> "pd.Series[Any]":
        column = self.cells[name]
        if column.dtype.kind not in "Mm":
            is_dotted_date = re.fullmatch(r"\s*\d{1,2}\.\d{1,2}\.\d{2,4}\s*", str(next(iter(column), "")))
            if self.notation.date_format or is_dotted_date or not self.is_mostly_numbers(name):
                column = self._dates(name)
            elif column.dtype.kind not in "iu":
                column = _whole(self.numbers(name))
        self._require(name, column.notna(), "is not a time; is this a row of units, notes or totals?")
        return column

    def _is_plain(self, column: "pd.Series[Any]") -> bool:
        """Whether it holds numbers, or text that needs no cleaning, which is slow enough to hold up a live stream."""
        if column.dtype.kind in "biuf":
            return True
        return self.notation.decimal != "," and all(isinstance(cell, str) and PLAIN.fullmatch(cell) for cell in column)

    def _plain(self, name: str) -> "pd.Series[str]":
        """The column's text, with numbers written as Python reads them."""
        text = _text(self.cells[name]).str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        decimal = self.notation.decimal or ("." if not text.str.contains(",").any() else None)
        if decimal is None:
            decimal = decimal_mark(text.dropna())
        if decimal is None:
            self._require(
                name,
                ~text.str.fullmatch(GROUPED.format(",", r"\.")).fillna(False),
                "could be a decimal or thousands; give the decimal mark (--decimal)",
            )
        grouping = r"[.'\s]" if decimal == "," else r"[,'\s]"
        is_grouped = text.str.fullmatch(GROUPED.format(grouping, re.escape(decimal or "."))).fillna(False)
        text = text.mask(is_grouped, text.str.replace(grouping, "", regex=True))
        return text.str.replace(",", ".") if decimal == "," else text

    def _dates(self, name: str) -> "pd.Series[Any]":
        text = _text(self.cells[name])
        first = str(text.dropna().iloc[:1].sum())
        if re.fullmatch(r"\d+:\d\d:\d\d(\.\d*)?", first) and not self.notation.date_format:
            return pd.to_timedelta(text, errors="coerce")
        with warnings.catch_warnings(action="ignore"):
            is_zoned = bool(re.search(r":\d\d(\.\d+)?\s*(Z|UTC|[-+]\d\d(:?\d\d)?)$", first))
            if self.notation.date_format or re.match(r"\d{4}-\d\d", first):
                layouts = [self.notation.date_format or "ISO8601"]
            else:
                orders = (False,) if re.match(r"\d{4}", first) else (False, True)
                layouts = list({guess_datetime_format(first, dayfirst=order) or "" for order in orders})
                if "" in layouts and (short := re.match(r"\d{1,2}([-./])\d{1,2}\1\d\d\b", first)):
                    longer = f"{first[: short.end() - 2]}20{first[short.end() - 2 :]}"
                    layouts = [
                        (guess_datetime_format(longer, dayfirst=order) or "").replace("%Y", "%y") for order in orders
                    ]
            try:
                readings = [
                    pd.to_datetime(text, format=layout or "ISO8601", errors="coerce", utc=is_zoned)
                    for layout in layouts
                ]
            except (ValueError, re.error) as error:
                raise InputError(f"{self.source}, column {name}: the dates cannot be read ({error})") from None
        readings.sort(key=lambda dates: dates.isna().sum())
        if len(readings) > 1 and readings[0].isna().sum() == readings[1].isna().sum():
            same = (readings[0] == readings[1]) | readings[0].isna()
            self._require(name, same, "could be day first or month first; say which, as in --date-format %d/%m/%Y")
        return readings[0]

    def _require(self, name: str, is_fine: ArrayLike, fault: str) -> None:
        if not (is_fine := np.asarray(is_fine, bool)).all():
            line = self.cells.index[int(is_fine.argmin())]
            cell = self.cells[name].loc[line]
            raise InputError(
                f"{self.source}, line {line}, column {name}: {'' if pd.isna(cell) else str(cell)[:40]!r} {fault}"
            )


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that some cell shows to be the decimal one, or None where cells such as 1,234 leave it open."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        for mark, other in (".,", ",."):
            ends_in_fraction = re.fullmatch(rf"[-+−]?[\d{other}'\s]*{re.escape(mark)}\d+(?:[eE][-+]?\d+)?", cell)
            votes[mark] += bool(
                ends_in_fraction and not re.fullmatch(GROUPED.format(re.escape(mark), re.escape(other)), cell)
            )
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _text(column: "pd.Series[Any]") -> "pd.Series[str]":
    text = column.astype("string").str.strip()
    return text.mask(text.str.lower().isin(NOTHING))


def _whole(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Empty rows turn a column of integers into floats. Turn it back."""
    values = column.to_numpy()
    is_whole = values.dtype.kind == "f" and ((values == values.round()) & (abs(values) < 2**53)).all()
    return column.astype("int64") if is_whole else column
