"""Delimited text from a file or a stream, whatever its encoding, separator and decimal mark."""

import csv
import io
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain

import charset_normalizer
import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.data.columns import spelling_free
from kbfilter.io.tables.cells import NUMBER, decimal_mark, is_value
from kbfilter.io.tables.header import find_header
from kbfilter.io.tables.sheet import Notation, Sheet

SAMPLE_LINES = 400
LONE = "\x1f"  # separates nothing
COMMENT = re.compile(r"\s*(?:#(?!N/A|[A-Z/0]+[!?])|%|//)+(?: +[^\W\d]|\D*$)")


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
        """The separator is the first of the marks that sets a value free in the last lines."""
        last = [line for line in sample if re.search(r"\d", line) and not COMMENT.match(line)][-3:] or sample
        bare = [re.sub(r'"[^"]*"', "0", line).replace(",\t", ",") for line in last]
        freed = {m: sum(m in line and any(is_value(c.strip()) for c in line.split(m)) for line in bare) for m in marks}
        found = (mark for mark in marks if 2 * freed[mark] > len(bare))
        separator = next(chain(found, (mark for mark in marks.strip(" ") if mark in "".join(bare[-1:])), LONE))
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
            float_precision="round_trip",
        ).pipe(lambda table: table.set_axis(np.array(numbers)[: len(table)]))
        if len(cells) < len(numbers):  # some cell runs over several lines
            for line, _ in cells.map(str).stack().loc[lambda c: c.str.count(f"\n.*{re.escape(mark)}\\s*\\d") > 0].index:
                raise InputError(f"{self.source}, line {line} opens a quotation that swallows the rows below it")
        if mark == " " and (is_short := cells[len(self.names) - 1].isna()).any():
            raise InputError(f"{self.source}, line {is_short.idxmax()} lacks a cell, and spaces do not show which")
        return Sheet.of(cells, self.names, self.source, self.notation)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip().replace("\t", " ") if separator == " " else line.rstrip("\n")
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
