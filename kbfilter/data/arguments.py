"""Checks on the arguments of a posterior's methods."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.clock import kind_of
from kbfilter.data.columns import Columns
from kbfilter.data.frame import Frame
from kbfilter.data.resampling import path_at
from kbfilter.data.sequences import as_numbers, read_table
from kbfilter.embeddings.space import Space


def as_probability(value: Any, name: str) -> float:
    if not (isinstance(value, float | int | np.number) and 0 < value < 1):
        raise InputError(f"{name} must be a number between 0 and 1, not {value!r}")
    return float(value)


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not (isinstance(value, int | np.integer) and value >= least):
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)


def as_points(points: Any, columns: Columns) -> Array:
    """(point, state). A flat array is many points of one coordinate, or one point of several."""
    if not isinstance(points, pd.DataFrame | xr.Dataset) and np.ndim(points) < 2:
        if len(columns) > 1:
            return as_corner(points, columns, np.nan, "point")
        return columns.values(read_table(np.ravel(points), "points"))
    if isinstance(points, xr.DataArray) and "state" in points.dims:
        points = points.transpose(..., "state")
    return columns.values(read_table(points, "points"))


def as_path(path: Any, frame: Frame, space: Space) -> Array:
    """(step, state), one point for each step. A path that was logged on another clock is interpolated."""
    size = len(frame.columns)
    if len(frame.shape) == 1:
        table, wanted = read_table(path, "path"), frame.axes["time"]
        values, times = frame.columns.values(table), table.times
        if times is not None and kind_of(times) == kind_of(wanted) != "rows" and not times.equals(wanted):
            if table.sequence is not None and len(label := np.unique(frame.extras.get("sequence", []))) == 1:
                values, times = values[table.sequence == label[0]], times[table.sequence == label[0]]
            if len(wanted) and times.is_monotonic_increasing and times.is_unique:
                values = path_at(values, times, wanted, space)
    elif isinstance(path, xr.DataArray | xr.Dataset):
        values = np.concatenate(
            [frame.columns.values(read_table(path.isel(track=k), "path")) for k in range(path.sizes["track"])]
        )
    else:
        values = as_numbers(path, "path")
        values = (
            values.reshape(-1, size) if values.shape in ((*frame.shape, size), frame.shape * (size == 1)) else values
        )
    if values.shape != (np.prod(frame.shape), size):
        raise InputError(f"expected a path of shape {(*frame.shape, size)}, got {values.shape}")
    return values


def as_corner(corner: Any, columns: Columns, default: float, name: str, shape: tuple[int, ...] = (1,)) -> Array:
    """(1 or step, state), from None, a number, one number per state, a mapping by name, or one row per step."""
    size = len(columns)
    if isinstance(corner, xr.DataArray) and "state" in corner.coords and "state" in corner.dims:
        corner = corner.transpose(..., "state").isel(
            state=[list(corner["state"].values).index(n) for n in columns.names]
        )
    if isinstance(corner, Mapping | pd.Series):
        values = np.full(size, default)
        for key, value in corner.items():
            column = columns.position(key, name)
            if isinstance(value, str) and columns.is_text(column):
                value = columns.coded(column, np.array([value], object))[0]
            values[column] = default if value is None else value
        return values[None]
    values = as_numbers(corner, name)
    if values.shape not in ((), (size,), (1, size), (*shape, size)):
        raise InputError(f"expected {name} of shape ({size},) or {(*shape, size)}, got {values.shape}")
    values = np.where(np.isnan(values), default, values)
    return np.broadcast_to(values, (1, size)) if values.ndim < 2 else values.reshape(-1, size)
