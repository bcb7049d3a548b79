"""A summary as one flat table, for CSV."""

import sys
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.data.zones import in_zone


def flat_table(summary: xr.Dataset) -> pd.DataFrame:
    """One row a step. No header starts with a user's name, and no label can be read as a formula."""
    variables = summary.variables
    steps = {dim: size for dim, size in variables["state_mean"].sizes.items() if dim != "state"}
    table: dict[str, Any] = {
        name: _labels(variables[name].set_dims(steps)) for name in ("track", "sequence", "time") if name in variables
    }
    for name in summary.data_vars:
        rest = [dim for dim in variables[name].dims if dim not in steps]
        if set(rest) <= {"state", "state_other", "ci_bound", "state_class"} and "time" in variables[name].dims:
            keys = list(product(*(variables[dim].to_numpy().tolist() for dim in rest)))
            columns = variables[name].transpose(*steps, *rest).to_numpy().reshape(-1, len(keys)).T
            if columns.dtype.kind in "UO":
                columns = np.vectorize(_as_text, otypes=[object])(columns)
            headers = ("_".join([str(name).removeprefix("state_"), *key]) for key in keys)
            table.update(zip(headers, columns, strict=True))
    return pd.DataFrame(table)


def print_rows(summary: xr.Dataset, header: bool) -> None:
    """As CSV on standard output, which turns each line's end into the platform's own."""
    flat_table(summary).to_csv(sys.stdout, header=header, index=False, lineterminator="\n")
    sys.stdout.flush()


def _labels(variable: xr.Variable) -> Any:
    labels = pd.Index(variable.to_numpy().ravel())
    if isinstance(labels, pd.DatetimeIndex):
        if zone := variable.attrs.get("time_zone"):
            labels = in_zone(labels, zone)
        return [moment.isoformat() for moment in labels]  # pandas would spell each piece's dates in its own way
    return labels.map(_as_text) if labels.dtype.kind == "O" else labels


def _as_text(label: Any) -> Any:
    return f"'{label}" if isinstance(label, str) and label.startswith(("=", "+", "-", "@", "\t", "\r")) else label
