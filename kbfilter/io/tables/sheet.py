"""A table's cells as they were read, and their conversion to numbers and labels with errors that name the line."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kbfilter.core.errors import InputError
from kbfilter.data.columns import find_name, spelling_free
from kbfilter.data.zones import require_zone
from kbfilter.io.tables import cells as spelling
from kbfilter.io.tables.cells import GROUPED, NOTHING, UNCALCULATED, Column, is_value, share, text_of
from kbfilter.io.tables.figures import NUMBERS

NUMERIC = (int, float, np.number)
OTHER_LINE = "; if the names are on another line, give it (--header)"


@dataclass(frozen=True)
class Notation:
    """How a table is written, where the user or the model has had to say."""

    decimal: str | None = None
    date_format: str | None = None
    labels: tuple[str, ...] = ("sequence",)  # columns to keep as they are written, by name or pattern
    zone: str | None = None  # of dates that have no offset
    header: range | None = None  # the rows of the names, from 0
    missing: tuple[tuple[str, str], ...] = ()  # a pattern of columns, and a word that means no value in them
    long: tuple[str, str] | None = None  # the columns of names and of values, where each row is one reading
    may_be_wide: bool = False  # whether a table without those two columns is read as any other
    time: str | None = None  # the column of the times, or one of several
    time_parts: tuple[str, ...] = ()  # the columns that together give the time
    time_kind: str | None = None  # "numbers" or "dates", which settles what 202312 is
    found: dict[str | None, str] = field(default_factory=dict)  # each column's order of dates, and the decimal mark

    def __post_init__(self) -> None:
        if self.zone:
            require_zone(self.zone)
        if self.long is not None and (isinstance(self.long, str) or len(set(self.long)) != 2):
            raise InputError("--long takes two columns: that of the names, and that of the values")

    @property
    def has_plain_numbers(self) -> bool:
        """Whether times such as 202312 are known to be no dates."""
        return NUMBERS in (self.time_kind, self.date_format)

    @property
    def nothing(self) -> frozenset[str]:
        """Every word that may stand for a missing value, in lower case."""
        return frozenset([*NOTHING, *(word.lower() for _, word in self.missing)])


def is_named(name: str, *patterns: str) -> bool:
    """Each pattern is a name, a list with commas, or has * and ?."""
    own = spelling_free(name)
    listed = (spelling_free(part) for pattern in patterns for part in (pattern, *pattern.split(",")))
    return any(own == pattern or fnmatchcase(own, pattern) for pattern in listed)


@dataclass(frozen=True)
class Sheet:
    source: str
    cells: pd.DataFrame  # indexed by line number
    notation: Notation
    gaps: tuple[int, ...] = ()  # lines between rows that hold only separators
    lines: pd.DataFrame | None = None  # where each reading had a line of its own: that line, or NaN for no reading
    time_attrs: Mapping[str, str] = field(default_factory=dict)  # the units and calendar of times that are numbers

    @classmethod
    def of(cls, cells: pd.DataFrame, names: list[str], source: str, notation: Notation) -> "Sheet":
        """Name the columns, and drop the empty rows and the columns with no name."""
        is_blank = pd.isna(cells).to_numpy()
        kept = [k for k, name in enumerate(names) if name]
        if (is_repeated := pd.Index([names[k] for k in kept]).duplicated()).any():
            k = kept[is_repeated.argmax()]
            raise InputError(f"{source}, header line, column {k + 1}: {names[k]!r} is there twice{OTHER_LINE}")
        if len(spilled := cells.index[~np.asarray(is_blank[:, max(kept, default=-1) + 1 :].all(1))]):
            raise InputError(f"{source}, line {spilled[0]} has more cells than the header has names{OTHER_LINE}")
        is_full = ~np.asarray(is_blank[:, kept].all(1))
        is_between = np.logical_or.accumulate(is_full) & np.logical_or.accumulate(is_full[::-1])[::-1]
        rows = (cells if is_full.all() else cells[is_full]).iloc[:, kept].set_axis([names[k] for k in kept], axis=1)
        return cls(source, rows, notation, tuple(cells.index[~is_full & is_between]))

    @property
    def names(self) -> list[str]:
        return list(self.cells.columns)

    def named(self, name: str) -> str | None:
        """The column of that name, in any spelling."""
        return None if (k := find_name(name, self.names)) is None else self.names[k]

    def without_codes(self) -> "Sheet":
        """With the words that the user has declared missing made empty."""
        blanked = {}
        for name in self.names if self.notation.missing else ():
            words = [word.lower() for pattern, word in self.notation.missing if is_named(name, pattern)]
            if words and (column := self.cells[name]).dtype.kind == "O" and not is_named(name, *self.notation.labels):
                blanked[name] = column.mask(column.astype("string").str.strip().str.lower().isin(words))
        return replace(self, cells=pd.DataFrame(dict(self.cells) | blanked)) if blanked else self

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
            is_text = np.array([not isinstance(cell, NUMERIC) for cell in column.tolist()], bool)
            text = self._plain(name, text_of(column[is_text]))
            if not (is_read := pd.to_numeric(text, errors="coerce").notna() | text.isna()).all():
                self.require(name, is_read, self._not_a_number(name, text.index[int(is_read.argmin())]), text)
            column = column.mask(is_text, text.astype(object).where(text.notna(), np.nan))
        values = column.astype(float)
        self.require(name, ~np.isinf(values.to_numpy()), "is infinite; leave a missing value empty")
        return values

    def text(self, name: str) -> Column:
        """Only an empty cell is missing, as a class may well be called "none"."""
        column = self.cells[name].astype("string").str.strip().replace("", None)
        return column.astype(object).where(column.notna(), None)

    def labels(self, name: str) -> Column:
        codes, written = pd.factorize(self.cells[name], use_na_sentinel=False)
        labels = pd.Series(written).astype("string").str.strip().fillna("").to_numpy(object)
        self.require(name, (labels != "")[codes], "is empty, and every row needs a label here")
        spellings: dict[str, Any] = {}
        for label in labels:
            if (first := spellings.setdefault(spelling_free(label).rstrip(".\ufffd"), label)) != label:
                fault = f"looks like {first!r}; spell one run alike, or name two apart"
                self.require(name, (labels != label)[codes], fault)
        is_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels)
        labels = labels.astype("int64" if is_whole else object)
        return pd.Series(labels[codes], self.cells.index, labels.dtype, name)

    def stamps(self, name: str) -> Column:
        """Numbers, as integers with every digit if they are all whole."""
        if self.cells[name].dtype.kind in "iu":
            return self.cells[name]
        if share(self.cells[name], re.compile(r"-?[0-9]+")) == 1 and self.cells[name].dtype.kind != "f":
            with suppress(ValueError, TypeError, OverflowError):
                return self.cells[name].astype("string").astype("int64")
        values = self.numbers(name)
        return values.astype("int64") if ((values == values.round()) & (abs(values) < 2**53)).all() else values

    def require(self, name: str, is_fine: ArrayLike, fault: str, among: "Column | None" = None) -> None:
        """Refuse the first cell of a column, or of the part `among` it, that is not fine."""
        if not (is_fine := np.asarray(is_fine, bool)).all():
            row = (self.cells if among is None else among).index[int(is_fine.argmin())]
            line = int(self.lines[name].loc[row]) if self.lines is not None and name in self.lines else row
            cell = "" if pd.isna(cell := self.cells[name].loc[row]) else str(cell)[:40]
            raise InputError(f"{self.source}, line {line}, column {name}: {cell!r} {fault}")

    def _plain(self, name: str, text: Column) -> Column:
        """With numbers written as Python reads them. A column's own decimal mark goes before the file's."""
        text = text.str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        decimal = self.notation.decimal or spelling.decimal_mark(text.dropna()[:2000]) or self.notation.found.get(None)
        if (decimal := decimal or spelling.decimal_mark(text.dropna())) is None:
            is_open = text.str.fullmatch(GROUPED.format(",", r"\.")).fillna(False)
            self.require(name, ~is_open, "could be a decimal or thousands; give the decimal mark (--decimal)", text)
        grouping = "[.'\u2019 \xa0\u202f]" if decimal == "," else "[,'\u2019 \xa0\u202f]"
        is_grouped = text.str.fullmatch(GROUPED.format(grouping, re.escape(decimal or "."))).fillna(False)
        text = text.mask(is_grouped, text.str.replace(grouping, "", regex=True))
        return text.str.replace(",", ".") if decimal == "," else text

    def _not_a_number(self, name: str, line: int) -> str:
        if (word := str(self.cells[name].loc[line]).strip()) == UNCALCULATED:
            return "is a formula that was saved without its result; open the file in a spreadsheet and save it again"
        row = self.cells.loc[line].dropna().astype(str).str.strip()
        if row.nunique() > 1 and not any(map(is_value, row)):
            return "is not a number" + OTHER_LINE
        if name == self.names[0] and line == self.cells.index[-1]:
            return "is not a number; put an empty line above notes and totals, or delete them"
        return f"is not a number; if it means no reading, give --missing {shlex.quote(word[:40])}"
