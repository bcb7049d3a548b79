"""What the model knows about one role's columns: their names, units, scales and sentinels."""

import json
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.data.sequences import Run, Table, side_by_side
from kbfilter.embeddings.classes import nearest_class
from kbfilter.embeddings.space import Space

Missing = float | Sequence[float] | Mapping[str, float | Sequence[float]] | None
PREFIXES = {"states": "x", "observations": "y", "controls": "u"}
ANY = "*"  # in `missing`, stands for every column


@stored("columns")
@dataclass(frozen=True)
class Columns:
    role: str
    names: tuple[str, ...]
    is_named: bool  # False where the names were made up, so that columns go by position
    units: tuple[str, ...]
    attrs: str  # JSON
    sentinels: tuple[tuple[float, ...], ...]
    classes: tuple[tuple[Any, ...], ...] = ()  # each column's sorted classes, if any column is discrete

    @classmethod
    def of(cls, table: Table, role: str, missing: Missing = None) -> "Columns":
        """`missing` gives codes for every column, or by name."""
        size = table.values.shape[1]
        names = table.names or tuple(f"{PREFIXES[role]}{k}" for k in range(size))
        given = missing if isinstance(missing, Mapping) else {ANY: () if missing is None else missing}
        shared, sentinels = _codes(given.get(ANY, ())), []
        for name, column in zip(names, table.values.T, strict=True):
            is_judged = shared and role != "observations" and name not in given
            sentinels.append(_codes(given.get(name, ())) + (_unusual(shared, column, name) if is_judged else shared))
        attrs = json.dumps({str(key): value for key, value in table.attrs.items()}, default=_plain)
        return cls(role, names, table.names is not None, table.units or ("",) * size, attrs, tuple(sentinels))

    @classmethod
    def numbered(cls, size: int, role: str) -> "Columns":
        return cls.of(Table(np.zeros((0, size))), role)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, run: Run) -> Array:
        """This role's values in a run (row, column), in the model's order."""
        table = run.tables.get(self.role)
        if table is None:
            if self.names:
                raise InputError(f"the model was trained with {self.role} ({some_of(self.names)}); pass them too")
            return np.zeros((len(run), 0))
        return self.values(table, run)

    def values(self, table: Table, run: Run | None = None) -> Array:
        if not table.values.size and table.names is None and not len(table.values):
            return np.zeros((0, len(self)))
        order = self._order(table, "" if run is None or run.label is None else f" in sequence {run.label}")
        values = table.values.take(order, 1)
        for column, theirs in enumerate(order if table.unreadable or table.texts else ()):
            if theirs in table.texts and self.is_text(column):
                values[:, column] = self.coded(column, table.texts[theirs])
            elif theirs in table.unreadable:
                raise InputError(table.unreadable[theirs])
        for column, sentinels in enumerate(self.sentinels):
            if sentinels:
                # In single precision too, as a logger may have stored it.
                rounded = np.array(sentinels, np.float32).tolist()
                values[np.isin(values[:, column], [*sentinels, *rounded]), column] = np.nan
        if np.count_nonzero(np.isinf(values)):
            row, column = np.argwhere(np.isinf(values))[0]
            place = run.place(row) if run else f"row {row}"
            raise InputError(
                f"the {self.role} are infinite in {place}, column {self.names[column]}; use NaN for missing"
            )
        return values

    def completed(self, table: Table) -> Table:
        """A table that names only some of these columns, with the others added as missing."""
        found = [find_name(name, self.names) for name in table.names or ()]
        if not found or None in found or len(found) >= len(self):
            return table
        absent = tuple(name for k, name in enumerate(self.names) if k not in found)
        return side_by_side([table, Table(np.full((len(table.values), len(absent)), np.nan), absent)], self.role)

    def with_classes(self, keys: Sequence[Hashable], runs: Sequence[Run]) -> "Columns":
        """With the columns `keys` made discrete. Their classes are whatever the runs hold."""
        chosen, tables = {self.position(key, "discrete") for key in keys}, [run.tables[self.role] for run in runs]
        classes: list[tuple[Any, ...]] = [()] * len(self)
        for column in chosen:
            places = [(table, self._order(table, "")[column]) for table in tables]
            cells = pd.Series(np.concatenate([table.texts.get(k, table.values[:, k]) for table, k in places])).dropna()
            if cells.dtype.kind == "O":
                classes[column] = tuple(sorted(set(cells.map(str))))
            else:
                numbers = np.setdiff1d(cells, self.sentinels[column]).tolist()
                classes[column] = tuple(map(int, numbers) if all(map(float.is_integer, numbers)) else numbers)
        return replace(self, classes=tuple(classes)) if chosen else self

    def is_text(self, column: int) -> bool:
        return bool(self.classes) and any(isinstance(label, str) for label in self.classes[column])

    @property
    def texts(self) -> tuple[str, ...]:
        """The columns whose classes are text."""
        return tuple(name for column, name in enumerate(self.names) if self.is_text(column))

    def codes(self, column: int) -> Array:
        """The numbers that stand for a column's classes: themselves, or for text their places in sorted order."""
        own = self.classes[column] if self.classes else ()
        return np.array(range(len(own)) if self.is_text(column) else own, float)

    def coded(self, column: int, cells: Array) -> Array:
        """The codes of text `cells`, with NaN for missing ones."""
        codes = pd.Index(self.classes[column]).get_indexer(pd.Index(cells.astype(str)))
        if (is_new := (codes < 0) & pd.notna(cells)).any():
            raise InputError(
                f"{self.names[column]} has no class {cells[is_new][0]!r}; it has {some_of(self.classes[column])}"
            )
        return np.where(codes < 0, np.nan, codes)

    def has_new_class(self, table: Table) -> Array:
        """(row,) whether a discrete column holds a class that is not one of its own."""
        is_new = np.zeros(len(table.values), bool)
        for column, theirs in enumerate(self._order(table, "")):
            if theirs in table.texts and self.is_text(column):
                cells = table.texts[theirs]
                is_new |= pd.notna(cells) & ~np.isin(cells.astype(str), self.classes[column])
            elif len(codes := self.codes(column)):
                cells = table.values[:, theirs]
                is_new |= np.isfinite(cells) & ~np.isin(cells, [*codes, *self.sentinels[column]])
        return is_new

    def discretised(self, space: Space) -> Space:
        """The `space` of these columns, told of their classes."""
        codes = [(self.codes(j) - space.centre[j]) / space.scale[j] for j in range(len(self.classes))]
        return replace(space, classes=tuple(codes) if any(self.classes) else ())

    def on_classes(self, points: Array) -> Array:
        """The same points (..., column), with each discrete column on its nearest class."""
        for j in (j for j, own in enumerate(self.classes) if own):
            points = points.copy()
            nearest = self.codes(j)[nearest_class(self.codes(j), points[..., j])]
            points[..., j] = np.where(np.isnan(points[..., j]), np.nan, nearest)
        return points

    def position(self, key: Hashable, setting: str) -> int:
        if isinstance(key, int | np.integer) and -len(self) <= key < len(self):
            return int(key) % len(self)
        if (found := find_name(str(key), self.names)) is None:
            raise InputError(f"{setting} names {key!r}, which is not one of the {self.role} ({some_of(self.names)})")
        return found

    def select(self, positions: Array) -> "Columns":
        names, units = (tuple(part[k] for k in positions) for part in (self.names, self.units))
        sentinels, classes = (tuple(part[k] for k in positions if part) for part in (self.sentinels, self.classes))
        return replace(self, names=names, units=units, sentinels=sentinels, classes=classes)

    def _order(self, table: Table, where: str) -> list[int]:
        rows, width = table.values.shape
        if table.names is None or not (self.is_named or set(self.names) <= set(table.names)) or not self.names:
            if width != len(self):
                if not self.names:
                    raise InputError(f"the model was trained without {self.role}, so it cannot use them")
                raise InputError(f"expected {self.role} of shape (time, {len(self)}){where}, got {(rows, width)}")
            numbers = list(map(str, range(width)))
            is_shuffled = table.names is not None and set(table.names) == set(numbers)
            return list(map(table.names.index, numbers)) if table.names and is_shuffled else list(range(width))
        found = [find_name(name, table.names) for name in self.names]
        if absent := [name for name, position in zip(self.names, found, strict=True) if position is None]:
            raise InputError(f"the {self.role}{where} lack {some_of(absent)}; they have {some_of(table.names)}")
        order = [position for position in found if position is not None]
        for name, ours, position in zip(self.names, self.units, order, strict=True):
            if table.units and ours and table.units[position] not in ("", ours):
                raise InputError(f"{name} is in {table.units[position]}, but the model was trained on {ours}")
        return order


