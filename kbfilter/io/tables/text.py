"""Delimited text from a file or a stream, whatever its encoding, separator and decimal mark."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd
from packaging.version import Version

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.io.tables.cells import CLOCK, MARK, NUMBER, Row, decimal_mark, is_value
from kbfilter.io.tables.header import find_header
from kbfilter.io.tables.notes import count_rows
from kbfilter.io.tables.sheet import Notation, Sheet, is_named

SAMPLE_LINES = 400
TAIL_BYTES = 1 << 18  # in which notes below the table are looked for
# From pandas 3.1 on, floats are read exactly without asking, and asking is deprecated.
EXACT_FLOATS: dict[str, Any] = {} if Version(pd.__version__).release >= (3, 1) else {"float_precision": "round_trip"}
LONE = "\x1f"  # separates nothing
COMMENT = re.compile(MARK.pattern + r"(?:(?<= )[^\W\d]|\D*$)")

MAYBE_NO_ROW = re.compile(rb'\n(?=[ \t]*(?:[#%/\n]|""\s*\n))')
LOST_AS_NUMBER = re.compile(r"0\d.*|-?\d{16,}")  # leading zeros, and more figures than a float holds
TIME_NAMES = ("*time*", "*stamp*", "*date*", "*zeit*", "*tijd*", "*utc*", "*clock*", "h*")


def encoding_of(content: bytes, source: str) -> str:
    """Among those that spreadsheets use. Nearly any bytes are valid UTF-16, so it needs the zeros of its digits."""
    allowed = ["utf_16", "utf_16_le", "utf_16_be"] if content[:1000].count(0) > 3 else ["utf_8", "cp1252"]
    found = charset_normalizer.from_bytes(content, cp_isolation=allowed, threshold=1.0, preemptive_behaviour=False)
    if (best := found.best()) is None:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252")
    return "utf_8_sig" if any("utf_8" in match.could_be_from_charset for match in found) else best.encoding


def as_utf8(content: bytes, source: str) -> bytes:
    """With plain line feeds. Most files are so already, and copying a large one takes as long as parsing it."""
    encoding = encoding_of(content, source)
    content = content.removeprefix(BOM_UTF8) if encoding == "utf_8_sig" else content.decode(encoding).encode()
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


def read_text(content: bytes, source: str, notation: Notation) -> Sheet:
    content = as_utf8(content, source)
    sample = list(islice(io.BytesIO(content), SAMPLE_LINES + (notation.header.stop if notation.header else 0)))
    reader = TextReader.of([line.decode() for line in sample], source, notation)
    body = content[sum(map(len, sample[: reader.skipped])) :]
    last = body[-TAIL_BYTES:].splitlines(keepends=True)[int(len(body) > TAIL_BYTES) :][-SAMPLE_LINES:]
    count = count_rows([_cells(line.decode(), reader.separator) for line in last], notation.nothing)
    return reader.read(body[: len(body) - sum(map(len, last[count:]))], reader.skipped + 1)


@dataclass(frozen=True)
class TextReader:
    """What the first lines say about how to read the others."""

    source: str
    notation: Notation
    separator: str
    names: list[str]
    skipped: int  # lines before the data
    texts: tuple[int, ...]  # columns that are kept as they are written

    @classmethod
    def of(cls, sample: Sequence[str], source: str, notation: Notation, marks: str = "\t;|, ") -> "TextReader":
        table = sample[notation.header.start if notation.header else 0 :]
        words = [re.split(r"\s*[\t;|, ]", line.strip(" \n").replace('"', ""), maxsplit=20) for line in table]
        separator = _separator([line for line in table[: count_rows(words, notation.nothing)] if line.strip()], marks)
        rows = [_cells(line, separator) for line in sample]
        names, skipped = find_header(rows, source, notation.nothing, notation.header)
        if len(names) == 1 and separator in ", ":  # then these are part of the numbers
            return cls.of(sample, source, notation, marks.replace(separator, ""))
        body = [cell for row in rows[skipped:][:80] for cell in row[:200]]
        is_european = separator == ";" and any("," in cell and NUMBER.fullmatch(cell) for cell in body)
        notation.found[None] = decimal_mark(body) or "," * is_european
        texts = (k for k, name in enumerate(names) if _stays_text(name, k, rows[skipped:], notation))
        return cls(source, notation, separator, names, skipped, tuple(texts))

    def read(self, body: bytes, first_line: int) -> Sheet:
        """From consecutive lines of data, in UTF-8."""
        mark = self.separator
        body, numbers = self._rows(body.replace(b"\0", "\ufffd".encode()), first_line)
        width = max(len(self.names), _most_cells(body, mark))
        require_within("columns in one table", width)
        require_within("cells in one table", width * len(numbers))
        cells = pd.read_csv(
            io.BytesIO(body),
            sep=r"\s+" if mark == " " else mark,
            names=range(width),
            dtype=dict.fromkeys(self.texts, object),
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            decimal="," if (self.notation.decimal or self.notation.found[None]) == "," != mark else ".",
            **EXACT_FLOATS,
        ).pipe(lambda table: table.set_axis(numbers[: len(table)]))
        swallowed = rf"\n.*{re.escape(mark)}\s*\d"
        for _, column in cells.items() if len(cells) < len(numbers) else ():  # some cell runs over several lines
            if (is_long := column.astype(str).str.contains(swallowed)).any():
                raise InputError(f"{self.source}, line {is_long.idxmax()} opens a quotation that takes in later rows")
        if mark == " " and (is_short := cells[len(self.names) - 1].isna()).any():
            raise InputError(f"{self.source}, line {is_short.idxmax()} lacks a cell, and spaces do not show which")
        return Sheet.of(cells, self.names, self.source, self.notation)

    def _rows(self, body: bytes, first_line: int) -> tuple[bytes, Array]:
        """Without comments, and the number of each line that is left. An empty line is no row of several cells."""
        body += b"" if body[-1:] in b"\n" else b"\n"
        codes = np.frombuffer(body, np.uint8)
        starts = np.r_[0, np.flatnonzero(codes == ord("\n")) + 1]
        require_within("rows in one call, counting those in gaps", len(starts) - 1)
        is_row = np.ones(len(starts) - 1, bool)
        # Python looks only at the few lines that may be something else.
        is_doubtful = np.isin(codes[starts[:-1]], list(b' \t#%/"\n')).any()
        doubtful = [found.start() for found in MAYBE_NO_ROW.finditer(b"\n" + body)] if is_doubtful else []
        pieces = []
        copied = 0
        for k in starts.searchsorted(doubtful).tolist():
            line = body[starts[k] : starts[k + 1]].decode()
            is_row[k] = not COMMENT.match(line) and bool(line.strip(" \n") or len(self.names) == 1)
            if not is_row[k] or line.strip() == '""':  # how pandas writes a lone column's NaN
                pieces += [body[copied : starts[k]], b"nan\n" if is_row[k] else b""]
                copied = starts[k + 1]
        return b"".join([*pieces, body[copied:]]), first_line + np.flatnonzero(is_row)


def _stays_text(name: str, column: int, rows: Sequence[Row], notation: Notation) -> bool:
    if is_named(name, *notation.labels, *(notation.long or ())[:1]):
        return True
    if not is_named(name, *TIME_NAMES, notation.time or "time", *notation.time_parts):
        return False
    cells = [cell for row in rows if column < len(row) and (cell := row[column].strip())]
    is_clock = all(map(CLOCK.fullmatch, cells))  # 10.30 would become 10.3
    return bool(notation.date_format) or is_clock or any(map(LOST_AS_NUMBER.fullmatch, cells))


def _most_cells(body: bytes, mark: str) -> int:
    """In any one line. Separators inside quotes count too, which only adds empty columns."""
    if mark == " ":
        codes = np.frombuffer(body, np.uint8)
        is_space = codes <= ord(" ")
        ends = np.flatnonzero(is_space[1:] & ~is_space[:-1])
        return int(np.diff(ends.searchsorted(np.flatnonzero(codes == ord("\n"))), prepend=0).max(initial=0))
    marks = body.translate(None, bytes(set(range(256)) - {ord(mark), ord("\n")}))
    return int(np.diff(np.flatnonzero(np.frombuffer(marks, np.uint8) == ord("\n")), prepend=-1).max(initial=0))


def _separator(lines: Sequence[str], marks: str) -> str:
    """clevercsv chooses among the marks that stand beside values in the last lines."""
    last = [line for line in lines if re.search(r"\d", line) and not COMMENT.match(line)][-3:] or lines[-1:]
    beside = {
        m: sum(m in n.strip(" ") and any(is_value(c.strip(' \n"')) for c in n.split(m)) for n in last) for m in marks
    }
    likely = [m for m in marks if 2 * beside[m] > len(last)] or [m for m in marks.strip(" ") if m in "".join(last)]
    if likely and likely[0] not in ", ":  # then titles without it, and the spaces in dates, would only mislead
        lines = [line for line in lines if likely[0] in line]
        likely = [mark for mark in likely if mark != " "]
    elif "," in likely and all(re.search(r"\d, ", line) for line in last):  # the spaces only line the columns up
        likely = [","]
    dialect = (
        clevercsv.Sniffer().sniff("".join(lines[-40:])[-20_000:].replace("\0", ""), likely) if len(likely) > 1 else None
    )
    return str(dialect.delimiter) if dialect and dialect.delimiter else [*likely, LONE][0]


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip().replace("\t", " ") if separator == " " else line.rstrip("\n")
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
