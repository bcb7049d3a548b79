"""Line up the tables that are given for each role, by their sequence and time labels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.clock import intervals, kind_of
from kbfilter.data.sequences import CONTAINERS, Run, Table, is_row_count, read_sequences, side_by_side
from kbfilter.data.times import as_times, offsets, union

INPUTS = ("observations", "controls")


@dataclass(frozen=True)
class Batch:
    runs: list[Run]
    form: Literal["one", "list", "tracks"]


class Part(NamedTuple):
    """One of the tables of a role."""

    role: str
    table: Table


def read_batch(at: Any = None, **roles: Any) -> Batch:
    """A role that is None is left out. `at` is the times to give results at, for all runs or as a list for each."""
    given = [
        (role, *read_sequences(part, role))
        for role, data in roles.items()
        if data is not None
        for part in _several_tables(data)
    ]
    if not given:
        raise InputError(f"expected {' or '.join(roles)}, got None")
    if len(counts := {len(tables) for _, tables, _ in given}) > 1:
        raise InputError("expected as many sequences in each role, got " + _listed([(r, len(t)) for r, t, _ in given]))
    count = counts.pop()
    tracks = [labels for *_, labels in given if isinstance(labels, pd.Index)]
    if any(not labels.equals(tracks[0]) for labels in tracks):
        raise InputError("the track labels differ between " + " and ".join(role for role, *_ in given))
    is_list = any(labels is not None for *_, labels in given)
    labels = list(tracks[0]) if tracks else list(range(count)) if is_list else [None]
    groups = [
        group
        for k in range(count)
        for group in _by_sequence(_timed([Part(role, tables[k]) for role, tables, _ in given], labels[k]), labels[k])
    ]
    asked = list(at) if isinstance(at, list | tuple) and len(at) and np.ndim(at[0]) else [at] * len(groups)
    if len(asked) != len(groups):
        raise InputError(f"at must be one list of times, or one for each of the {len(groups)} sequences")
    runs = [joined(*group, times) for group, times in zip(groups, asked, strict=True)]
    is_long = any(table.sequence is not None for _, tables, _ in given for table in tables)
    return Batch(runs, "tracks" if tracks else "list" if is_list or is_long else "one")


def _several_tables(data: Any) -> list[Any]:
    """A dict of tables, or a list of tables that share no column, is one sequence seen by several sensors."""
    if isinstance(data, dict) and data and all(isinstance(part, (*CONTAINERS, list)) for part in data.values()):
        return [
            part.rename(key) if isinstance(part, pd.Series) and part.name is None else part
            for key, part in data.items()
        ]
    if isinstance(data, list | tuple) and len(data) > 1 and all(isinstance(p, pd.DataFrame | xr.Dataset) for p in data):
        names = [name for part in data for name in part if str(name).strip().lower() not in ("time", "sequence")]
        if len(set(names)) == len(names):
            return list(data)
    return [data]


def _listed(counts: Sequence[tuple[str, int]]) -> str:
    return ", ".join(f"{count} of {role}" for role, count in counts)


def _timed(parts: list[Part], label: Hashable) -> list[Part]:
    """Tables of the same rows lend each other their labels. Any others need real times of their own."""
    if shared := _sharing_labels(parts):
        return shared
    # A few known states may go by row number, or beside tables that take their times from each other.
    main = [part for part in parts if part.role != "known_states"]
    known = [part for part in parts if part.role == "known_states"]
    if known and (shared := _sharing_labels(main)):
        parts, rows = shared + known, shared[0].table
        numbers = (part.table.times for part in known)
        if kind_of(rows.times) == "rows" and rows.sequence is None and all(_is_numbered(times) for times in numbers):
            return parts
    if all(kind_of(table.times) != "rows" for _, table in parts):
        return parts
    where = "" if label is None else f" in sequence {label}"
    lengths = [(role, len(table.values)) for role, table in parts]
    if len({length for _, length in lengths}) > 1:
        raise InputError(
            f"expected as many rows in each role{where}, with time first, got {_listed(lengths)}; "
            "tables on their own clocks each need a time column"
        )
    roles = " and ".join(dict(lengths))
    raise InputError(f"the {roles}{where} have different time or sequence labels; align them first")


def _is_numbered(times: "pd.Index[Any] | None") -> bool:
    return times is not None and is_row_count(times)


def _sharing_labels(parts: list[Part]) -> list[Part] | None:
    if len({len(table.values) for _, table in parts}) > 1:
        return None
    # A frame's bare row numbers give way to real times.
    clocks = [table.times for _, table in parts if table.times is not None]
    clocks = [times for times in clocks if not is_row_count(times)] or clocks
    keys = [table.sequence for _, table in parts if table.sequence is not None]
    if any(not times.equals(clocks[0]) for times in clocks) or any((key != keys[0]).any() for key in keys):
        return None
    times, sequence = clocks[0] if clocks else None, keys[0] if keys else None
    if sequence is not None and _is_numbered(times):
        times = None  # they number the whole table, not a run
    return [Part(role, replace(table, times=times, sequence=sequence)) for role, table in parts]


def _by_sequence(parts: list[Part], label: Hashable) -> list[tuple[list[Part], Hashable, Array | None]]:
    """Each run's parts, its label, and where its rows were in the first long table."""
    keys = [table.sequence for _, table in parts if table.sequence is not None]
    if not keys:
        return [(parts, label, None)]
    if len(keys) < len(parts):
        raise InputError("either every table on a clock of its own has a sequence column, or none has")
    groups: list[Mapping[Any, Any]] = [pd.Series(key).groupby(key, sort=False).indices for key in keys]
    firsts = {key: rows for group in groups[::-1] for key, rows in group.items()}
    return [
        (
            [
                Part(role, table.take(group.get(key, np.zeros(0, int))))
                for (role, table), group in zip(parts, groups, strict=True)
            ],
            key,
            np.asarray(firsts[key]),
        )
        for key in dict.fromkeys(label for column in keys for label in pd.Series(column).unique().tolist())
    ]


