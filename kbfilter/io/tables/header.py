"""Tell a table's header from the titles above it, the units below it and the data."""

import re
from collections.abc import Sequence
from itertools import accumulate

from kbfilter.core.errors import InputError
from kbfilter.io.tables.cells import NOTHING, is_value

MARK = re.compile(r"^\s*(?:#(?!N/A)|%|//)+ *")
FAMILIAR = re.compile(r"time|sequence|[xyu]_.+|(date|date.?time|time.?stamp)", re.IGNORECASE)
UNIT = re.compile(
    r"[\[(].*[\])]|(?=.*[/^°%])\S{1,9}|[nµumcdhkM]?([smgVAWNJKT]|Pa|Hz|bar|rad)|[hCF]|dBm?|pp[mb]|TS|UTC|Smp|Avg|\d+[sdn]"
    r"|(?i:deg.*|sec(ond)?s?|min(ute)?s?|hours?|days?|met[er]+s?|volts?|celsius|kelvin|counts|units?|[ymdhs:/ .-]{8,})"
)
Row = Sequence[str]


def find_header(rows: Sequence[Row], source: str) -> tuple[list[str], int]:
    """The columns' names, and how many rows come before the data. The last rows show which columns hold values."""
    written = [[cell.strip() for cell in row] for row in rows]
    rows = [["" if cell.lower() in NOTHING else cell for cell in row] for row in written]
    last = [row for row in rows if any(map(is_value, row)) and not MARK.fullmatch(row[0])][-3:]
    numeric = {k for row in last for k, cell in enumerate(row) if is_value(cell)}
    least, width = min((sum(map(is_value, row)) for row in last), default=1), min(map(_width, last), default=1)
    size = max(map(_width, last), default=0)
    above: dict[int, Row] = {}  # the rows with words, down to the first row of data
    headings: list[int] = []  # the last block of them with words in place of values
    for number, row in enumerate(rows):
        cells = [cell for k, cell in enumerate(row) if cell and (k in numeric or not numeric)]
        words = sum(not is_value(cell) for cell in cells)
        if not words and len(cells) >= least and (headings or any(_width(r) >= width for r in above.values())):
            break
        if words and not (headings and is_value(row[0])):
            above[number] = row = _unmarked(written[number], max(map(len, last), default=0))
            is_wide = _width(row) >= width or 2 * sum(map(bool, row)) > width
            if (2 * words > len(cells) or (row[0].lower() == "time" and is_wide)) and (is_wide or headings):
                headings = [*(headings if headings and headings[-1] == list(above)[-2] else []), number][-5:]
    # Columns may be named by numbers, such as wavelengths.
    headings = headings or sorted(above, key=lambda number: -_width(above[number]))[:1]
    if not headings or any(sum(map(is_value, row)) == size for row in rows[: headings[0]] if size > 1):
        raise InputError(f"{source} has no header row to name its columns" if last else f"{source} is empty")
    ranked = sorted(headings, key=lambda k: (-_likeness(above[k], size) + 0.3 * bool(MARK.match(rows[k][0])), -k))
    for count in range(1, len(ranked) + 1):
        names = _joined([above[k] for k in sorted(ranked[:count])])
        if len(set(names[1:size]) - {"", names[0]}) >= size - 1:
            break
    else:
        count, names = 1, list(above[ranked[0]])
    end = max(ranked[:count])
    for number in (k for k in headings if k > end):
        if len(said := set(above[number]) - {""}) < 2 and not any(map(UNIT.fullmatch, said)):
            if names[0] or _width(above[number]) > 1:
                break  # one stray word, which is for the reader of its column to refuse
            names[0] = above[number][0]  # pandas gives the index's name a row of its own
        end = number
    return names, end + 1


def _likeness(row: Row, size: int) -> float:
    """How much a row looks like the names of `size` columns."""
    names = sum(0.3 if UNIT.fullmatch(cell) else 1 for cell in set(row[:size]) if cell and not is_value(cell))
    familiar = max((0.6 if found[1] else 1 for cell in row if (found := FAMILIAR.fullmatch(cell))), default=0)
    return (names + familiar) / max(size, 1) - 0.2 * (_width(row) > size)


def _joined(rows: Sequence[Row]) -> list[str]:
    """Several rows of names as one. A name in an upper row also stands over the empty cells to its right."""
    size = max(map(len, rows))
    padded = [[*row, *[""] * (size - len(row))] for row in rows]
    spread = [list(accumulate(row, lambda left, cell: cell or left)) for row in padded[:-1]]
    columns = zip(zip(*spread, padded[-1], strict=True), zip(*padded, strict=True), strict=True)
    return ["_".join(dict.fromkeys(filter(None, parts))) if any(own) else "" for parts, own in columns]


def _unmarked(row: Row, size: int) -> Row:
    """Without its comment mark, which may have had a cell to itself."""
    if not MARK.match(row[0]):
        return row
    cells = [MARK.sub("", row[0]), *row[1:]]
    if len(cells) == 1 and len(cells[0].split()) == size:
        return cells[0].split()
    return cells[1:] if not cells[0] and _width(cells) > size else cells


def _width(row: Row) -> int:
    return max((k + 1 for k, cell in enumerate(row) if cell), default=0)
