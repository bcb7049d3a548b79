"""Tell a table's last rows from the legends and comments below it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from kbfilter.io.tables.cells import MARK, Row, is_value, width_of

JUDGED_ROWS = 40
WORD = re.compile(r"[^\W\d]|[#%/*]")
LEGEND = re.compile(r"[^\s:=]+ ?[:=] |[^\d:][^:]*: ")  # such as "-999 = none" or "Wind speed: m/s"


def count_rows(rows: Sequence[Row], nothing: Collection[str]) -> int:
    """How many of a file's last `rows` come before its notes. The words in `nothing` are missing values.

    A line that may be a damaged row stays, so that its column's reader refuses it.
    """

    def is_entry(cell: str) -> bool:
        return bool(cell) and (cell.lower() in nothing or is_value(cell))

    def is_remark(row: Row) -> bool:
        is_marked = MARK.match(row[0]) or LEGEND.match(row[0] + " ")
        return row[1:2] == ["="] or bool(is_marked and not any(map(is_entry, row[1:])))

    rows = [[cell.strip() for cell in row] for row in rows]
    valued = [k for k, row in enumerate(rows) if any(map(is_entry, row)) and not is_remark(row)]
    # Where rows start with values, a line that starts with a word is no row, whatever numbers it quotes.
    # A word that starts several is a run's label.
    firsts = Counter(rows[k][0] for k in valued)
    starts = {first for first, count in firsts.items() if count > 2 or is_entry(first) or not WORD.match(first)}
    plain = [k for k in valued if rows[k][0] in starts]
    judged = valued[-JUDGED_ROWS:]
    data = plain if 2 * len(set(plain) & set(judged)) > len(judged) else valued
    if not data:
        return len(rows)
    end = data[-1] + 1
    width = max(width_of(rows[k]) for k in data[-3:])
    labels = {rows[k][0] for k in data}
    for number, row in enumerate(rows[end:], end):
        if not any(row):
            if width > 1:  # in a lone column, an empty line may be a missing value
                break
            continue
        is_cut_short = row[0][:1].isdigit() and " " not in row[0] and width_of(row) == 1
        if (
            row[0] in labels
            or is_cut_short
            or not (is_remark(row) or (width_of(row) != width and number not in valued))
        ):
            end = number + 1
    return end
