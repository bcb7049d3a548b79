"""Excel's workbooks. pandas would read their errors and their formulas without results as missing values."""

import io
from contextlib import closing
from typing import Any

import pandas as pd

from kbfilter.core.limits import require_within
from kbfilter.io import files
from kbfilter.io.tables.cells import UNCALCULATED, decimal_mark, is_value
from kbfilter.io.tables.header import find_header
from kbfilter.io.tables.notes import count_rows
from kbfilter.io.tables.packing import require_small
from kbfilter.io.tables.sheet import Notation, Sheet
from kbfilter.io.tables.text import SAMPLE_LINES


def read_workbook(content: bytes, source: str, notation: Notation) -> Sheet:
    """The first sheet that has numbers."""
    files.require_extra("openpyxl", "xlsx", "reading xlsx")
    require_small(content)
    sampled = SAMPLE_LINES + (notation.header.stop if notation.header else 0)
    rows: list[list[Any]] = []
    with closing(_opened(content, data_only=True)) as book:
        for page in book.worksheets:
            values = _values(page, content)
            if any(is_value(cell) for row in _as_text(values[:sampled]) for cell in row):
                rows = values
                break
    written = (cell for row in rows[:80] for cell in row if isinstance(cell, str))
    notation.found[None] = decimal_mark(written) or ""
    names, skipped = find_header(_as_text(rows[:sampled]), source, notation.nothing, notation.header)
    last = _as_text(rows[skipped:][-SAMPLE_LINES:])
    body = rows[skipped : len(rows) - len(last) + count_rows(last, notation.nothing)]
    cells = pd.DataFrame(body, range(skipped + 1, skipped + 1 + len(body)), dtype=object)
    cells = cells.reindex(columns=range(max(len(names), cells.shape[1])))
    dated = {k: own for k, column in cells.items() if (own := column.infer_objects()).dtype.kind in "Mm"}
    return Sheet.of(pd.DataFrame(dict(cells) | dated), names, source, notation)


def _opened(content: bytes, data_only: bool) -> Any:
    import openpyxl

    return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)


def _values(page: Any, content: bytes) -> list[list[Any]]:
    """Each row up to its last value, down to the last row with one. An error is its text, such as #DIV/0!."""
    from openpyxl.cell.read_only import EMPTY_CELL

    page.reset_dimensions()  # some programs write wrong ones
    rows: list[list[Any]] = []
    doubtful = []
    width = 0
    for number, row in enumerate(page.rows):
        rows.append([None if cell.value == "" else cell.value for cell in row])
        # A formula whose result is empty text has another type.
        empty = (k for k, cell in enumerate(row) if cell.value is None and cell is not EMPTY_CELL)
        doubtful += [(number, k) for k in empty if row[k].data_type == "n"]
        width = max(width, len(row))
        require_within("rows in one call, counting those in gaps", number)
        require_within("cells in one table", width * number)
    if doubtful:  # openpyxl gives either formulas or their results, so it takes a second reading to tell
        formulas = _formulas(content, page.title)
        for number, k in formulas.intersection(doubtful):
            rows[number][k] = UNCALCULATED
    for row in rows:
        while row and row[-1] is None:
            row.pop()
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _formulas(content: bytes, title: str) -> set[tuple[int, int]]:
    with closing(_opened(content, data_only=False)) as book:
        book[title].reset_dimensions()
        return {(i, k) for i, row in enumerate(book[title].rows) for k, cell in enumerate(row) if cell.data_type == "f"}


def _as_text(rows: list[list[Any]]) -> list[list[str]]:
    width = max(map(len, rows), default=0)
    return [["" if cell is None else str(cell) for cell in row] + [""] * (width - len(row)) for row in rows]
