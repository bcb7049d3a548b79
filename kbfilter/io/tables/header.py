"""Tell a table's header from the titles above it, the units below it and the data."""

import re
from collections.abc import Sequence
from itertools import accumulate

from kbfilter.core.errors import InputError
from kbfilter.io.tables.cells import NOTHING, is_value

MARK = re.compile(r"^\s*(?:#(?!N/A|[A-Z/0]+[!?])|%|//)+ *")  # but not a spreadsheet's #DIV/0!
FAMILIAR = re.compile(r"time|sequence|[xyu]_.+|(date|date.?time|time.?stamp)", re.IGNORECASE)
UNIT = re.compile(  # in brackets, compound, SI, loggers' codes, and in words
    r"[\[(]\D*\d?[\])]|[^#]{0,6}[/^°%]\S{0,4}|-{3,}|[nµumcdhkM]?([smgVAWNJKT]|Pa|Hz|bar|rad)|[hCF]|dBm?|pp[mb]"
    r"|TS|UTC|Smp|Avg|\d+[sdn]|[ymdhsYMDHS:/ .-]{8,}"
    r"|(?i:deg.*|sec(ond)?s?|min(ute)?s?|hours?|days?|met[er]+s?|volts?|celsius|kelvin|counts|units?)"
)
Row = Sequence[str]


def find_header(rows: Sequence[Row], source: str) -> tuple[list[str], int]:
    """The columns' names, and how many rows come before the data."""
    written = [[cell.strip() for cell in row] for row in rows]
    filled = [["" if cell.lower() in NOTHING else cell for cell in row] for row in written]
    data = [row for row in filled if any(map(is_value, row)) and not MARK.fullmatch(row[0])][-3:]
    size, headings = max(map(_width, data), default=0), _headings(written, filled, data)
    if not headings or any(sum(map(is_value, row)) == size > 1 for row in filled[: min(headings)]):
        raise InputError(f"{source} has no header row to name its columns" if data else f"{source} is empty")
    # The likeliest row gives the names. Others join it only until every column has a name of its own.
    ranked = sorted(headings, key=lambda k: (0.3 * bool(MARK.match(filled[k][0])) - _likeness(headings[k], size), -k))
    choices = [(_joined([headings[k] for k in sorted(used)]), max(used)) for used in accumulate([k] for k in ranked)]
    names, end = next((c for c in choices if len(set(c[0][1:size]) - {"", c[0][0]}) >= size - 1), choices[0])
    for number, row in [(k, row) for k, row in headings.items() if k > end]:
        if len(words := set(row) - {""}) < 2 and not any(map(UNIT.fullmatch, words)):
            if names[0] or _width(row) > 1:
                break  # one stray word, which is for the reader of its column to refuse
            names[0] = row[0]  # pandas gives the index's name a row of its own
        end = number
    is_timed = "time" in map(str.lower, names)  # then a row of dashes is no step, but says that there are no units
    return names, end + 1 + any(is_timed and set(row) - {""} == {"-"} for row in written[end + 1 : end + 2])


def _headings(written: list[list[str]], filled: Sequence[Row], data: Sequence[Row]) -> dict[int, Row]:
    """The last block of rows, above the first that is like `data`, with words where that has values."""
    numeric = {k for row in data for k, cell in enumerate(row) if is_value(cell)}
    least, width = min((sum(map(is_value, row)) for row in data), default=1), min(map(_width, data), default=1)
    above: dict[int, Row] = {}  # every row with a word
    block: list[int] = []
    for number, row in enumerate(filled):
        cells = [cell for k, cell in enumerate(row) if cell and (k in numeric or not numeric)]
        words = sum(not is_value(cell) for cell in cells)
        if not words and len(cells) >= least and (block or any(_width(r) >= width for r in above.values())):
            break
        if words and not (block and is_value(row[0])):
            above[number] = row = _unmarked(written[number], max(map(len, data), default=0))
            is_wide = _width(row) >= width or 2 * sum(map(bool, row)) > width
            if (2 * words > len(cells) or (row[0].lower() == "time" and is_wide)) and (is_wide or block):
                block = [*(block if block and block[-1] == list(above)[-2] else []), number][-5:]
    # With no such block, most columns are named by numbers, such as wavelengths.
    return {k: above[k] for k in block or sorted(above, key=lambda k: -_width(above[k]))[:1]}


def _likeness(row: Row, size: int) -> float:
    """How much a row looks like the names of `size` columns."""
    names = sum(0.3 if UNIT.fullmatch(cell) else 1 for cell in set(row[:size]) if cell and not is_value(cell))
    familiar = max((0.6 if found[1] else 1 for cell in row if (found := FAMILIAR.fullmatch(cell))), default=0)
    return (names + familiar) / max(size, 1) - 0.2 * (_width(row) > size)


def _joined(rows: Sequence[Row]) -> list[str]:
    """Several rows of names as one. A name in an upper row also stands over the empty cells to its right."""
    size = max(map(len, rows))
    padded = [[*row, *[""] * (size - len(row))] for row in rows]
    spread: list[Row] = [list(accumulate(row, lambda left, cell: cell or left, initial=""))[1:] for row in padded[:-1]]
    columns = zip(zip(*spread, padded[-1], strict=True), zip(*padded, strict=True), strict=True)
    return ["_".join(dict.fromkeys(filter(None, parts))) if any(own) else "" for parts, own in columns]


def _unmarked(row: list[str], size: int) -> list[str]:
    """Without its comment mark, which may have had a cell to itself."""
    if not MARK.match(row[0]):
        return row
    cells = [MARK.sub("", row[0]), *row[1:]]
    if len(cells) == 1 and len(cells[0].split()) == size:
        return cells[0].split()
    return cells[1:] if not cells[0] and _width(cells) > size else cells


def _width(row: Row) -> int:
    return max((k + 1 for k, cell in enumerate(row) if cell), default=0)
