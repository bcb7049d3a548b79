"""Which part of a labelled object is its time."""

from collections.abc import Hashable

import xarray as xr

from kbfilter.core.errors import InputError


def time_axis(data: xr.DataArray | xr.Dataset, role: str) -> tuple[Hashable, Hashable | None]:
    """The dimension along which the rows lie, and the variable with their times if there is one.

    That is one named time in any letter case, or marked as time by the CF conventions, or else the first dimension.
    """
    variables = data.variables if isinstance(data, xr.Dataset) else data.coords.variables
    lines = {name: line for name, line in variables.items() if line.ndim == 1 and line.dims != ("track",)}
    names = sorted(
        (name for name in (*data.dims, *lines) if str(name).lower() == "time"), key=lambda name: name != "time"
    )
    marked = sorted((name for name, line in lines.items() if _is_time(line)), key=lambda name: name not in data.dims)
    if names and names[0] not in lines:
        return names[0], next((name for name in marked if lines[name].dims == (names[0],)), None)
    if found := names or marked:
        return lines[found[0]].dims[0], found[0]
    arrays = [data] if isinstance(data, xr.DataArray) else list(data.data_vars.values())
    if not (dims := [dim for array in arrays for dim in array.dims if dim not in ("track", "sequence")]):
        raise InputError(f"the {role} need a time dimension")
    return dims[0], None


def _is_time(line: xr.Variable) -> bool:
    attrs = {key: str(line.attrs.get(key)) for key in ("axis", "standard_name", "units")}
    return (
        line.dtype.kind == "M"
        or attrs["axis"] == "T"
        or attrs["standard_name"] == "time"
        or " since " in attrs["units"]
    )
