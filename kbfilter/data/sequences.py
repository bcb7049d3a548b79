"""Turn whatever holds a user's sequences into plain tables with time first."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.axes import numeric_time_attrs, time_axis

CONTAINERS = (np.ndarray, pd.DataFrame, pd.Series, xr.DataArray, xr.Dataset)
SPECIAL = ("time", "sequence")  # columns that label rows
TIME_ATTRS = "time_attrs"  # the key in a DataFrame's attrs for the units and calendar of its times


@dataclass(frozen=True)
class Table:
    values: Array  # (row, column), NaN where missing
    names: tuple[str, ...] | None = None
    times: "pd.Index[Any] | None" = None
    sequence: Array | None = None  # in a long table, each row's run
    units: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    unreadable: Mapping[int, str] = field(default_factory=dict)  # columns that are not numbers, and why
    texts: Mapping[int, Array] = field(default_factory=dict)  # the cells of columns with text, which may be classes
    time_attrs: Mapping[str, str] = field(default_factory=dict)  # the units and calendar of times that are numbers

    def take(self, rows: Array | slice) -> "Table":
        times, texts = None if self.times is None else self.times[rows], self.texts.items()
        return replace(self, values=self.values[rows], times=times, sequence=None, texts={k: t[rows] for k, t in texts})

    def blanked(self, is_blank: Array) -> "Table":
        """With nothing in the rows that `is_blank` (row,) marks."""
        values = np.where(is_blank[:, None], np.nan, self.values)
        texts = {k: np.where(is_blank, np.array(None), cells) for k, cells in self.texts.items()}
        return replace(self, values=values, texts=texts)

    def spread(self, rows: Array, times: "pd.Index[Any]") -> "Table":
        """With its own rows at these places among the `times`, and nothing in the others."""
        values = np.full((len(times), self.values.shape[1]), np.nan)
        texts = {k: np.full(len(times), None) for k in self.texts}
        values[rows] = self.values
        for k, cells in texts.items():
            cells[rows] = self.texts[k]
        return replace(self, values=values, times=times, texts=texts)


@dataclass(frozen=True)
class Run:
    """The same rows of one sequence, in each role: states, observations or controls."""

    tables: dict[str, Table]
    times: "pd.Index[Any] | None"
    label: Hashable = None
    positions: Array | None = None  # where its rows were in a long table
    clocks: tuple[tuple[str, Array], ...] = ()  # where tables had their own times: each one's role and rows (row,)
    shown: Array | None = None  # (row,) which of those rows get a result

    def __len__(self) -> int:
        if self.times is not None:
            return len(self.times)
        return len(next(iter(self.tables.values())).values)

    @property
    def time_attrs(self) -> Mapping[str, str]:
        return next((table.time_attrs for table in self.tables.values() if table.time_attrs), {})

    def take(self, rows: Array | slice) -> "Run":
        times, positions, shown = (
            None if part is None else part[rows] for part in (self.times, self.positions, self.shown)
        )
        tables = {role: table.take(rows) for role, table in self.tables.items()}
        clocks = tuple((role, own[rows]) for role, own in self.clocks)
        return Run(tables, cast(Any, times), self.label, cast(Any, positions), clocks, cast(Any, shown))

    def without_truth(self) -> "Run":
        """Without the rows that only the true states have."""
        if self.shown is None:
            return self
        return self.take(np.any([self.shown, *(own for role, own in self.clocks if role != "states")], 0))

    def place(self, row: int) -> str:
        row = row if self.positions is None else int(self.positions[row])
        return f"row {row}" + (f" (sequence {self.label})" if self.label is not None else "")


def side_by_side(tables: Sequence[Table], role: str) -> Table:
    """The columns of tables that have the same rows."""
    if len(tables) == 1:
        return tables[0]
    starts = np.cumsum([0, *(table.values.shape[1] for table in tables)]).tolist()
    placed = list(zip(tables, starts, strict=False))
    labels = [name for own, k in placed for name in own.names or range(k, k + own.values.shape[1])]
    units = tuple(unit for own in tables for unit in own.units or ("",) * own.values.shape[1])
    return replace(
        tables[0],
        values=np.hstack([table.values for table in tables]),
        names=_names(labels, role),
        units=units,
        unreadable={start + k: reason for own, start in placed for k, reason in own.unreadable.items()},
        texts={start + k: cells for own, start in placed for k, cells in own.texts.items()},
    )


def is_row_count(times: "pd.Index[Any]") -> bool:
    return times.name is None and times.dtype.kind in "iu"


def usable_times(times: "pd.Index[Any] | None") -> "pd.Index[Any] | None":
    """Dates held as text or as objects become real dates, so that their gaps count."""
    if times is None or times.dtype.kind != "O" or isinstance(times, pd.PeriodIndex):
        return times
    if isinstance(times, xr.CFTimeIndex):  # a model's calendar, whose days need not be real ones
        return pd.TimedeltaIndex(times.asi8.astype("m8[us]"))
    if (inferred := times.infer_objects()).dtype.kind != "O":
        return inferred
    if times.inferred_type in ("date", "datetime"):
        return pd.DatetimeIndex(pd.to_datetime(times, utc=times.inferred_type == "datetime"))
    if times.name == "time":
        raise InputError("the time labels must be numbers or dates, not text; convert them with pandas.to_datetime")
    return times


def read_sequences(data: Any, role: str) -> tuple[list[Table], "pd.Index[Any] | range | None"]:
    """Also their labels: the tracks', or their places in a list."""
    if isinstance(data, xr.DataArray | xr.Dataset) and "track" in data.dims:
        return _from_xarray(data, role), data.get_index("track")
    if (
        isinstance(data, list | tuple)
        and data
        and all(isinstance(part, CONTAINERS) and getattr(part, "ndim", 1) for part in data)
    ):
        return [read_table(part, role) for part in data], range(len(data))
    return [read_table(data, role)], None


