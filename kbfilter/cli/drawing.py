"""`kbfilter plot`: pick a run, some states and a range of time from a stored result, and draw them."""

import re
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.cli import inputs, roles
from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.arguments import as_path
from kbfilter.data.columns import Columns, find_name, some_of
from kbfilter.data.frame import BOUNDS, Frame
from kbfilter.embeddings.space import Space
from kbfilter.io import files
from kbfilter.io.results import DIAGNOSTICS
from kbfilter.io.tables.reading import open_sheet
from kbfilter.io.tables.sheet import Notation
from kbfilter.posterior.eager import Posterior

PICTURES = (".png", ".svg", ".pdf")


def draw_result(options: Namespace) -> None:
    from kbfilter.plots.pages import figure_of

    out = options.out or options.result.with_suffix(".png")
    inputs.require_output(out, PICTURES, options.result, options.truth)
    result: Posterior | xr.Dataset
    if options.result.suffix.lower() == ".csv":
        result, label = read_summary(options.result, options.run)
        names = tuple(result["state"].values.tolist())
        columns = replace(Columns.numbered(len(names), "states"), names=names, is_named=True)
        frame = Frame({"time": result.get_index("time")}, columns)
        space = Space.around(result["state_mean"].to_numpy())
        notation = Notation(labels=("sequence",))
    else:
        result, label = _read_posterior(options.result, options.run)
        frame, space = result.frame, result.space
        notation = inputs.truth_notation(result)
    rows = _between(frame.axes["time"], options.start, options.end)
    truth = _read_truth(options.truth, notation, frame, space, label)[rows] if options.truth else None
    figure = figure_of(result.isel(time=rows), options.kind, truth, _positions(options.state, frame.columns.names))
    with files.replacing(out) as fresh:
        figure.savefig(fresh)
    print(f"Wrote {out}")


def _read_posterior(path: Path, wanted: str | None) -> tuple[Posterior, Any]:
    """One run, and its label."""
    posterior: Posterior = inputs.load_as(path, Posterior)
    means, label = posterior.mean(), None
    for name in (name for name in ("track", "sequence") if name in means.coords and means[name].ndim):
        label = _chosen(means[name].to_numpy().tolist(), wanted, path, name)
        posterior = posterior.sel(**{name: label})
    return posterior, label


def read_summary(path: Path, wanted: str | None) -> tuple[xr.Dataset, Any]:
    """One run of a result that was saved as CSV, with the variables that a summary has; and its label."""
    sheet = open_sheet(path, Notation(labels=("track", "sequence")))
    patterns = {"mean": "mean_{}", "map": "map_{}"} | {end: f"box_{{}}_{end}" for end in BOUNDS}
    states = [name.removeprefix("mean_") for name in sheet.names if name.startswith("mean_")]
    parts = {part: {state: pattern.format(state) for state in states} for part, pattern in patterns.items()}
    if not states or any(name not in sheet.names for names in parts.values() for name in names.values()):
        raise InputError(f"{path} is not a kbfilter result, which has columns such as mean_x, map_x and box_x_lower")
    parts["diagnostics"] = {name: name for name in DIAGNOSTICS if name in sheet.names}
    marker = roles.special(sheet, None, "track", "sequence")
    runs = {run.label: run.frames for run in roles.split(sheet, parts, roles.special(sheet, None, "time"), marker)}
    label = _chosen(runs, wanted, path, marker or "sequence")
    frames = runs[label]
    summary = xr.Dataset(
        {
            "state_mean": (("time", "state"), frames["mean"]),
            "state_map": (("time", "state"), frames["map"]),
            "state_box": (("time", "state", "ci_bound"), np.stack([frames[end] for end in BOUNDS], -1)),
            **{name: ("time", values.to_numpy()) for name, values in frames.get("diagnostics", {}).items()},
        },
        {"time": frames["mean"].index.rename("time"), "state": states, "ci_bound": list(BOUNDS)},
    )
    if not np.isfinite(summary["state_mean"] + summary["state_box"]).all():
        raise InputError(f"{path} has rows with no mean or no box")
    return summary, label


def _chosen(labels: Collection[Any], wanted: str | None, path: Path, kind: str) -> Any:
    """The first label, unless another is `wanted`."""
    spelled = {str(label): label for label in labels}
    if wanted is not None and wanted not in spelled:
        raise InputError(f"{path} has no {kind} {wanted!r}; it has {', '.join(list(spelled)[:12])}")
    return spelled[wanted or next(iter(spelled))]


def _read_truth(path: Path, notation: Notation, frame: Frame, space: Space, label: Any) -> Array:
    """(time, state) at the result's own times."""
    sheet, states = open_sheet(path, notation), frame.columns.names
    names = dict(zip(states, roles.match(sheet, states), strict=True))
    time, sequence = (roles.special(sheet, None, name) for name in ("time", "sequence"))
    time = time or (roles.date_column(sheet, sequence) if frame.axes["time"].dtype.kind == "M" else None)
    runs = roles.split(sheet, {"states": names}, time, sequence, frame.columns.texts)
    return as_path(next((run for run in runs if str(run.label) == str(label)), runs[0]).frames["states"], frame, space)


def _positions(entries: Sequence[str] | None, names: tuple[str, ...]) -> list[int]:
    positions = []
    for entry in entries or ():
        for name in [entry] if entry in names else entry.split(","):
            if (position := find_name(name.strip(), names)) is None:
                raise InputError(f"the result has no state {name!r}; it has {some_of(names)}")
            positions.append(position)
    return positions


def _between(times: "pd.Index[Any]", start: str | None, end: str | None) -> Array:
    """The rows from `start` to `end`, with both included. A date alone takes in the whole day."""
    rows = np.arange(len(times))
    if start is None and end is None:
        return rows
    if times.dtype.kind == "M":
        advice = f"--start and --end take dates such as {times[0].isoformat()}"
        if not all(re.match(r"\d{4}(-|$)", text) for text in (start, end) if text):
            raise InputError(advice)
        try:
            rows = rows[times.slice_indexer(start, end)]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(advice) from error
    else:
        numbers = pd.TimedeltaIndex(times).total_seconds() if times.dtype.kind == "m" else times
        first = -np.inf if start is None else inputs.number(start, "--start")
        last = np.inf if end is None else inputs.number(end, "--end")
        rows = rows[(numbers >= first) & (numbers <= last)]
    if not len(rows):
        raise InputError(f"no row is between --start and --end; the result runs from {times[0]} to {times[-1]}")
    return rows
