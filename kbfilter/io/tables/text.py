"""Delimited text from a file or a stream, whatever its encoding, separator and decimal mark."""

import csv
import io
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd
from packaging.version import Version

from kbfilter.core.errors import InputError
from kbfilter.data.columns import spelling_free
from kbfilter.io.tables.cells import NUMBER, decimal_mark, is_value
from kbfilter.io.tables.header import MARK, find_header
from kbfilter.io.tables.sheet import Notation, Sheet

SAMPLE_LINES = 400
# From pandas 3.1 on, floats are read exactly without asking, and asking is deprecated.
EXACT_FLOATS: dict[str, Any] = {} if Version(pd.__version__) >= Version("3.1") else {"float_precision": "round_trip"}
LONE = "\x1f"  # separates nothing
COMMENT = re.compile(MARK.pattern + r"(?:(?<= )[^\W\d]|\D*$)")


def encoding_of(content: bytes, source: str) -> str:
    """Among those that spreadsheets use. Nearly any bytes are valid UTF-16, so it needs the zeros of its digits."""
    allowed = ["utf_16", "utf_16_le", "utf_16_be"] if content[:1000].count(0) > 3 else ["utf_8", "cp1252"]
    found = charset_normalizer.from_bytes(content, cp_isolation=allowed, threshold=1.0, preemptive_behaviour=False)
    if (best := found.best()) is None:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252")
    return "utf_8_sig" if any("utf_8" in match.could_be_from_charset for match in found) else best.encoding


@dataclass(frozen=True)
class TextReader:
    """What the first lines say about how to read the others."""

    source: str
    notation: Notation
    separator: str
    names: list[str]
    skipped: int  # lines before the data

    @classmethod
    def of(cls, sample: Sequence[str], source: str, notation: Notation, marks: str = "\t;|, ") -> "TextReader":
        separator = _separator([line for line in sample if line.strip()], marks)
        rows = [_cells(line, separator) for line in sample]
        names, skipped = find_header(rows, source)
        if len(names) == 1 and separator in ", ":  # then these are part of the numbers
            return cls.of(sample, source, notation, marks.replace(separator, ""))
        body = [cell for row in rows[skipped:][:80] for cell in row[:200]]
        is_european = separator == ";" and any("," in cell and NUMBER.fullmatch(cell) for cell in body)
        notation.found[None] = decimal_mark(body) or "," * is_european
        return cls(source, notation, separator, names, skipped)

    def read(self, lines: Iterable[tuple[int, str]]) -> Sheet:
        """From numbered lines of data. A line with nothing on it cannot be a row of several cells."""
        body, numbers, width, mark = io.BytesIO(), array("q"), len(self.names), self.separator
        for number, line in lines:
            if not COMMENT.match(line) and (line.strip(" \n") or len(self.names) == 1):
                line = "nan\n" if line.strip() == '""' else line  # how pandas writes a lone column's NaN
                body.write(line.replace("\0", "\ufffd").encode())
                numbers.append(number)
                width = max(width, len(line.split()) if mark == " " else line.count(mark) + 1)
        body.seek(0)
        wanted = [spelling_free(pattern) for pattern in (*self.notation.labels, "*time*", "*stamp*")]
        cells = pd.read_csv(
            body,
            sep=r"\s+" if mark == " " else mark,
            names=range(width),
            dtype={
                k: object for k, n in enumerate(self.names) if any(fnmatchcase(spelling_free(n), p) for p in wanted)
            },
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            decimal="," if (self.notation.decimal or self.notation.found[None]) == "," != mark else ".",
            **EXACT_FLOATS,
        ).pipe(lambda table: table.set_axis(np.array(numbers)[: len(table)]))
        swallowed = rf"\n.*{re.escape(mark)}\s*\d"
        for _, column in cells.items() if len(cells) < len(numbers) else ():  # some cell runs over several lines
            if (is_long := column.astype(str).str.contains(swallowed)).any():
                raise InputError(f"{self.source}, line {is_long.idxmax()} opens a quotation that takes in later rows")
        if mark == " " and (is_short := cells[len(self.names) - 1].isna()).any():
            raise InputError(f"{self.source}, line {is_short.idxmax()} lacks a cell, and spaces do not show which")
        return Sheet.of(cells, self.names, self.source, self.notation)


def _separator(lines: Sequence[str], marks: str) -> str:
    """clevercsv chooses among the marks that stand beside values in the last lines."""
    last = [line for line in lines if re.search(r"\d", line) and not COMMENT.match(line)][-3:] or lines[-1:]
    beside = {
        m: sum(m in n.strip(" ") and any(is_value(c.strip(' \n"')) for c in n.split(m)) for n in last) for m in marks
    }
    likely = [m for m in marks if 2 * beside[m] > len(last)] or [m for m in marks.strip(" ") if m in "".join(last)]
    if likely and likely[0] not in ", ":  # then titles without it, and the spaces in dates, would only mislead
        lines, likely = [line for line in lines if likely[0] in line], [mark for mark in likely if mark != " "]
    dialect = clevercsv.Sniffer().sniff("".join(lines[-40:])[-20_000:], likely) if len(likely) > 1 else None
    return str(dialect.delimiter) if dialect and dialect.delimiter else [*likely, LONE][0]


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip().replace("\t", " ") if separator == " " else line.rstrip("\n")
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
