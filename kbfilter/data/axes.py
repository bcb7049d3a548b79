"""Which part of a labelled object is its time."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr

from kbfilter.core.errors import InputError

# The units of time, with the abbreviations that the CF conventions (section 4.4) and UDUNITS allow.
TIME_UNITS = {
    "nanoseconds": "ns|nsecs?|nanoseconds?",
    "microseconds": "us|usecs?|microseconds?",
    "milliseconds": "ms|msecs?|milliseconds?",
    "seconds": "s|secs?|seconds?",
    "minutes": "mins?|minutes?",
    "hours": "h|hrs?|hours?",
    "days": "d|days?",
    "weeks": "weeks?",
    "months": "months?",
    "years": "yrs?|(?:common_)?years?",
}


def time_units(units: object) -> tuple[str, str] | None:
    """The unit in full and the origin, if `units` read like "hr since 2000-01-01" and not "mm since midnight"."""
    for name, spellings in TIME_UNITS.items():
        if found := re.fullmatch(rf"\s*(?:{spellings})\s+since\s+(.+)", str(units), re.IGNORECASE):
            return name, found[1]
    return None


def numeric_time_attrs(line: xr.Variable) -> dict[str, str]:
    """What makes sense of times that are numbers."""
    keys = ("units", "calendar") if line.dtype.kind in "iuf" else ()
    return {key: str(line.attrs[key]) for key in keys if key in line.attrs}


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
    if line.dtype.kind == "M" or str(line.attrs.get("axis")) == "T" or str(line.attrs.get("standard_name")) == "time":
        return True
    if line.dtype.kind not in "iuf" or not (units := time_units(line.attrs.get("units"))):
        return False
    # "seconds since start" keep rising, and "days since rain" do not.
    return units[1][0].isdigit() or bool((np.diff(line.to_numpy().astype(float)) > 0).all())
