"""Filter rows from standard input, and write each estimate as its row arrives."""

import csv
import io
import sys
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator

import pandas as pd

from kbfilter.cli import inputs
from kbfilter.cli.pieces import Job
from kbfilter.core.errors import InputError
from kbfilter.io.flat import flat_table
from kbfilter.io.tables.sheet import NUMBER, Sheet
from kbfilter.io.tables.text import find_separator, named
from kbfilter.tracker import Tracker

SOURCE = "standard input"
WANTED = ("observations", "controls")


def follow(job: Job, options: Namespace) -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(newline=None, errors="backslashreplace")
    fitted, notation = job.model.fitted, inputs.notation(options)
    lines = ((number, line.removeprefix("\ufeff")) for number, line in enumerate(sys.stdin, 1) if line.strip())

    def sheet_of(header: list[str], cells: list[str], number: int) -> Sheet:
        cells = cells + [""] * (len(header) - len(cells))
        # An empty cell under a name is a missing value, even where the whole row is empty.
        row = [cell or ("nan" if k < len(header) and header[k].strip() else None) for k, cell in enumerate(cells)]
        return named(pd.DataFrame([row], index=[number]), header, SOURCE, notation)

    def layout_of(header: list[str]) -> inputs.Layout:
        return inputs.model_layout(sheet_of(header, [], 0), options, fitted.schema, fitted.settings, WANTED)

    header, separator, layout = _header(lines, layout_of)
    trackers: dict[Hashable, Tracker] = {}
    for number, line in lines:
        cells = _cells(line, separator)
        if layout.time and not any(cells):
            continue
        (run,) = layout.runs(sheet_of(header, cells, number))
        is_first = not trackers
        if run.label not in trackers:
            trackers[run.label] = job.model.start()
        table = flat_table(job.stored(trackers[run.label].extend(**run.frames), run))
        table.to_csv(sys.stdout, header=is_first, index=False)
        sys.stdout.flush()


def _header(
    lines: Iterator[tuple[int, str]], layout_of: Callable[[list[str]], inputs.Layout]
) -> tuple[list[str], str, inputs.Layout]:
    """The first line that names the model's columns. A stream cannot be read ahead to tell a title from a header."""
    widest, fault = 0, InputError(f"{SOURCE} has no header row to name its columns")
    for _, line in lines:
        separator = find_separator([line])
        header = _cells(line, separator)
        filled = [cell.strip() for cell in header if cell.strip()]
        try:
            if filled:
                return header, separator, layout_of(header)
        except InputError as error:
            if 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in filled) > len(filled):
                break  # the data has begun
            widest, fault = (len(filled), error) if len(filled) > widest else (widest, fault)
    raise fault


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator))
    except csv.Error as error:
        raise InputError(f"{SOURCE} is not a table ({error})") from None