def with_every_column(runs: Sequence[Run]) -> list[Run]:
    """A column of numbers that only some runs have is missing in the others.

    Runs that share no name with the first are more likely misnamed, and are left for `Columns` to refuse.
    """
    tables = [dict(run.tables) for run in runs]
    for role, first in runs[0].tables.items():
        distinct = {own[role].names: own[role] for own in tables}
        if None in distinct or len(distinct) == 1:
            continue
        units: dict[str, str] = {}
        for table in distinct.values():
            for k, name in enumerate(table.names or ()):
                if k not in table.unreadable and find_name(name, list(units)) is None:
                    units[name] = table.units[k] if table.units else ""
        for own in tables:
            names = own[role].names or ()
            absent = tuple(name for name in units if find_name(name, names) is None)
            if absent and any(find_name(name, first.names or ()) is not None for name in names):
                empty = np.full((len(own[role].values), len(absent)), np.nan)
                own[role] = side_by_side(
                    [own[role], Table(empty, absent, units=tuple(map(units.__getitem__, absent)))], role
                )
    return [replace(run, tables=own) for run, own in zip(runs, tables, strict=True)]


def _codes(given: Any) -> tuple[float, ...]:
    try:
        return tuple(np.ravel(np.asarray(given, float)).tolist())
    except (TypeError, ValueError):
        raise InputError(f"missing must be numbers, or a mapping from names to numbers, not {given!r}") from None