def read_table(data: Any, role: str) -> Table:
    if isinstance(data, xr.DataArray | xr.Dataset):
        if "track" in data.dims:
            raise InputError(f"{role} with a track dimension cannot also be in a list")
        return _from_xarray(data, role)[0]
    if isinstance(data, pd.Series):
        data = data.to_frame()
    if isinstance(data, pd.DataFrame):
        return _from_frame(data, role)
    try:
        values = as_numbers(data, role)
    except InputError:
        if (cells := np.array(data, object)).ndim not in (1, 2) or not _has_text(cells):
            raise
        columns = cells.reshape(len(cells), -1).T
        return _from_columns(range(len(columns)), columns, len(cells), role)
    if values.ndim not in (1, 2):
        raise InputError(f"expected {role} of shape (time,) or (time, column), or a list of those, got {values.shape}")
    return Table(values[:, None] if values.ndim == 1 else values)


def read_row(row: Any, role: str, width: int) -> Table:
    """One row: numbers, a mapping or Series by name, or None for a row with nothing in it."""
    if row is None:
        return Table(np.full((1, width), np.nan))
    if isinstance(row, (xr.DataArray, xr.Dataset)):
        table = read_table(row if "time" in row.dims else row.expand_dims("time"), role)
    elif isinstance(row, pd.DataFrame):
        table = _from_frame(row, role)
    elif isinstance(row, (pd.Series, Mapping)):
        cells = {name: np.fromiter([cell], object) for name, cell in row.items() if _key(name) not in SPECIAL}
        table = _from_columns(list(cells), cells.values(), 1, role)
        if times := [cell for name, cell in row.items() if _key(name) == "time"]:
            table = replace(table, times=usable_times(pd.Index(times[:1], name="time")))
    else:
        values = as_numbers(row, role)
        table = Table(values.reshape(1, -1) if values.ndim < 2 else values)
    if table.values.shape[:-1] != (1,):
        raise InputError(f"expected one row of {role}, of shape ({width},), got {table.values.shape}")
    return table


def as_numbers(data: Any, role: str) -> Array:
    """Floats, with NaN for every kind of missing value."""
    try:
        values = np.asanyarray(data)
        if values.dtype.kind not in "biufO":
            raise TypeError(f"got {values.dtype.name}")
        if values.dtype.kind == "O":
            values = np.where(pd.isna(np.asarray(values)) | np.ma.getmaskarray(values), np.nan, values)
        return np.asarray(np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} must be real numbers in rows of equal length ({error})") from None


def _from_frame(frame: pd.DataFrame, role: str) -> Table:
    special = {_key(name): str(name) for name in frame.index.names if name is not None}
    found: dict[str, Any] = {key: frame.index.get_level_values(special[key]) for key in SPECIAL if key in special}
    keys = [_key(name) for name in frame.columns]
    found |= {key: frame.iloc[:, keys.index(key)] for key in SPECIAL if key in keys}
    times: pd.Index[Any] | None
    if "time" in found:
        times = pd.Index(found["time"], name="time")
    elif frame.index.nlevels == 2 and "sequence" in special:
        times = frame.index.get_level_values(1 - frame.index.names.index(special["sequence"]))
    elif frame.index.nlevels > 1:
        raise InputError(f"name the index levels of the {role} 'sequence' and 'time'")
    else:
        times = None if "sequence" in special else frame.index
    sequence = np.asarray(found["sequence"]) if "sequence" in found else None
    if sequence is not None and pd.isna(sequence).any():
        raise InputError(f"the sequence label is missing in row {pd.isna(sequence).argmax()} of the {role}")
    kept = [(name, cells) for name, cells in frame.items() if _key(name) not in SPECIAL]
    dated = [k for k, (_, cells) in enumerate(kept) if cells.dtype.kind == "M"]
    if (
        dated
        and len(frame) > 1
        and (times is None or is_row_count(times))
        and not is_coarse(kept[dated[0]][1], sequence)
    ):
        name, cells = kept.pop(dated[0])
        times = pd.Index(cells, name=name)
    table = _from_columns([name for name, _ in kept], [cells.to_numpy() for _, cells in kept], len(frame), role)
    return replace(table, times=usable_times(times), sequence=sequence, time_attrs=frame.attrs.get(TIME_ATTRS, {}))


