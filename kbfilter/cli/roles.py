"""Pick a table's columns by name or pattern, and cut it into runs."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.data.columns import find_name, spelling_free
from kbfilter.data.sequences import TIME_ATTRS, is_coarse
from kbfilter.io.tables import timing
from kbfilter.io.tables.cells import CLOCK, DATE, NUMBER, share
from kbfilter.io.tables.sheet import Sheet
from kbfilter.io.tables.tags import by_clock
from kbfilter.io.tables.times import read_times

FRACTION = re.compile(r".*\d[.,]\d{3,}.*")


@dataclass(frozen=True)
class TableRun:
    label: Hashable  # None where the table has no sequence column
    frames: dict[str, Any]  # by role: a frame, or where it has its own clock a dict of frames by their source

    def __len__(self) -> int:
        return max(map(len, self.tables()))

    def tables(self) -> list[pd.DataFrame]:
        return [own for part in self.frames.values() for own in (part.values() if isinstance(part, dict) else [part])]

    @property
    def is_aligned(self) -> bool:
        """Whether every role has the same rows."""
        return not any(isinstance(part, dict) or role == "at" for role, part in self.frames.items())


def pooled(sheets: Sequence[Sheet]) -> Sheet:
    """The columns of all the tables, to pick names from."""
    if len(sheets) == 1:
        return sheets[0]
    cells = pd.concat([sheet.cells for sheet in sheets], axis=1)
    source = " with ".join(sheet.source for sheet in sheets)
    return replace(sheets[0], source=source, cells=cells.loc[:, ~cells.columns.duplicated()])


def split_each(
    sheets: Sequence[Sheet],
    roles: Mapping[str, Mapping[str, str]],
    time: str | None,
    sequence: str | None,
    texts: Collection[str] = (),
) -> list[TableRun]:
    """As `split`, for columns that are spread over tables with clocks of their own."""
    used = {name for names in roles.values() for name in names.values()}
    sheets = [own for sheet in sheets for own in by_clock(sheet, used)]
    if len(sheets) == 1:
        return split(sheets[0], roles, time, sequence, texts)
    for name in (name for names in roles.values() for name in names.values()):
        if len(homes := [sheet.source for sheet in sheets if name in sheet.names]) > 1:
            raise InputError(f"the column {name!r} is in both {homes[0]} and {homes[1]}")
    found = {}
    for sheet in sheets:
        own = {role: {a: b for a, b in names.items() if b in sheet.names} for role, names in roles.items()}
        own_time = special(sheet, None, time, "time") or timing.find_time(sheet, sequence)
        labels = own_time or match(sheet, [time or "time"])[0], sequence and match(sheet, [sequence])[0]
        found[sheet.source] = {run.label: run.frames for run in split(sheet, own, *labels, texts)}
    runs = []
    for label in dict.fromkeys(label for labelled in found.values() for label in labelled):
        frames: dict[str, Any] = {}
        for source, labelled in found.items():
            for role, first in next(iter(labelled.values())).items():
                frames.setdefault(role, {})[source] = labelled[label][role] if label in labelled else first[:0]
        runs.append(TableRun(label, frames))
    return runs


def match(sheet: Sheet, patterns: Sequence[str], required: bool = True) -> list[str]:
    """Each pattern is a name, a list with commas, or has * and ?. Letter case does not matter."""
    found: list[str] = []
    for given in patterns:
        for pattern in [given] if find_name(given, sheet.names) is not None else map(str.strip, given.split(",")):
            position = find_name(pattern, sheet.names)
            alike = [name for name in sheet.names if fnmatchcase(spelling_free(name), spelling_free(pattern))]
            if required and position is None and not alike:
                shown = ", ".join(sheet.names[:12]) + ", ..." * (len(sheet.names) > 12)
                raise InputError(f"{sheet.source} has no column {pattern!r}; it has {shown}")
            found += alike if position is None else [sheet.names[position]]
    return list(dict.fromkeys(found))


def special(sheet: Sheet, given: str | None, *defaults: str | None) -> str | None:
    """The time or sequence column: the one given, none if that is "", or else the first default that is there."""
    if defaults[-1] == "time" and given != "" and (parts := timing.given_parts(sheet)):
        return parts[0]
    for pattern in filter(None, defaults if given is None else [given]):
        if len(found := match(sheet, [pattern], required=given is not None)) > 1:
            raise InputError(f"{sheet.source} has more than one {defaults[-1]} column: {', '.join(found)}")
        if found:
            return found[0]
    return None


def date_column(sheet: Sheet, sequence: str | None) -> str | None:
    """Dates stand in for a time column, unless they are in order and too coarse to tell the rows apart."""
    if (name := timing.find_time(sheet, sequence)) is None:
        return None
    runs = sheet.labels(sequence) if sequence in sheet.names and sequence else None
    return None if is_coarse(read_times(sheet, name, runs), runs) else name


def could_be(role: str, sheet: Sheet, name: str) -> bool:
    """Whether a column looks like times, which mostly rise, or like run labels, which repeat."""
    cells = sheet.cells[name].dropna()
    is_numeric = share(cells, NUMBER) > 0.5
    if role == "sequence":
        return 1 < cells.nunique() <= len(cells) / 2 or (len(sheet.cells) == 1 and share(cells, FRACTION) == 0)
    numbers = pd.to_numeric(cells.astype(str).str.replace(",", "."), errors="coerce").diff().iloc[1:]
    is_rising = numbers.empty or max((numbers > 0).mean(), (numbers < 0).mean()) > 0.8
    return len(cells) > 0 and (is_rising if is_numeric else max(share(cells, DATE), share(cells, CLOCK)) > 0.5)


def split(
    sheet: Sheet,
    roles: Mapping[str, Mapping[str, str]],
    time: str | None,
    sequence: str | None,
    texts: Collection[str] = (),
) -> list[TableRun]:
    """`roles` maps each role to {the model's name: the table's name}. The model's columns `texts` hold classes."""
    if sheet.cells.empty:
        raise InputError(f"{sheet.source} has a header but no rows")
    if time is None:
        sheet.require_no_gaps()
    labels = None if sequence is None else sheet.labels(sequence)
    times = None if time is None else read_times(sheet, time, labels)
    values = {
        role: {
            ours: (sheet.text(theirs) if "states" in role and ours in texts else sheet.numbers(theirs)).to_numpy()
            for ours, theirs in names.items()
        }
        for role, names in roles.items()
        if names
    }
    groups = {None: slice(None)} if labels is None else sheet.cells.groupby(labels, sort=False).indices
    runs = []
    for label, rows in groups.items():
        own = None if times is None else times.iloc[rows]
        if own is not None and time is not None:
            _require_order(own, sheet.source, time)
        index = None if own is None else pd.Index(own, name="time")
        frames = {
            role: pd.DataFrame({name: cells[rows] for name, cells in part.items()}, index)
            for role, part in values.items()
        }
        for frame in frames.values() if sheet.time_attrs else ():
            frame.attrs[TIME_ATTRS] = dict(sheet.time_attrs)
        runs.append(TableRun(label, frames))
    return runs


def _require_order(times: "pd.Series[Any]", source: str, name: str) -> None:
    if (is_later := np.asarray(times.array[1:] > times.array[:-1])).all():
        return
    row = int(is_later.argmin()) + 1
    advice = "sort the rows, drop repeats, or mark separate runs in a sequence column"
    is_local = times.dtype.kind == "M" and times.dt.tz is None
    if is_local and is_later.mean() > 0.5 and times.iloc[row - 1] - times.iloc[row] < pd.Timedelta(hours=1):
        advice += "; if the clocks went back, name their zone, as in --zone Europe/Berlin"
    elif name.lower() != "time":
        advice += "; or give --time '' if this is not the time"
    fault = f"{name} {times.iloc[row]} does not come after {times.iloc[row - 1]}"
    raise InputError(f"{source}, line {times.index[row]}: {fault}; {advice}")