def joined(parts: Sequence[Part], label: Hashable = None, positions: Array | None = None, at: Any = None) -> Run:
    """One run with a row for every time that any table has."""
    clocks = [table.times for _, table in parts]
    first = clocks[0]
    if at is None and all(
        own is first or (own is not None and first is not None and own.equals(first)) for own in clocks
    ):
        return Run(_by_role(parts), first, label, positions)
    indexes = [pd.RangeIndex(len(table.values)) if table.times is None else table.times for _, table in parts]
    for (role, _), own in zip(parts, indexes, strict=True):
        try:
            intervals(Run({}, own, label))
        except InputError as error:
            raise InputError(f"in the {role}, {error}") from None
    _require_overlap(parts, indexes)
    asked = [] if at is None else [as_times(at, indexes[0])]
    times, places = union(asked + indexes)
    masks = [np.bincount(rows, minlength=len(times)) > 0 for rows in places]
    own_clocks = tuple(zip((role for role, _ in parts), masks[len(asked) :], strict=True))
    shown = masks[0] if asked else np.any([mask for role, mask in own_clocks if role in INPUTS] or masks, 0)
    spread = [
        Part(role, table.spread(rows, times)) for (role, table), rows in zip(parts, places[len(asked) :], strict=True)
    ]
    return Run(_by_role(spread), times, label, None if positions is None else np.arange(len(times)), own_clocks, shown)


def _by_role(parts: Sequence[Part]) -> dict[str, Table]:
    return {role: side_by_side([table for own, table in parts if own == role], role) for role in dict(parts)}


def _require_overlap(parts: Sequence[Part], indexes: Sequence["pd.Index[Any]"]) -> None:
    """Clocks that never meet are most likely in different units, or have different origins."""
    filled = [(role, own) for (role, _), own in zip(parts, indexes, strict=True) if len(own) > 1]
    ends = np.array([offsets(own[[0, -1]], filled[0][1]) for _, own in filled]).reshape(-1, 2)
    ends += np.diff(ends) * [-1, 1]  # short tables may just follow each other
    meets = ((ends[:, None, 0] <= ends[:, 1]) & (ends[:, 0] <= ends[:, None, 1])).sum(1)
    if len(filled) > 1 and meets.min() == 1:
        role, own = filled[np.flatnonzero(meets == 1)[-1]]
        raise InputError(f"the {role} run from {own[0]} to {own[-1]}, far from the times of the other tables")
