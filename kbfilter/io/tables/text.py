"""Delimited text, whatever its encoding, separator and decimal mark, and with or without a title."""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.io.tables.sheet import NOTHING, NUMBER, Notation, Sheet, decimal_mark

SAMPLE_LINES = 80
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
NO_SEPARATOR = "\x1f"


def read_text(path: Path, notation: Notation) -> Sheet:
    # Only the encodings that spreadsheets use, and no judging of how much the text looks like prose.
    decoded = charset_normalizer.from_path(
        path, cp_isolation=ENCODINGS, threshold=1.0, preemptive_behaviour=False
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    content = str(decoded).removeprefix("\ufeff").encode()
    del decoded
    sample = list(islice(io.TextIOWrapper(io.BytesIO(content), "utf-8"), SAMPLE_LINES))
    separator = find_separator(sample)
    rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
    header = header_row(rows, str(path))
    if sum(map(bool, rows[header])) == 1 and separator == "," and not sample[header].rstrip().endswith(","):
        separator, rows = (
            NO_SEPARATOR,
            list(csv.reader(sample, delimiter=NO_SEPARATOR)),
        )  # a lone column's commas are decimal
    marked = decimal_mark(cell for row in rows[header + 1 :] for cell in row)
    if (
        marked is None
        and separator == ";"
        and any(NUMBER.fullmatch(cell) and "," in cell for row in rows for cell in row)
    ):
        marked = ","
    notation = replace(notation, decimal=notation.decimal or marked)
    cells = pd.read_csv(
        io.BytesIO(content),
        sep=separator,
        header=None,
        names=range(max(map(len, rows[header:])) + 1),
        skiprows=header + 1,
        skip_blank_lines=False,
        skipinitialspace=True,
        keep_default_na=False,
        na_values=[""],
        decimal="," if notation.decimal == "," != separator else ".",
        float_precision="round_trip",
    )
    cells.index += header + 2
    sheet = named(cells, rows[header], str(path), notation)
    if sheet.gaps and len(sheet.names) > 1:
        lines = content.splitlines()  # a line with nothing at all on it cannot be a row of several cells
        sheet = replace(sheet, gaps=tuple(line for line in sheet.gaps if lines[line - 1].strip(b" ")))
    return sheet


def find_separator(lines: Sequence[str]) -> str:
    sample = "".join(line for line in lines if line.strip())
    marks = [mark for mark in ",;\t|" if mark in sample]
    if (
        not marks
        and len(lines) > 1
        and len(lines[-1].split()) > 1
        and all(NUMBER.fullmatch(cell) for cell in lines[-1].split())
    ):
        return " "
    if len(marks) < 2:
        return marks[0] if marks else ","
    dialect = clevercsv.Sniffer().sniff(sample[:20_000], delimiters=marks)
    return str(dialect.delimiter) if dialect and dialect.delimiter else marks[-1]


def header_row(rows: Sequence[Sequence[str]], source: str) -> int:
    """The first row with the most words. Titles have fewer, and so do rows of numbers."""
    cells = [[cell.strip() for cell in row if cell.strip().lower() not in NOTHING] for row in rows]
    words = [sum(not NUMBER.fullmatch(cell) for cell in row) for row in cells]
    if not any(words):
        raise InputError(f"{source} has no header row to name its columns" if any(cells) else f"{source} is empty")
    header = words.index(max(words))
    # Above a lone column, a title has as many words as the header, which is the last line before the numbers.
    below = [k for k in range(header + 1, len(cells)) if cells[k]]
    while max(words) == 1 and len(below) > 1 and words[below[0]] == len(cells[below[0]]) == 1:
        header = below.pop(0)
    return header


def named(cells: pd.DataFrame, header: Sequence[str], source: str, notation: Notation) -> Sheet:
    """Name the columns, and drop the empty rows and the columns with no name."""
    names = [name.strip() for name in header]
    last = max(k for k, name in enumerate(names) if name)
    is_blank = pd.isna(cells).to_numpy()
    if (is_spilled := ~is_blank[:, last + 1 :].all(1)).any():
        raise InputError(
            f"{source}, line {cells.index[int(is_spilled.argmax())]} has more cells than the header has names"
        )
    kept = [k for k, name in enumerate(names) if name]
    is_empty, lines = np.asarray(is_blank[:, kept].all(1)), cells.index.to_numpy()
    rows = cells.iloc[np.flatnonzero(~is_empty), kept].set_axis([names[k] for k in kept], axis=1)
    is_between = np.logical_or.accumulate(~is_empty) & np.logical_or.accumulate(~is_empty[::-1])[::-1]
    return Sheet(source, rows, notation, tuple(lines[is_empty & is_between].tolist()))
