"""Tables with one row for each reading, as historians and databases export them: a time, a name and a value."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.columns import some_of
from kbfilter.io.tables.sheet import Sheet, is_named
from kbfilter.io.tables.times import read_times
from kbfilter.io.tables.timing import find_time


def widened(sheet: Sheet, tag: str, value: str) -> Sheet:
    """With one column for each name, and one row for each time of each run, in order."""
    tag, value = (_column(sheet, name) for name in (tag, value))
    others = [name for name in sheet.names if name not in (tag, value)]
    sequence = next((name for name in others if is_named(name, *sheet.notation.labels)), None)
    named = (name for wanted in (sheet.notation.time, "time") for name in others if is_named(name, wanted or "time"))
    if (time := next(named, None) or find_time(replace(sheet, cells=sheet.cells[others]), sequence)) is None:
        raise InputError(f"{sheet.source} needs a time column beside {tag} and {value}; name it with --time")
    tags = sheet.labels(tag).astype(str)
    keys = pd.DataFrame({sequence: sheet.labels(sequence)} if sequence else {}, sheet.cells.index)
    streams = tags if sequence is None else tags + "\n" + keys[sequence].astype(str)
    keys[time] = read_times(replace(sheet, cells=sheet.cells[others]), time, streams)
    sheet.require(tag, ~tags.isin(keys.columns), "is also the name of a column")
    rows = keys.groupby(list(keys)).ngroup().to_numpy()
    columns, names = pd.factorize(tags)
    readings = pd.DataFrame({"row": rows, "column": columns, "value": sheet.cells[value]})
    is_clash = readings.duplicated(["row", "column"]) & ~readings.duplicated()
    sheet.require(tag, ~is_clash, "has another value at this time already; drop one, or give --zone or --sequence")
    firsts = np.unique(rows, return_index=True)[1]
    require_within("columns in one table", len(names))
    require_within("cells in one table", len(names) * len(firsts))
    lines = np.full((len(firsts), len(names)), np.nan)
    lines[rows, columns] = sheet.cells.index
    keys = keys.iloc[firsts]
    cells = {
        name: sheet.cells[value].reindex(own).set_axis(keys.index) for name, own in zip(names, lines.T, strict=True)
    }
    # The times are final, and a tag such as "hour" is no part of them.
    notation = replace(sheet.notation, date_format=None, time_parts=(time,), time_kind="numbers")
    return Sheet(sheet.source, pd.DataFrame(dict(keys) | cells), notation, lines=pd.DataFrame(lines, keys.index, names))


def rows_of(sheet: Sheet, used: Collection[str]) -> Sheet:
    """Without the times at which only other tags were logged."""
    if sheet.lines is None:
        return sheet
    return replace(sheet, cells=sheet.cells[sheet.lines.filter(items=list(used)).notna().any(axis=1)])


def by_clock(sheet: Sheet, used: Collection[str]) -> list[Sheet]:
    """Only the rows of the tags that are `used`: as one table if they mostly share their times, or else one each."""
    if sheet.lines is None or not (tags := [name for name in sheet.names if name in used and name in sheet.lines]):
        return [sheet]
    is_logged = sheet.lines[tags].notna()
    busiest = is_logged[is_logged.sum().idxmax()]
    if (is_logged[busiest].sum() >= is_logged.sum() / 2).all():
        return [rows_of(sheet, tags)]
    keys = [name for name in sheet.names if name not in sheet.lines]
    return [
        replace(sheet, source=f"{sheet.source} ({tag})", cells=sheet.cells.loc[is_logged[tag], [*keys, tag]])
        for tag in tags
    ]


def _column(sheet: Sheet, name: str) -> str:
    if (found := sheet.named(name)) is None:
        raise InputError(f"{sheet.source} has no column {name!r} for --long; it has {some_of(sheet.names)}")
    return found
