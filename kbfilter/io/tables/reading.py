"""Open a table in any of the supported formats."""

import io
import re
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from kbfilter.data.columns import find_name
from kbfilter.io import conventions, files
from kbfilter.io.tables.cells import NUMBER, Column, decimal_mark, is_value, share
from kbfilter.io.tables.header import find_header
from kbfilter.io.tables.sheet import Notation, Sheet
from kbfilter.io.tables.text import SAMPLE_LINES, TextReader, encoding_of


def read_table(path: files.PathLike, *, decimal: str | None = None, date_format: str | None = None) -> pd.DataFrame:
    """Read CSV, TSV, netCDF, Parquet or xlsx, with numbers as numbers and a `time` column as times.

    `decimal` and `date_format` are needed only where the file is ambiguous, and the error then says so.
    """
    sheet = open_sheet(path, Notation(decimal, date_format))
    roles = {sheet.names[k]: role for role in ("time", "sequence") if (k := find_name(role, sheet.names)) is not None}
    dated = sheet.dated
    if not (times := [name for name, role in roles.items() if role == "time"] or dated[:1]):
        sheet.require_no_gaps()

    def converted(name: str) -> Column:
        if name in times or name in roles:
            return sheet.times(name) if name in times else sheet.labels(name)
        if name in dated or share(sheet.cells[name], NUMBER) < 0.5:
            return sheet.cells[name]
        values = sheet.numbers(name)
        return sheet.stamps(name) if values.max() > 2**53 else values

    return pd.DataFrame({roles.get(name, name): converted(name) for name in sheet.names}).reset_index(drop=True)


def open_sheet(path: files.PathLike, notation: Notation) -> Sheet:
    file, source = Path(path), str(path)
    suffix = file.suffix.lower()
    with files.reading(file, "a table"):
        if suffix == ".xlsx":
            files.require_extra("openpyxl", "xlsx", "reading xlsx")
            with pd.ExcelFile(file, "openpyxl") as book:
                pages = (book.parse(n, header=None, dtype=object, na_filter=False) for n in book.sheet_names)
                cells = next(
                    (page for page in pages if page[:SAMPLE_LINES].map(str).map(is_value).any(axis=None)), None
                )
            cells = pd.DataFrame() if cells is None else cells.mask(cells == "")
            top = [["" if pd.isna(cell) else str(cell) for cell in row] for row in cells[:SAMPLE_LINES].to_numpy()]
            notation.found[None] = decimal_mark(c for c in cells[:80].to_numpy().flat if isinstance(c, str)) or ""
            names, skipped = find_header(top, source)
            return Sheet.of(cells.set_axis(cells.index + 1)[skipped:], names, source, notation)
        if suffix in (".parquet", ".pq"):
            files.require_extra("pyarrow", "parquet", "reading Parquet")
            cells = pd.read_parquet(file)
            if cells.index.names == [None] and cells.index.dtype.kind not in "iu" and "time" not in cells:
                cells = cells.rename_axis("index" if share(cells.index.to_series(), re.compile(r"\D.*")) else "time")
            cells = cells.reset_index([name for name in cells.index.names if name is not None])
        elif suffix in (".nc", ".nc4", ".cdf", ".zarr"):
            cells = conventions.read_netcdf_table(file)
        else:
            content = file.read_bytes()
            lines = io.TextIOWrapper(io.BytesIO(content), encoding_of(content, source))
            reader = TextReader.of(sample := list(islice(lines, SAMPLE_LINES)), source, notation)
            return reader.read(islice(enumerate(chain(sample, lines), 1), reader.skipped, None))
        return Sheet(source, cells.rename(columns=str).set_axis(range(1, len(cells) + 1)), notation)
