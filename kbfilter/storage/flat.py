"""A summary as one flat table, for CSV."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr


def flat_table(summary: xr.Dataset) -> pd.DataFrame:
    """One row a step. No header starts with a user's name, and no label can be read as a formula."""
    steps = summary["state_mean"].isel(state=0, drop=True)
    labels = [name for name in ("track", "sequence", "time") if name in steps.coords]
    table = {name: pd.Series(steps[name].broadcast_like(steps).to_numpy().ravel()) for name in labels}
    if zone := summary["time"].attrs.get("time_zone"):
        table["time"] = table["time"].dt.tz_localize("UTC").dt.tz_convert(zone)
    if table["time"].dtype.kind == "M":  # pandas would spell each piece's dates in its own way
        table["time"] = table["time"].map(pd.Timestamp.isoformat)
    table = {name: column.map(_as_text) if column.dtype.kind == "O" else column for name, column in table.items()}
    for name, variable in summary.data_vars.items():
        rest = [dim for dim in variable.dims if dim not in steps.dims]
        if set(rest) <= {"state", "state_other", "ci_bound"} and "time" in variable.dims:
            columns = (
                variable.transpose(*steps.dims, ...)
                .to_numpy()
                .reshape(steps.size, int(np.prod([summary.sizes[d] for d in rest])))
                .T
            )
            keys = pd.MultiIndex.from_product([summary[dim].to_numpy() for dim in rest]) if rest else [()]
            table |= {
                "_".join([str(name).removeprefix("state_"), *key]): pd.Series(column)
                for key, column in zip(keys, columns, strict=True)
            }
    return pd.DataFrame(table)


def _as_text(label: Any) -> Any:
    return f"'{label}" if isinstance(label, str) and label.startswith(("=", "+", "-", "@", "\t", "\r")) else label
