"""Other programs' netCDF and Zarr files as tables, read by the CF conventions (cfconventions.org)."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from h5netcdf.legacyapi import default_fillvals

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.axes import numeric_time_attrs, time_axis, time_units


def read_netcdf_table(path: Path) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table, and the units and calendar of its times if they are numbers.

    A variable with further dimensions becomes one column for each of their labels.
    """
    with xr.open_dataset(path, decode_cf=False) as raw:
        require_within("cells in one table", sum(variable.size for variable in raw.variables.values()))
        dataset = _decoded(raw.load())
    if "kbfilter_kind" in dataset.attrs or not dataset.dims:
        raise InputError(f"{path} is not a table of data")
    rows, time = time_axis(dataset, f"variables of {path}")
    along = [*(dim for dim in ("track", "sequence") if dim in dataset.dims and dim != rows), rows]
    bounds = {variable.attrs.get("bounds") for variable in dataset.variables.values()}
    columns = {}
    for name, variable in dataset.data_vars.items():
        if rows in variable.dims and name not in bounds:
            rest = [dim for dim in variable.dims if dim not in along]
            parts = variable.stack(_column=rest).transpose("_column", ...) if rest else [variable]
            for part in parts:
                label = "_".join(map(str, (name, *(part["_column"].item() if rest else ()))))
                columns[label] = part.variable
    coords = {
        name: coord.variable for name, coord in dataset.coords.items() if coord.dims and set(coord.dims) <= set(along)
    }
    table = xr.Dataset(columns, coords).to_dataframe(along).reset_index()
    if time is not None and "time" not in table:
        table = table.rename(columns={time: "time"})
    elif time not in (None, "time") and "time" not in dataset.variables:  # a bare dimension's row numbers
        table = table.drop(columns="time").rename(columns={time: "time"})
    table = table if "sequence" in table else table.rename(columns={"track": "sequence"})
    return table, {} if time is None else numeric_time_attrs(dataset.variables[time])


def _decoded(raw: xr.Dataset) -> xr.Dataset:
    """Times on a model's calendar, such as one of 360 days, stay the numbers that they are, and so stay even."""
    dataset = xr.decode_cf(raw, decode_times=False, decode_timedelta=False)
    for name, variable in list(dataset.variables.items()):
        if raw[name].dtype.kind in "iuf" and (is_missing := _is_missing(raw[name].variable, variable)).any():
            variable = variable.copy(data=np.where(is_missing, np.nan, variable))
        if units := time_units(variable.attrs.get("units")):
            spelled = variable.to_base_variable()
            spelled.attrs = variable.attrs | {"units": " since ".join(units)}  # xarray knows no abbreviations
            with suppress(ValueError, OverflowError):
                variable = xr.coders.CFDatetimeCoder(use_cftime=False).decode(spelled, name).load()
        dataset[name] = variable
    return dataset


def _is_missing(raw: xr.Variable, unpacked: xr.Variable) -> np.ndarray:
    """What xarray leaves in: cells that were never written, and values outside the valid range."""
    values, attrs = raw.to_numpy(), raw.attrs
    has_default = "_FillValue" not in attrs and values.itemsize > 1  # any byte may be data
    fill = default_fillvals.get(values.dtype.str[1:]) if has_default else None
    is_missing = np.zeros(values.shape, bool) if fill is None else values == values.dtype.type(fill)
    ends = np.ravel(attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")]))
    for key, end, beyond in zip(("valid_min", "valid_max"), ends, (np.less, np.greater), strict=False):
        if isinstance(end, int | float | np.number):
            # The range is of the packed values, unless its type shows that it is of the unpacked ones.
            is_unpacked = values.dtype.kind in "iu" and np.asarray(attrs.get(key, end)).dtype.kind == "f"
            if str(attrs.get("_Unsigned")).lower() == "true" and not is_unpacked:
                is_missing |= beyond(values.astype(f"u{values.itemsize}"), int(end) % 256**values.itemsize)
            else:
                is_missing |= beyond(unpacked.to_numpy() if is_unpacked else values, end)
    return np.asarray(is_missing)
