"""Open a table in any of the supported formats."""

from pathlib import Path

import pandas as pd
import xarray as xr

from kbfilter.core.errors import InputError
from kbfilter.data.columns import find_name
from kbfilter.io import files
from kbfilter.io.tables.sheet import Notation, Sheet
from kbfilter.io.tables.text import SAMPLE_LINES, header_row, named, read_text


def read_table(path: files.PathLike, *, decimal: str | None = None, date_format: str | None = None) -> pd.DataFrame:
    """Read CSV, TSV, netCDF, Parquet or xlsx, with numbers as numbers and a `time` column as times.

    `decimal` and `date_format` are needed only where the file is ambiguous, and the error then says so.
    """
    sheet = open_sheet(path, Notation(decimal, date_format))
    roles = {sheet.names[k]: role for role in ("time", "sequence") if (k := find_name(role, sheet.names)) is not None}
    if "time" not in roles.values():
        sheet.require_no_gaps()

    def converted(name: str) -> "pd.Series[float]":
        if name in roles:
            return sheet.times(name) if roles[name] == "time" else sheet.labels(name)
        return sheet.numbers(name) if sheet.is_mostly_numbers(name) else sheet.cells[name]

    return pd.DataFrame({roles.get(name, name): converted(name) for name in sheet.names}).reset_index(drop=True)


def open_sheet(path: files.PathLike, notation: Notation) -> Sheet:
    file, source = Path(path), str(path)
    suffix = file.suffix.lower()
    with files.reading(file, "a table"):
        if suffix == ".xlsx":
            files.require_extra("openpyxl", "xlsx", "reading xlsx")
            cells = pd.read_excel(file, header=None, engine="openpyxl", keep_default_na=False, na_values=[""])
            top = cells.iloc[:SAMPLE_LINES].fillna("").astype(str).to_numpy().tolist()
            header = header_row(top, source)
            cells.index += 1
            return named(cells.iloc[header + 1 :].infer_objects(), top[header], source, notation)
        if suffix in (".parquet", ".pq"):
            files.require_extra("pyarrow", "parquet", "reading Parquet")
            cells = pd.read_parquet(file)
            cells = cells.reset_index([name for name in cells.index.names if name is not None])
        elif suffix in (".nc", ".nc4", ".cdf", ".zarr"):
            cells = _flattened(xr.load_dataset(file), source)
        else:
            return read_text(file, notation)
        return Sheet(source, cells.rename(columns=str).set_axis(range(1, len(cells) + 1)), notation)


def _flattened(dataset: xr.Dataset, source: str) -> pd.DataFrame:
    """A variable with further dimensions becomes one column for each of their labels."""
    if "kbfilter_kind" in dataset.attrs or not dataset.dims:
        raise InputError(f"{source} is not a table of data")
    along = [dim for dim in ("track", "sequence", "time") if dim in dataset.dims] or [str(next(iter(dataset.dims)))]
    columns = {}
    for name, variable in dataset.data_vars.items():
        if along[-1] in variable.dims:
            rest = [dim for dim in variable.dims if dim not in along]
            parts = variable.stack(_column=rest).transpose("_column", ...) if rest else [variable]
            for part in parts:
                label = "_".join(map(str, (name, *(part["_column"].item() if rest else ()))))
                columns[label] = part.variable
    coords = {
        name: coord.variable for name, coord in dataset.coords.items() if coord.dims and set(coord.dims) <= set(along)
    }
    table = xr.Dataset(columns, coords).to_dataframe(along).reset_index()
    return table if "sequence" in table else table.rename(columns={"track": "sequence"})
