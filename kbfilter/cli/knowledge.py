"""What a user may give beside the main tables: a prior, known states, and the times that results are wanted at."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from kbfilter.cli import inputs, roles
from kbfilter.cli.roles import TableRun
from kbfilter.core.errors import InputError
from kbfilter.data.fitted import Fitted
from kbfilter.io.tables.sheet import Sheet
from kbfilter.io.tables.tags import rows_of
from kbfilter.io.tables.times import read_times
from kbfilter.posterior.eager import Posterior


def files(options: Namespace) -> list[Path | None]:
    """Every table that the command reads."""
    return [*inputs.tables(options), options.known, getattr(options, "at", None), *map(Path, options.prior)]


def prior(options: Namespace, fitted: Fitted) -> Any:
    """As `filter` takes it."""
    if len(options.prior) == 1 and "=" not in (path := Path(options.prior[0])).name:
        if path.suffix.lower() in (".nc", ".zarr"):
            return inputs.load_as(path, Posterior)
        sheet = inputs.open_beside(path, options, fitted)
        return _runs_of(sheet, "states", fitted, None, None)[0].frames["states"]
    return dict(_law(entry, fitted) for entry in options.prior) or None


def _law(entry: str, fitted: Fitted) -> tuple[str, Any]:
    from scipy.stats import norm  # slow to import

    columns, (name, _, value) = fitted.schema.states.columns, entry.rpartition("=")
    if not name:
        raise InputError(f"--prior takes COLUMN=VALUE, COLUMN=VALUE:SD or one file, not {entry!r}")
    if columns.is_text(column := columns.position(name, "--prior")):
        return columns.names[column], value
    mean, *spread = (inputs.number(part, "--prior") for part in value.split(":", 1))
    if spread and not spread[0] >= 0:
        raise InputError(f"--prior needs a standard deviation from 0, not {spread[0]}")
    return columns.names[column], norm(mean, *spread) if any(spread) else mean


def attached(runs: Sequence[TableRun], options: Namespace, fitted: Fitted) -> list[TableRun]:
    """The runs, each with its own rows of the tables `--known` and `--at`."""
    for role, path in (("known_states", getattr(options, "known", None)), ("at", getattr(options, "at", None))):
        if path is None:
            continue
        sheet = inputs.open_beside(path, options, fitted)
        time, sequence = inputs.labels_of(sheet, options, fitted)
        if time is None and role == "at":
            raise InputError(f"{path} has no time column")
        if role == "known_states" and sequence is None and len(runs) > 1:
            raise InputError(f"{path} needs a sequence column, as there are several runs")
        found = {run.label: run.frames[role] for run in _runs_of(sheet, role, fitted, time, sequence)}
        nothing = next(iter(found.values()))[:0]
        frames = [found.get(run.label, found.get(None, nothing)) for run in runs]
        runs = [
            replace(run, frames=run.frames | {role: frame if role == "at" else {str(path): frame}})
            for run, frame in zip(runs, frames, strict=True)
        ]
    return list(runs)


def _runs_of(sheet: Sheet, role: str, fitted: Fitted, time: str | None, sequence: str | None) -> list[TableRun]:
    columns = fitted.schema.states.columns
    if role == "at":
        runs = roles.split(sheet, {}, time, sequence)
        times = read_times(sheet, str(time), sheet.labels(sequence) if sequence else None)
        own = [times if sequence is None else times[sheet.labels(sequence) == run.label] for run in runs]
        frames = (pd.DataFrame(index=pd.Index(part, name="time")) for part in own)
        return [TableRun(run.label, {role: frame}) for run, frame in zip(runs, frames, strict=True)]
    names = {name: found[0] for name in columns.names if (found := roles.match(sheet, [name], required=False))}
    if not names:
        raise InputError(f"{sheet.source} has none of the states {', '.join(columns.names[:8])}")
    return roles.split(rows_of(sheet, names.values()), {role: names}, time, sequence, columns.texts)
