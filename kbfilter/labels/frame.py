"""The labels of a result's steps and states, and how plain arrays get them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.indexes import PandasIndex

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.labels.columns import Columns

BOUNDS = ("lower", "upper")
KNOWN_DIMS = ("state", "state_other", "ci_bound")


@dataclass(frozen=True)
class Frame:
    """Steps are stored flat, and laid out over `axes`: time, or track and time."""

    axes: Mapping[str, "pd.Index[Any]"]
    columns: Columns
    extras: Mapping[Any, Any] = field(default_factory=dict)  # other coordinates, such as each row's sequence

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def label(
        self, values: Array, *dims: str, name: str | None = None, in_units: bool = False, **coords: Any
    ) -> xr.DataArray:
        """Label `values` (step, *dims). `in_units` marks those that are in the state's own units."""
        values = values.reshape(*self.shape, *values.shape[1:])
        variable = xr.Variable((*self.axes, *dims), values, dict(self._attrs) if in_units else None, fastpath=True)
        # Ready-made indexes make this ten times quicker, which a live step feels.
        ready: dict[Any, Any] = self._axes | {
            dim: _index(self.columns.names if "state" in dim else BOUNDS, dim) for dim in dims if dim in KNOWN_DIMS
        }
        indexed = {dim: index.create_variables()[dim] for dim, index in ready.items()}
        labelled = xr.DataArray(variable, indexed, name=name, indexes=ready, fastpath=True)
        if "state" in dims and any(self.columns.units):
            coords["units"] = ("state", list(self.columns.units))
        return labelled.assign_coords({**self.extras, **coords}) if coords or self.extras else labelled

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
        return replace(
            self,
            axes=axes,
            extras={name: c.variable for name, c in labelled.coords.items() if name not in axes},
        )

    @cached_property
    def _axes(self) -> dict[str, PandasIndex]:
        return {
            dim: PandasIndex(index if index.name in (None, dim) else index.rename(dim), dim)
            for dim, index in self.axes.items()
        }

    @cached_property
    def _attrs(self) -> dict[str, Any]:
        attrs = {key: _storable(value) for key, value in json.loads(self.columns.attrs).items()}
        units = set(self.columns.units)
        return attrs | ({"units": units.pop()} if len(units) == 1 and "" not in units else {})


@lru_cache(64)
def _index(labels: tuple[str, ...], dim: str) -> PandasIndex:
    return PandasIndex(pd.Index(labels, dtype=object), dim, np.array(labels).dtype)


def _storable(value: Any) -> Any:
    """netCDF attributes hold only text and numbers."""
    return value if isinstance(value, str | int | float) and not isinstance(value, bool) else json.dumps(value)


def without_zone(dataset: xr.Dataset) -> xr.Dataset:
    """Files cannot hold zoned times or periods, so they get UTC with the zone's name, and each period's start."""
    times = dataset.get_index("time")
    if isinstance(times, pd.PeriodIndex):
        return dataset.assign_coords(time=times.to_timestamp())
    if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
        return dataset.assign_coords(time=("time", times.tz_convert(None).to_numpy(), {"time_zone": str(times.tz)}))
    return dataset


def with_zone(dataset: xr.Dataset) -> xr.Dataset:
    times, zone = dataset.get_index("time"), dataset["time"].attrs.get("time_zone")
    if zone and isinstance(times, pd.DatetimeIndex):
        return dataset.assign_coords(time=times.tz_localize("UTC").tz_convert(zone))
    return dataset
