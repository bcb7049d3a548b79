"""Tell a table's header from the titles and settings above it, the units below it and the data."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise

from kbfilter.core.errors import InputError
from kbfilter.io.tables.cells import CLOCK, DATE, MARK, NUMBER, SAYS_TIME, Row, is_value, width_of
from kbfilter.io.tables.notes import count_rows
from kbfilter.io.tables.parts import named_parts

FAMILIAR = re.compile(r"time|sequence|[xyu]_.+|(date|date.?time|time.?stamp)", re.IGNORECASE)
UNIT = re.compile(  # in brackets, compound, SI, loggers' codes, and in words
    r"[\[(]\D*\d?[\])]|[^#]{0,6}[/^°%]\S{0,4}|-{3,}|[nµumcdhkM]?([smgVAWNJKT]|Pa|Hz|bar|rad)|[hCF]|dBm?|pp[mb]"
    r"|TS|UTC|Smp|Avg|\d+[sdn]|[ymdhsYMDHS:/ .-]{8,}|yr|mo|dy|hr|mn|n?mi|ft|in|kts?|psi|rpm|[mµu]?[lL]"
    r"|(?i:deg.*|sec(ond)?s?|min(ute)?s?|hours?|days?|met[er]+s?|volts?|celsius|kelvin|counts|units?)"
)
MOST_LEVELS = 3  # rows of spanning names above the likeliest
MOST_SETTINGS = 16  # rows of values under names of their own that may come before the table


def find_header(
    rows: Sequence[Row], source: str, nothing: Collection[str], given: range | None = None
) -> tuple[list[str], int]:
    """The columns' names, and how many rows come before the data.

    The words in `nothing` are missing values. `given` is the rows of the names, if the user has said.
    """
    start = given.start if given else 0
    written = [[cell.strip() for cell in row] for row in rows[start:]]
    written = written[: max(count_rows(written, nothing), len(given or ()))]
    filled = [["" if cell.lower() in nothing else cell for cell in row] for row in written]
    body = filled[len(given or ()) :]
    data = [row for row in body if any(map(is_value, row)) and not MARK.fullmatch(row[0])][-3:]
    size = max(map(width_of, data), default=0)
    if given:
        if not any(map(any, written[: len(given)])):
            raise InputError(f"{source} has nothing on line {start + 1}, where the header should be")
        names = _joined([_unmarked(row, size) for row in written[: len(given)] if any(row)])
        end = len(given) - 1
        headings = _words_below(written, filled, end)
    else:
        headings = _headings(written, filled, data)
        if not headings or any(sum(map(is_value, row)) == size > 1 for row in filled[: min(headings)]):
            fault = "has no header row to name its columns; if it has one, give its line (--header)"
            raise InputError(f"{source} {fault if data else 'is empty'}")
        names, end = _likeliest(headings, written, data)
        if later := _after_settings(written, filled, names, end, size):
            names, skipped = find_header(rows[later:], source, nothing)
            return names, later + skipped
    for number, row in [(k, row) for k, row in headings.items() if k > end]:
        if len(words := set(row) - {""}) < 2 and not any(map(UNIT.fullmatch, words)):
            if (names[0] and not SAYS_TIME.fullmatch(row[0])) or width_of(row) > 1:
                break  # one stray word, which is for the reader of its column to refuse
            names[0] = row[0]  # pandas gives the index's name a row of its own
        end = number
    is_timed = any(map(SAYS_TIME.fullmatch, names))  # then a row of dashes is no step, but says there are no units
    end += any(is_timed and set(row) - {""} == {"-"} for row in written[end + 1 : end + 2])
    return _completed(names, [row for row in filled[end + 1 :] if any(row)][-3:]), start + end + 1


def _words_below(written: Sequence[Row], filled: Sequence[Row], end: int) -> dict[int, Row]:
    """The rows just under row `end` that have words and no values, as rows of units do."""
    below = {}
    for number in range(end + 1, len(filled)):
        if any(map(is_value, filled[number])):
            break
        if any(filled[number]):
            below[number] = written[number]
    return below


def _likeliest(headings: Mapping[int, Row], written: list[list[str]], data: Sequence[Row]) -> tuple[list[str], int]:
    """The names, and their last row. Rows join the likeliest only until every column has a name of its own."""
    size = max(map(width_of, data), default=0)
    ranked = sorted(headings, key=lambda k: (0.3 * bool(MARK.match(written[k][0])) - _likeness(headings[k], size), -k))
    choices = [sorted(used) for used in accumulate([k] for k in ranked)]
    rows = dict(headings)
    # Names that span columns may fill too little of their row to pass for a heading. A title has only a first cell.
    for upper in range(ranked[0] - 1, max(ranked[0] - 1 - MOST_LEVELS, -1), -1):
        if not any(written[upper][1:]) or MARK.match(written[upper][0]):
            break
        rows[upper] = written[upper]
        is_next = upper == ranked[0] - 1 and upper not in headings
        choices.insert(1 if is_next else len(choices), list(range(upper, ranked[0] + 1)))
    joined = [(_joined([rows[k] for k in used]), used[-1]) for used in choices]
    distinct = [choice for choice in joined if len(set(choice[0][1:size]) - {"", choice[0][0]}) >= size - 1]
    names, end = (distinct or joined)[0]
    # The first column needs no name, as pandas' index has none, but it keeps a time's that stands just above it.
    if not names[0] and ranked[0] and SAYS_TIME.fullmatch(above := "".join(written[ranked[0] - 1][:1])):
        names[0] = above
    return names, end


def _after_settings(written: Sequence[Row], filled: Sequence[Row], names: Row, end: int, size: int) -> int:
    """Where the real table starts, if `names` only head a few rows of settings above it, and otherwise 0."""
    valued = [k for k in range(end + 1, len(filled)) if any(map(is_value, filled[k]))]
    for before, (last, following) in enumerate(pairwise(valued[: MOST_SETTINGS + 1]), 1):
        for number in range(last + 1, following) if 2 * before < len(valued) else ():
            words = [cell for cell in filled[number] if cell]
            if len(set(words)) < 2 or 2 * len(words) <= size or MARK.match(words[0]) or set(words) <= set(names):
                continue
            gain = _likeness(written[number], size) - _likeness(names, size)
            if gain > 0 or (gain == 0 and not any(written[number - 1])):
                return last + 1
    return 0


def _headings(written: list[list[str]], filled: Sequence[Row], data: Sequence[Row]) -> dict[int, Row]:
    """The last block of rows, above the first that is like `data`, with words where that has values."""
    numeric = {k for row in data for k, cell in enumerate(row) if is_value(cell)}
    if numeric and not any(row[0] for row in data):
        numeric.add(0)  # a word where the data has nothing is the name of a setting
    least = min((sum(map(is_value, row)) for row in data), default=1)
    width = min(map(width_of, data), default=1)
    above: dict[int, Row] = {}  # every row with a word
    block: list[int] = []
    for number, row in enumerate(filled):
        cells = [cell for k, cell in enumerate(row) if cell and (k in numeric or not numeric)]
        words = sum(not is_value(cell) for cell in cells)
        if not words and len(cells) >= least and (block or any(width_of(r) >= width for r in above.values())):
            break
        if words and not (block and is_value(row[0])):
            above[number] = row = _unmarked(written[number], max(map(len, data), default=0))
            is_wide = width_of(row) >= width or 2 * sum(map(bool, row)) > width
            if (2 * words > len(cells) or (row[0].lower() == "time" and is_wide)) and (is_wide or block):
                block = [*(block if block and block[-1] == list(above)[-2] else []), number][-5:]
    # With no such block, most columns are named by numbers, such as wavelengths.
    return {k: above[k] for k in block or sorted(above, key=lambda k: -width_of(above[k]))[:1]}


def _likeness(row: Row, size: int) -> float:
    """How much a row looks like the names of `size` columns."""
    names = sum(0.3 if UNIT.fullmatch(cell) else 1 for cell in set(row[:size]) if cell and not is_value(cell))
    familiar = max((0.6 if found[1] else 1 for cell in row if (found := FAMILIAR.fullmatch(cell))), default=0)
    familiar += {"year", "day"} <= named_parts(row[:8]).keys()  # whose names are also units
    return (names + familiar) / max(size, 1) - 0.2 * (width_of(row) > size)


def _joined(rows: Sequence[Row]) -> list[str]:
    """Several rows of names as one. A name in an upper row also stands over the empty cells to its right."""
    size = max(map(len, rows))
    names = []
    spanning = [""] * (len(rows) - 1)
    for *upper, lowest in zip(*([*row, *[""] * (size - len(row))] for row in rows), strict=True):
        spanning = [cell or left for cell, left in zip(upper, spanning, strict=True)]
        words = list(dict.fromkeys(filter(None, [*spanning, lowest] if lowest else upper)))
        is_time = len(words) == 2 and words[0] in upper and words[0].lower() == "time" and UNIT.fullmatch(words[1])
        names.append(words[0] if is_time else "_".join(words))
        if is_time or not lowest:  # such a name is its own column's alone
            spanning = ["" if cell else left for cell, left in zip(upper, spanning, strict=True)]
    return names


def _completed(names: Sequence[str], data: Sequence[Row]) -> list[str]:
    """With names for the unnamed columns that hold times, or numbers under a name that spans them."""
    names = list(names)
    spanning = 0
    if data and all(width_of(row) == len(names) + 1 for row in data):  # a space may have split the stamps in two
        pairs = enumerate(pairwise(data[0]))
        if split := [k for k, (day, clock) in pairs if DATE.fullmatch(day) and ":" in clock and CLOCK.fullmatch(clock)]:
            names.insert(split[0] + 1, f"{names[split[0]]}_clock")
    for k, name in enumerate(names):
        cells = [row[k] if k < len(row) else "" for row in data]
        if name or not cells or not all(cells):
            spanning = k
            continue
        is_numeric = all(map(NUMBER.fullmatch, cells))
        is_dated = all(DATE.fullmatch(cell) or (CLOCK.fullmatch(cell) and not is_numeric) for cell in cells)
        free = [own for own in ("time", "date") if own not in map(str.lower, names)]
        if free and (is_dated or (k == 0 and len(free) == 2 and is_numeric and _are_rising_decimals(cells))):
            names[k] = free[0]
        elif is_numeric and names[spanning] and not FAMILIAR.fullmatch(names[spanning]):
            names[k] = f"{names[spanning]}_{k - spanning + 1}"
    return names


def _are_rising_decimals(cells: Sequence[str]) -> bool:
    """As in an index of seconds that pandas wrote. Whole numbers would only be those of the rows."""
    numbers = [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"-?\d+[.,]\d+", cell)]
    return len(numbers) == len(cells) and all(earlier < later for earlier, later in pairwise(numbers))


def _unmarked(row: list[str], size: int) -> list[str]:
    """Without its comment mark, which may have had a cell to itself."""
    if not MARK.match(row[0]):
        return row
    cells = [MARK.sub("", row[0]), *row[1:]]
    if len(cells) == 1 and len(cells[0].split()) == size:
        return cells[0].split()
    return cells[1:] if not cells[0] and width_of(cells) > size else cells
