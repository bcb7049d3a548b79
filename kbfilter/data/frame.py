"""The labels of a result's steps and states, and how plain arrays get them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.indexes import PandasIndex

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.axes import numeric_time_attrs
from kbfilter.data.columns import Columns
from kbfilter.data.zones import in_zone, zone_name

BOUNDS = ("lower", "upper")
KNOWN_DIMS = ("state", "state_other", "ci_bound")
SPREADS = ("state_sd",)  # in the state's units, but not values of it
# CF attributes of the training file's own values, packing and neighbours. Readers would mask a result by them.
NOT_INHERITED = {
    "valid_min", "valid_max", "valid_range", "actual_range", "missing_value", "scale_factor", "add_offset",
    "flag_values", "flag_masks", "flag_meanings", "ancillary_variables", "bounds", "cell_measures", "cell_methods",
    "coordinates", "grid_mapping",
}  # fmt: skip


@dataclass(frozen=True)
class Frame:
    """Steps are stored flat, and laid out over `axes`: time, or track and time."""

    axes: Mapping[str, "pd.Index[Any]"]
    columns: Columns
    extras: Mapping[Any, Any] = field(default_factory=dict)  # other coordinates, such as each row's sequence
    time_attrs: Mapping[str, str] = field(default_factory=dict)  # the units and calendar of times that are numbers

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def label(
        self, values: Array, *dims: str, name: str | None = None, in_units: bool = False, **coords: Any
    ) -> xr.DataArray:
        """Label `values` (step, *dims). `in_units` marks those that are in the state's own units.

        `coords` are further coordinates, which get no index.
        """
        if len(self.axes) > 1:
            values = values.reshape(*self.shape, *values.shape[1:])
        attrs = _attrs("{}" if name in SPREADS else self.columns.attrs, self.columns.units) if in_units else None
        variable = xr.Variable((*self.axes, *dims), values, attrs, fastpath=True)
        # Ready-made indexes make this ten times quicker, which a live step feels.
        ready: dict[Any, Any] = {dim: _axis(index, dim) for dim, index in self.axes.items()}
        indexed = {dim: index.create_variables()[dim] for dim, index in ready.items()}
        if self.time_attrs:
            indexed["time"].attrs = dict(self.time_attrs)
        for dim in dims:
            if dim in KNOWN_DIMS:
                ready[dim], labels = _named(self.columns.names if "state" in dim else BOUNDS, dim)
                indexed[dim] = labels.copy(deep=False)
        if "state" in dims and any(self.columns.units):
            coords["units"] = ("state", list(self.columns.units))
        for other, labels in (*self.extras.items(), *coords.items()):
            indexed[other] = xr.as_variable(labels)
        return xr.DataArray(variable, indexed, name=name, indexes=ready, fastpath=True)

    def select(self, method: str, indexers: Mapping[str, Any], **options: Any) -> tuple[Array, "Frame"]:
        """The flat steps that xarray's `isel` or `sel` picks, and their own frame."""
        steps, indexers = self.label(np.arange(np.prod(self.shape, dtype=int))), dict(indexers)
        if unknown := set(indexers) - {*steps.dims, *steps.coords}:
            raise InputError(
                f"cannot select by {unknown.pop()!r}; use {' or '.join(map(str, steps.dims))}, or `marginal` for states"
            )
        if method == "sel" and "sequence" in indexers:
            steps = steps.isel(time=np.isin(steps["sequence"], indexers.pop("sequence")))
        steps = getattr(steps, method)(indexers, **options)
        if "time" not in steps.dims:
            steps = steps.expand_dims("time", -1)
        return steps.to_numpy().ravel(), self.like(steps)

    def like(self, labelled: xr.DataArray) -> "Frame":
        axes = {str(dim): labelled.get_index(dim) for dim in labelled.dims}
        extras = {name: c.variable for name, c in labelled.coords.items() if name not in axes}
        return replace(self, axes=axes, extras=extras, time_attrs=numeric_time_attrs(labelled["time"].variable))


def gathered(parts: Mapping[Any, xr.DataArray], **attrs: Any) -> xr.Dataset:
    """One Dataset from arrays of the same frame. They need no aligning, which would take most of the time."""
    coords = {name: labels for part in parts.values() for name, labels in part.coords.variables.items()}
    indexes = {name: index for part in parts.values() for name, index in part.xindexes.items()}
    coords = {name: labels for name, labels in coords.items() if name not in parts}
    return xr.Dataset({name: part.variable for name, part in parts.items()}, xr.Coordinates(coords, indexes), attrs)


def _axis(index: "pd.Index[Any]", dim: str) -> PandasIndex:
    if isinstance(index, pd.RangeIndex):
        return PandasIndex(
            pd.RangeIndex.from_range(range(index.start, index.stop, index.step), dim), dim, index.dtype, fastpath=True
        )
    return PandasIndex(index if index.name in (None, dim) else index.rename(dim), dim)


@lru_cache(64)
def _named(labels: tuple[str, ...], dim: str) -> tuple[PandasIndex, xr.Variable]:
    index = PandasIndex(pd.Index(labels, dtype=object), dim, np.array(labels).dtype)
    return index, index.create_variables()[dim]


@lru_cache(64)
def _attrs(recorded: str, units: tuple[str, ...]) -> dict[str, Any]:
    attrs = {key: _storable(value) for key, value in json.loads(recorded).items() if key[:1] != "_"}
    attrs = {key: value for key, value in attrs.items() if key not in NOT_INHERITED}
    return attrs | ({"units": units[0]} if len(set(units)) == 1 and units[0] else {})


def _storable(value: Any) -> Any:
    """netCDF attributes hold only text and numbers."""
    return value if isinstance(value, str | int | float) and not isinstance(value, bool) else json.dumps(value)


def without_zone(dataset: xr.Dataset) -> xr.Dataset:
    """Files cannot hold zoned times or periods, so they get UTC with the zone's name, and each period's start."""
    times = dataset.get_index("time")
    if isinstance(times, pd.PeriodIndex):
        return dataset.assign_coords(time=times.to_timestamp())
    if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
        return dataset.assign_coords(time=("time", times.tz_convert(None).to_numpy(), {"time_zone": zone_name(times)}))
    return dataset


def with_zone(dataset: xr.Dataset) -> xr.Dataset:
    times, zone = dataset.get_index("time"), dataset["time"].attrs.get("time_zone")
    if zone and isinstance(times, pd.DatetimeIndex):
        return dataset.assign_coords(time=in_zone(times, zone))
    return dataset
