"""A table's cells as they were read, and their conversion to numbers and times with errors that name the line."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kbfilter.core.errors import InputError
from kbfilter.data.columns import find_name, spelling_free
from kbfilter.io.tables import cells as spelling
from kbfilter.io.tables.cells import CLOCK, DATE, DURATION, GROUPED, NUMBER, Column, share, text_of


@dataclass(frozen=True)
class Notation:
    """How numbers and dates are written, where the user has had to say."""

    decimal: str | None = None
    date_format: str | None = None
    labels: tuple[str, ...] = ("time", "sequence")  # columns to keep as they are written, by name or pattern
    found: dict[str | None, str] = field(default_factory=dict)  # each column's order of dates, and the decimal mark


@dataclass(frozen=True)
class Sheet:
    source: str
    cells: pd.DataFrame  # indexed by line number
    notation: Notation
    gaps: tuple[int, ...] = ()  # lines between rows that hold only separators

    @classmethod
    def of(cls, cells: pd.DataFrame, header: list[str], source: str, notation: Notation) -> "Sheet":
        """Name the columns, and drop the empty rows and the columns with no name, unless one holds the dates."""
        is_blank, names = pd.isna(cells).to_numpy(), list(header)
        if not names[0] and find_name("time", names) is None and share(cells.iloc[:, 0], DATE) > 0.5:
            names[0] = "time"
        kept = [k for k, name in enumerate(names) if name]
        if repeated := [k for k in kept if names.index(names[k]) < k]:
            raise InputError(f"{source}, header line, column {repeated[0] + 1}: {names[repeated[0]]!r} is there twice")
        if len(spilled := cells.index[~np.asarray(is_blank[:, max(kept, default=-1) + 1 :].all(1))]):
            raise InputError(f"{source}, line {spilled[0]} has more cells than the header has names")
        is_full = ~np.asarray(is_blank[:, kept].all(1))
        is_between = np.logical_or.accumulate(is_full) & np.logical_or.accumulate(is_full[::-1])[::-1]
        rows = cells.iloc[np.flatnonzero(is_full), kept].set_axis([names[k] for k in kept], axis=1)
        return cls(source, rows, notation, tuple(cells.index[~is_full & is_between]))

    @property
    def names(self) -> list[str]:
        return list(self.cells.columns)

    @property
    def dated(self) -> list[str]:
        """The columns that hold dates."""
        return [str(n) for n, cells in self.cells.items() if cells.dtype.kind in "MO" and share(cells, DATE) > 0.5]

    def require_no_gaps(self) -> None:
        """Without times, an empty row may be a step with no reading or only spacing, and the two differ."""
        if self.gaps:
            raise InputError(
                f"{self.source}, line {self.gaps[0]} is empty and there is no time column to tell whether a step "
                "passed; write NaN in it if one did, and delete it if not"
            )

    def numbers(self, name: str) -> Column:
        """Only text is parsed: a cell that is a number stays that number."""
        column = self.cells[name]
        if column.dtype.kind not in "biuf":
            column = column.astype(object)
            is_text = np.array([not isinstance(cell, int | float | np.number) for cell in column], bool)
            text = self._plain(name, text_of(column[is_text]))
            self._require(name, pd.to_numeric(text, errors="coerce").notna() | text.isna(), "is not a number", text)
            column = column.mask(is_text, text.astype(object).where(text.notna(), np.nan))
        values = column.astype(float)
        self._require(name, ~np.isinf(values.to_numpy()), "is infinite; leave a missing value empty")
        return values

    def text(self, name: str) -> Column:
        """Only an empty cell is missing, as a class may well be called "none"."""
        column = self.cells[name].astype("string").str.strip().replace("", None)
        return column.astype(object).where(column.notna(), None)

    def labels(self, name: str) -> Column:
        column = self.cells[name].astype("string").str.strip().replace("", None)
        self._require(name, column.notna(), "is empty, and every row needs a label here")
        spellings: dict[str, Any] = {}
        for label in column.unique():
            if (first := spellings.setdefault(spelling_free(label).rstrip("."), label)) != label:
                self._require(name, column != label, f"looks like {first!r}; spell one run alike, or name two apart")
        is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in spellings.values())
        return column.astype("int64" if is_whole else object)

    def times(self, name: str) -> Column:
        column = self._with_partner(name)
        if column.dtype.kind not in "Mmiu":
            if self.notation.date_format or share(column, DATE) > 0.5 or share(column, NUMBER) <= 0.5:
                column = self._dates(name, text_of(column))
            else:
                column = self.stamps(name)
        self._require(name, column.notna(), "is not a time; delete notes and totals, or give --date-format")
        return column

    def stamps(self, name: str) -> Column:
        """Numbers, as integers with every digit if they are all whole."""
        if share(self.cells[name], re.compile(r"-?[0-9]+")) == 1 and self.cells[name].dtype.kind != "f":
            with suppress(ValueError, TypeError, OverflowError):
                return self.cells[name].astype("string").astype("int64")
        values = self.numbers(name)
        return values.astype("int64") if ((values % 1 == 0) & (abs(values) < 2**53)).all() else values

    def _with_partner(self, name: str) -> Column:
        """Where the date and the time of day are two columns, either stands for both."""
        hours = [n for n in self.names if re.search("time|hour|hora|heure|zeit|tijd|clock|utc", n, re.IGNORECASE)]
        hour = next((n for n in (name, *hours) if share(self.cells[n], CLOCK) > 0.9), None)
        day = hour and next((n for n in self.dated if n != hour and name in (n, hour)), None)
        if day and hour:
            days = text_of(self.cells[day]).str.removesuffix(" 00:00:00")
            if not days.str.contains(":").any():
                return days + " " + text_of(self.cells[hour])
        return self.cells[name]

    def _plain(self, name: str, text: Column) -> Column:
        """With numbers written as Python reads them. A column's own decimal mark goes before the file's."""
        text = text.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        decimal = self.notation.decimal or spelling.decimal_mark(text.dropna()[:2000]) or self.notation.found.get(None)
        if (decimal := decimal or spelling.decimal_mark(text.dropna())) is None:
            is_open = text.str.fullmatch(GROUPED.format(",", r"\.")).fillna(False)
            self._require(name, ~is_open, "could be a decimal or thousands; give the decimal mark (--decimal)", text)
        grouping = "[.'\u2019 \xa0\u202f]" if decimal == "," else "[,'\u2019 \xa0\u202f]"
        is_grouped = text.str.fullmatch(GROUPED.format(grouping, re.escape(decimal or "."))).fillna(False)
        text = text.mask(is_grouped, text.str.replace(grouping, "", regex=True))
        return text.str.replace(",", ".") if decimal == "," else text

    def _dates(self, name: str, text: Column) -> Column:
        try:
            if layout := self.notation.date_format:
                return pd.to_datetime(text, format=layout, errors="coerce", utc="%z" in layout)
            if share(text, DURATION) > 0.5:
                return pd.to_timedelta(text, errors="coerce")
            readings = spelling.date_readings(text)
        except (ValueError, AttributeError, re.error) as error:
            raise InputError(f"{self.source}, column {name}: the dates cannot be read ({error})") from None
        if self.notation.found.get(name) in readings:  # by a stream's earlier rows
            return readings[self.notation.found[name]]
        fewest = min(dates.isna().sum() for dates in readings.values())
        best, *others = (order for order, dates in readings.items() if dates.isna().sum() == fewest)
        for other in others:
            same = (readings[best] == readings[other]) | readings[best].isna()
            self._require(name, same, "could be day first or month first; say which, as in --date-format %d/%m/%Y")
        self.notation.found.update({} if others else {name: best})
        return readings[best]

    def _require(self, name: str, is_fine: ArrayLike, fault: str, among: "Column | None" = None) -> None:
        if not (is_fine := np.asarray(is_fine, bool)).all():
            line = (self.cells if among is None else among).index[int(is_fine.argmin())]
            cell = "" if pd.isna(cell := self.cells[name].loc[line]) else str(cell)[:40]
            raise InputError(f"{self.source}, line {line}, column {name}: {cell!r} {fault}")
