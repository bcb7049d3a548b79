"""Filter rows from standard input, and write each estimate as its row arrives."""

import csv
import sys
from argparse import Namespace
from collections.abc import Hashable

import pandas as pd

from kbfilter.cli import inputs
from kbfilter.cli.pieces import Job
from kbfilter.core.errors import InputError
from kbfilter.storage.flat import flat_table
from kbfilter.tables.sheet import Notation
from kbfilter.tables.text import find_separator, named
from kbfilter.tracker import Tracker

SOURCE = "standard input"


def follow(job: Job, options: Namespace) -> None:
    """The first line that is not blank is the header."""
    lines = ((number, line) for number, line in enumerate(sys.stdin, 1) if line.strip())
    _, first = next(lines, (0, ""))
    if not first:
        raise InputError(f"{SOURCE} is empty")
    separator, fitted = find_separator([first]), job.model.fitted
    header = next(csv.reader([first.removeprefix("\ufeff")], delimiter=separator))
    notation = Notation(options.decimal, options.date_format)
    trackers: dict[Hashable, Tracker] = {}
    for number, line in lines:
        cells = next(csv.reader([line], delimiter=separator))
        cells += [""] * (len(header) - len(cells))
        row = pd.DataFrame(
            [[cell or ("nan" if k < len(header) else None) for k, cell in enumerate(cells)]], index=[number]
        )
        sheet = named(row, header, SOURCE, notation)
        (run,) = inputs.model_runs(sheet, options, fitted.schema, fitted.settings, ("observations", "controls"))
        is_first = not trackers
        if run.label not in trackers:
            trackers[run.label] = job.model.start()
        flat_table(job.stored(trackers[run.label].extend(**run.frames), run)).to_csv(
            sys.stdout, header=is_first, index=False
        )
        sys.stdout.flush()