def _unusual(codes: tuple[float, ...], column: Array, name: str) -> tuple[float, ...]:
    """A sensor's code for no reading may be an ordinary value of a state or control, as 0 is of a pump that is off."""
    hits = {code: np.isin(column, [code, float(np.float32(code))]) for code in codes}
    if not len(others := column[np.isfinite(column) & ~np.any(list(hits.values()), axis=0)]):
        return codes
    low, high = others.min(), others.max()
    margin = (high - low) or np.inf
    ordinary = [code for code in codes if low <= code <= high or (code == 0 and low - margin <= 0 <= high + margin)]
    if common := [code for code in ordinary if hits[code].mean() > 0.01]:
        raise InputError(
            f"the missing code {common[0]:g} may be a true value of {name}; "
            "say which columns it is for, as in missing={name: code} or --missing COL=CODE"
        )
    return tuple(code for code in codes if code not in ordinary or hits[code].any())


def spelling_free(text: str) -> str:
    """The same for names that differ only in letter case, Unicode form, or spaces against underscores."""
    return unicodedata.normalize("NFKC", text).casefold().strip().replace(" ", "_")


def find_name(name: str, names: Sequence[str]) -> int | None:
    """Exactly, or else in any spelling if that is unambiguous."""
    if name in names:
        return names.index(name)
    alike = [k for k, other in enumerate(names) if spelling_free(other) == spelling_free(name)]
    return alike[0] if len(alike) == 1 else None


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
