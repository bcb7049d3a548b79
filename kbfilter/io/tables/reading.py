"""Open a table in any of the supported formats."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.columns import ANY
from kbfilter.data.sequences import TIME_ATTRS, is_coarse
from kbfilter.io import conventions, files
from kbfilter.io.tables import arrays, packing, timing
from kbfilter.io.tables.cells import NUMBER, SPREADSHEET_ERROR, Column, share
from kbfilter.io.tables.records import read_records
from kbfilter.io.tables.sheet import Notation, Sheet
from kbfilter.io.tables.tags import widened
from kbfilter.io.tables.text import read_text
from kbfilter.io.tables.times import read_times
from kbfilter.io.tables.workbook import read_workbook

NETCDF = (".nc", ".nc4", ".cdf", ".zarr")
Words = str | Sequence[str]


def read_table(
    path: files.PathLike,
    *,
    decimal: str | None = None,
    date_format: str | None = None,
    zone: str | None = None,
    header: int | tuple[int, int] | None = None,
    missing: Words | Mapping[str, Words] = (),
    long: tuple[str, str] | None = None,
) -> pd.DataFrame:
    """Read text, JSON lines, xlsx, Parquet, netCDF, npz or MATLAB, with numbers as numbers and times as times.

    decimal, date_format: needed only where the file is ambiguous, and the error then says so.
    zone: of dates that carry no offset, such as "Europe/Berlin" or "+01:00".
    header: the line of the names, counted from 1, or the first and last of several.
    missing: words that mean no value, for every column or as `{name: words}`.
    long: the columns of names and of values, in a table with one row for each reading.
    """
    by_name = missing if isinstance(missing, Mapping) else {ANY: missing}
    words = tuple((name, word) for name, own in by_name.items() for word in pd.Series(own, dtype=object))
    if not all(isinstance(word, str) for _, word in words):
        raise InputError("missing takes words here; give numbers to KernelBayesFilter(missing=...)")
    notation = Notation(decimal, date_format, zone=zone, header=header_rows(header), missing=words, long=long)
    sheet = open_sheet(path, notation)
    time = sheet.named("time")
    sequence = sheet.named("sequence")
    labels = sheet.labels(sequence) if sequence else None
    if not (dated := time or timing.find_time(sheet, sequence)):
        sheet.require_no_gaps()
    columns = {name: sheet.cells[name] if name in (time, sequence) else _converted(sheet, name) for name in sheet.names}
    if sequence and labels is not None:
        columns[sequence] = labels
    if dated:
        times = read_times(sheet, dated, labels)
        if time or timing.holds_dates(sheet, dated):
            columns[dated] = times
        elif not is_coarse(times, labels):  # a year or a clock keeps its own column
            columns = {"time": times} | columns
    table = pd.DataFrame(columns).rename(columns={time: "time", sequence: "sequence"}).reset_index(drop=True)
    table.attrs = {TIME_ATTRS: dict(sheet.time_attrs)} if sheet.time_attrs else {}
    return table


def _converted(sheet: Sheet, name: str) -> Column:
    cells = sheet.cells[name]
    if cells.dtype.kind not in "biuf" and share(cells, NUMBER) + share(cells, SPREADSHEET_ERROR) < 0.5:
        return cells
    if cells.dtype.kind == "O" and timing.holds_dates(sheet, name):
        return cells
    values = sheet.numbers(name)
    return sheet.stamps(name) if values.max() > 2**53 else values


def header_rows(lines: int | Sequence[int] | None) -> range | None:
    """From a line's number, or the first and last of several."""
    if lines is None:
        return None
    ends = pd.Series(lines)
    if not (ends.dtype.kind in "iu" and len(ends) in (1, 2) and 1 <= ends.iloc[0] <= ends.iloc[-1]):
        raise InputError(f"the header must be a line's number from 1, or the first and last of several, not {lines}")
    return range(ends.iloc[0] - 1, ends.iloc[-1])


def open_sheet(path: files.PathLike, notation: Notation) -> Sheet:
    with files.reading(path, "a table"):
        return _finished(_sheet_of(Path(path), str(path), notation))


def _finished(sheet: Sheet) -> Sheet:
    """With one column for each quantity, and its declared codes emptied."""
    long = sheet.notation.long
    if long and not (sheet.notation.may_be_wide and None in map(sheet.named, long)):
        sheet = widened(sheet, *long)
    return sheet.without_codes()


def _sheet_of(path: Path, source: str, notation: Notation) -> Sheet:
    if path.suffix.lower() in NETCDF:
        return _from_netcdf(path, source, notation)
    content, name = packing.unpacked(path) if path.suffix.lower() in packing.PACKED else (path.read_bytes(), path.name)
    match Path(name).suffix.lower():
        case ".xlsx":
            return read_workbook(content, source, notation)
        case ".jsonl" | ".ndjson" | ".json":
            return Sheet(source, read_records(content, source), notation)
        case ".parquet" | ".pq":
            return _numbered(_read_parquet(content), source, notation)
        case ".npz":
            return _numbered(arrays.read_npz(content, source), source, notation)
        case ".mat":
            return _numbered(arrays.read_mat(content, source), source, notation)
        case suffix if suffix in (*NETCDF, *packing.PACKED, ".tar", ".tgz"):
            raise InputError(f"{source} must be unpacked first, as it holds a {suffix} file")
    return read_text(content, source, notation)


def _from_netcdf(path: Path, source: str, notation: Notation) -> Sheet:
    cells, time_attrs = conventions.read_netcdf_table(path)
    # The file says what its numbers are, so 202312 days since some date are not a month.
    notation = replace(notation, time_kind="numbers") if time_attrs else notation
    return replace(_numbered(cells, source, notation), time_attrs=time_attrs)


def _read_parquet(content: bytes) -> pd.DataFrame:
    files.require_extra("pyarrow", "parquet", "reading Parquet")
    from pyarrow import parquet

    metadata = parquet.read_metadata(io.BytesIO(content))
    require_within("rows in one call, counting those in gaps", metadata.num_rows)
    require_within("cells in one table", metadata.num_rows * metadata.num_columns)
    cells = pd.read_parquet(io.BytesIO(content))
    if cells.index.names == [None] and cells.index.dtype.kind not in "iu" and "time" not in cells:
        cells = cells.rename_axis("index" if share(cells.index.to_series(), re.compile(r"\D.*")) else "time")
    return cells.reset_index([name for name in cells.index.names if name is not None])


def _numbered(cells: pd.DataFrame, source: str, notation: Notation) -> Sheet:
    return Sheet(source, cells.rename(columns=str).set_axis(range(1, len(cells) + 1)), notation)
