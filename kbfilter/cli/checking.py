"""`kbfilter check`: a verdict on each run, and an exit status for scripts."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import xarray as xr

from kbfilter.cli.roles import TableRun
from kbfilter.core.errors import InputError
from kbfilter.estimator.model import KernelBayesFilter
from kbfilter.io import files

STALE = 1


def check_runs(model: KernelBayesFilter, runs: Sequence[TableRun], options: Namespace) -> int:
    """Returns the exit status."""
    checks = [_checked(model, run) for run in runs]
    if options.plot:
        from kbfilter.plots.pages import check_figure

        worst = max(checks, key=lambda found: (bool(found["is_stale"]), float(found["distance"].max())))
        with files.replacing(options.plot) as fresh:
            check_figure(worst).savefig(fresh)
    is_stale = any(found["is_stale"] for found in checks)
    if options.json:
        details = [_as_plain(run, found) for run, found in zip(runs, checks, strict=True)]
        print(json.dumps({"is_stale": is_stale, "runs": details}, indent=2))
    else:
        for run, found in zip(runs, checks, strict=True):
            print(_prefix(run) + found.attrs["verdict"])
    return STALE * is_stale


def _prefix(run: TableRun) -> str:
    return "" if run.label is None else f"sequence {run.label}: "


def _checked(model: KernelBayesFilter, run: TableRun) -> xr.Dataset:
    try:
        found: xr.Dataset = model.check(**run.frames)
    except InputError as error:
        raise InputError(f"{_prefix(run)}{error}") from error
    return found


def _as_plain(run: TableRun, found: xr.Dataset) -> dict[str, Any]:
    channels = found[["distance", "is_suspect", "symptom"]].to_dataframe()
    ends = found[["since", "until"]].expand_dims("row").to_dataframe()
    return {
        "sequence": None if run.label is None else str(run.label),
        "is_stale": bool(found["is_stale"]),
        **json.loads(ends.to_json(orient="records", date_format="iso"))[0],
        "verdict": found.attrs["verdict"],
        "channels": json.loads(channels.reset_index().to_json(orient="records")),
    }