def is_coarse(dates: "pd.Series[Any]", sequence: Any) -> bool:
    """Whether dates are in order, but mostly the same from one row to the next, and so cannot be the rows' times."""
    steps = (dates if sequence is None else dates.groupby(np.asarray(sequence))).diff().dropna()
    return bool(len(steps) and steps.min() == pd.Timedelta(0) and (steps == steps.min()).mean() > 0.5)


def _from_columns(labels: Sequence[Hashable], columns: Iterable[Any], rows: int, role: str) -> Table:
    values, unreadable, texts = np.full((rows, len(labels)), np.nan), {}, {}
    for k, cells in enumerate(columns):
        try:
            values[:, k] = as_numbers(cells, f"column {labels[k]!r} of the {role}")
        except InputError as error:
            unreadable[k] = str(error)  # it may be a column that nobody needs
        if _has_text(np.asarray(cells)):
            texts[k] = np.asarray(cells, object)
    return Table(values, _names(labels, role), unreadable=unreadable, texts=texts)


def _has_text(cells: Array) -> bool:
    return cells.dtype.kind in "UO" and any(isinstance(cell, str) for cell in cells.flat)


def _key(label: Hashable) -> str:
    return str(label).strip().lower()


def _names(labels: Sequence[Hashable], role: str) -> tuple[str, ...] | None:
    if list(labels) == list(range(len(labels))):
        return None
    names = tuple(map(str, labels))
    if repeated := [name for name in set(names) if names.count(name) > 1]:
        raise InputError(f"the {role} have more than one column named {repeated[0]!r}")
    return names


def _from_xarray(data: xr.DataArray | xr.Dataset, role: str) -> list[Table]:
    """One table per track. Any dimensions besides track and time become columns."""
    time, stamps = time_axis(data, role)
    variables = [data] if isinstance(data, xr.DataArray) else [v for n, v in data.data_vars.items() if n != stamps]
    leading = [dim for dim in ("track", time) if dim in data.dims]
    labels: list[Hashable] = []
    blocks, units = [], []
    for variable in (variable for variable in variables if time in variable.dims):
        variable = variable.expand_dims({dim: data.sizes[dim] for dim in leading if dim not in variable.dims})
        rest = [dim for dim in variable.dims if dim not in leading]
        width = int(np.prod([variable.sizes[dim] for dim in rest]))
        cells = variable.transpose(*leading, ...).to_numpy()
        values = cells.astype(object) if _has_text(cells) else as_numbers(cells, role)
        blocks.append(values.reshape(data.sizes.get("track", 1), data.sizes[time], width))
        own = list(variable.get_index(rest[0])) if len(rest) == 1 else _joint_labels(variable, rest)
        if isinstance(data, xr.Dataset) or not rest:
            own = (
                [f"{variable.name}_{label}" for label in own]
                if rest
                else [0 if variable.name is None else variable.name]
            )
        labels += own
        unit = variable.coords.get("units", xr.DataArray(variable.attrs.get("units", "")))
        units += list(unit.variable.set_dims({dim: variable.sizes[dim] for dim in rest}).to_numpy().ravel())
    if not blocks:
        raise InputError(f"the {role} have no variable along {time}")
    times = usable_times(data.get_index(time)) if time in data.indexes else None
    if stamps not in (None, time):
        times = usable_times(pd.Index(data[stamps].to_numpy(), name="time"))
    sequence = data["sequence"].to_numpy() if "sequence" in data.coords and data["sequence"].dims == (time,) else None
    described = Table(np.zeros(0), _names(labels, role), times, sequence, tuple(map(str, units)), data.attrs)
    if (line := stamps or time) in data.coords or stamps is not None:
        described = replace(described, time_attrs=numeric_time_attrs(data[line].variable))
    if (tracks := np.concatenate(blocks, 2)).dtype.kind != "O":
        return [replace(described, values=values) for values in tracks]
    tables = (_from_columns(labels, cells.T, len(cells), role) for cells in tracks)
    return [replace(described, values=own.values, unreadable=own.unreadable, texts=own.texts) for own in tables]


def _joint_labels(variable: xr.DataArray, dims: Sequence[Hashable]) -> list[str]:
    """A name for each cell of several dimensions, which is the same whatever their order."""
    order = np.argsort(list(map(str, dims)))
    return ["_".join(str(cell[k]) for k in order) for cell in product(*map(variable.get_index, dims))]
