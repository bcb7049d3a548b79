"""What a model of a plain series can do besides filtering: backtests, future paths and components."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.arguments import as_count
from kbfilter.data.clock import Ticks
from kbfilter.data.fitted import Fitted
from kbfilter.embeddings.belief import Rows
from kbfilter.evaluation.backtest import Stretch, backtest
from kbfilter.filters.ensemble import Progress
from kbfilter.filters.protocol import PathFinder
from kbfilter.filters.series.blend import follows_series, structural_part
from kbfilter.filters.series.structural import StructuralFilter
from kbfilter.tracker import Prepared

LEAST_HISTORY = 12  # rows, or two seasons if that is more, but no more than half of the run


def is_series(fitted: Fitted) -> bool:
    """Whether it was fitted with no true states."""
    return follows_series(fitted.ensemble.lead)


def evaluate_series(fitted: Fitted, runs: Sequence[Prepared], steps: int, start: Any) -> xr.Dataset:
    """Forecasts of `steps` rows, from origins such that the first row forecast is at the time `start` or later."""
    if not is_series(fitted):
        raise InputError("evaluate needs the true states, unless the model was fitted on a plain series")
    require_within("forecast steps", as_count(steps, "steps"))
    schema, period, stretches = fitted.schema, _main_period(fitted), []
    for rows, ticks, times in map(_without_events, runs):
        first = min(max(LEAST_HISTORY, 2 * period), len(times) // 2) if start is None else _position(times, start)
        restarts = np.r_[np.flatnonzero(np.isinf(rows.elapsed)), len(rows)]
        room = restarts[restarts.searchsorted(ticks.shown, "right")] - ticks.shown - 1
        origins = np.flatnonzero((room >= steps) & (np.arange(len(times)) >= first - 1))
        values = schema.states.space.standardise(schema.observations.space.restore(rows.observations))
        labels = times[origins].to_numpy("M8[us]" if times.dtype.kind == "M" else None)
        stretches += [Stretch(rows, values, ticks.shown[origins], labels)] * bool(len(origins))
    return backtest(fitted.ensemble, stretches, steps, period, schema.states.columns.names)


def _without_events(run: Prepared) -> Prepared:
    """An event's row is no step of a forecast."""
    rows, ticks, times = run
    if ticks.events is None:
        return run
    kept = np.delete(np.arange(len(rows)), ticks.shown[ticks.events])
    elapsed = np.r_[np.inf, rows.elapsed[kept[1:]]]
    shown = kept.searchsorted(ticks.shown[~ticks.events])
    return replace(rows[kept], elapsed=elapsed), Ticks(elapsed, shown), times[~ticks.events]


def future_paths(fitted: Fitted, progress: Progress, rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """(row, path, channel) in the series' units, for the empty `rows` that follow a run."""
    lead, space = fitted.ensemble.lead, fitted.ensemble.space
    if not (is_series(fitted) and isinstance(lead, PathFinder)):
        raise InputError("future paths need a model that was fitted on a plain series")
    require_within("numbers in one result", count * space.size * len(rows))
    return space.restore_within(lead.sample_paths(progress.states[0], rows, count, rng)[:, rng.permutation(count)])


def component_names(fitted: Fitted) -> list[str]:
    """Where there are several seasons, each is named by its period after their sum."""
    periods = _structural(fitted).periods
    seasons = [f"season {period:g}" for period in periods if len(periods) > 1]
    return [
        "level",
        "trend",
        "season",
        *seasons,
        *["controls"] * bool(len(fitted.schema.controls.columns)),
        "cycle",
        "noise",
    ]


def components(fitted: Fitted, rows: Rows) -> Array:
    """(row, component, channel) in the series' units."""
    structural = _structural(fitted)
    space, parts = structural.space, structural.components(rows)
    parts["season"] = sum((part for name, part in parts.items() if name.startswith("season")), 0 * parts["level"])
    parts["noise"] = structural.readings(rows) - sum(parts[name] for name in ("level", "season", "controls", "cycle"))
    parts["level"] += space.centre / space.scale
    return np.asarray(np.stack([parts[name] for name in component_names(fitted)], 1) * space.scale)


def _structural(fitted: Fitted) -> StructuralFilter:
    if (found := structural_part(fitted.ensemble.lead)) is None:
        raise InputError("components need a model that this version fitted on a plain series with no angles")
    return found


def _main_period(fitted: Fitted) -> int:
    """The season with the strongest harmonic, or else the calendar's shortest."""
    structural = structural_part(fitted.ensemble.lead)
    found = [channel.periods[0] for channel in structural.channels if len(channel.periods)] if structural else []
    return round([*found, *fitted.schema.clock.seasons, 1][0])


def _position(times: "pd.Index[Any]", start: Any) -> int:
    try:
        return int(times.slice_locs(float(start) if times.dtype.kind in "iuf" else start)[0])
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"start must be a time like those of the rows, not {start!r}") from error
