"""Bring the truth onto another clock, and training runs from several clocks onto one grid of whole steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.clock import Clock
from kbfilter.data.columns import Columns
from kbfilter.data.sequences import Run, Table
from kbfilter.data.splitting import held
from kbfilter.data.times import labels_at, offsets
from kbfilter.embeddings.space import TURN, Space

BRIDGED = 2.5  # usual gaps, beyond which nothing is interpolated
SPARSE = 4.5  # a truth whose usual gap spans more results than this is scored only beside its own times


def interpolated(values: Array, times: Array, wanted: Array, periods: Array, is_discrete: Array) -> Array:
    """`values` (row, column) at the `wanted` times: angles the short way round, and classes from the nearest row.

    It is NaN outside the rows and within a long gap.
    """
    is_whole = np.isfinite(values).all(1)
    values, times = values[is_whole], times[is_whole]
    if not len(times):
        return np.full((len(wanted), len(periods)), np.nan)
    usual = np.median(np.diff(times)) if len(times) > 1 else 0.0
    before, after, nearest = _neighbours(times, wanted)
    lines = np.column_stack([np.interp(wanted, times, line) for line in _unwrapped(values, periods).T])
    is_on_row = abs(times[nearest] - wanted) <= 1e-6 * usual
    is_between = (times[before] < wanted) & (wanted < times[after]) & (times[after] - times[before] <= BRIDGED * usual)
    lines = np.where(is_discrete | is_on_row[:, None], values[nearest], _on_turn_of(values, lines, periods))
    return np.where((is_on_row | is_between)[:, None], lines, np.nan)


def path_at(values: Array, times: "pd.Index[Any]", wanted: "pd.Index[Any]", space: Space) -> Array:
    """As `interpolated`, for states in the user's units and their time labels."""
    periods = np.where(space.angles, TURN * space.scale, np.nan)
    return interpolated(values, offsets(times, wanted), offsets(wanted, wanted), periods, space.is_discrete)


def is_scored(times: "pd.Index[Any]", wanted: "pd.Index[Any]") -> Array:
    """(wanted,) which results can be judged by a truth that was logged at `times`.

    Far between the times of a sparse truth, a score would measure the interpolation's error and not the filter's.
    """
    if min(len(times), len(wanted)) < 2:
        return np.ones(len(wanted), bool)
    logged = offsets(times, wanted)
    results = offsets(wanted, wanted)
    if np.median(np.diff(logged)) <= SPARSE * np.median(np.diff(results)):
        return np.ones(len(wanted), bool)
    *_, nearest = _neighbours(results, logged)
    return np.isin(np.arange(len(results)), nearest)


def _neighbours(times: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """The positions in `times` before, at or after, and nearest to each `wanted` time."""
    after = times.searchsorted(wanted).clip(max=len(times) - 1)
    before = (after - 1).clip(0)
    nearest = np.where(wanted - times[before] < times[after] - wanted, before, after)
    return before, after, nearest


def on_one_grid(runs: Sequence[Run], columns: Mapping[str, Columns], periods: Mapping[str, Array]) -> list[Run]:
    """Motion is learned on whole steps. The truth is interpolated, controls are averaged over each step, and a reading
    goes to the nearest step, which is its own time if its sensor keeps a steady rate."""
    if not (merged := [run for run in runs if run.clocks]):
        return list(runs)
    step, base = _grid_of(max(merged, key=len))
    return [_resampled(run, step, base, columns, periods) if run.clocks else run for run in runs]


def _grid_of(run: Run) -> tuple[float, int | None]:
    """The step, and which table's stamps lie on the grid, if any keeps a steady rate.

    A step is no shorter than the truth's gaps, nor than the controls' or else the quickest sensor's.
    """
    assert run.times is not None
    times = offsets(run.times, run.times)
    clocks = {
        k: Clock.of_gaps("numbers", np.diff(times[mask])) for k, (_, mask) in enumerate(run.clocks) if mask.sum() > 2
    }
    roles = {k: run.clocks[k][0] for k in clocks}
    quickest = {role: min(clocks[k].step for k in clocks if roles[k] == role) for role in roles.values()}
    if "states" not in quickest and len(quickest) < 2:
        raise InputError("tables on their own clocks need at least three rows each")
    wanted = max(quickest.get("states", 0), quickest.get("controls", quickest.get("observations", 0)))
    order = ("observations", "controls", "states")
    for k in sorted(clocks, key=lambda k: (order.index(roles[k]), clocks[k].step)):
        if not clocks[k].uneven and clocks[k].step > 0.75 * wanted:
            return clocks[k].step / round(clocks[k].step / wanted), k
    return wanted, None


def _resampled(
    run: Run, step: float, base: int | None, columns: Mapping[str, Columns], periods: Mapping[str, Array]
) -> Run:
    assert run.times is not None
    times, values = offsets(run.times, run.times), {role: own.read(run) for role, own in columns.items()}
    stamps = times[run.clocks[base][1]] if base is not None and run.clocks[base][1].any() else times[:1]
    require_within("training rows", times[-1] / step)
    # Through the stamps, and on at the same pace before and after them.
    counts = np.r_[0, np.cumsum((np.diff(stamps) / step).round().clip(1))]
    numbers = np.arange(-int(stamps[0] / step + 1e-6), counts[-1] + (times[-1] - stamps[-1]) / step + 1e-6)
    grid = np.interp(numbers, counts, stamps) + step * (numbers - numbers.clip(0, counts[-1]))
    is_discrete = np.array([len(columns["states"].codes(j)) > 0 for j in range(len(columns["states"]))])
    found = {
        "states": interpolated(values["states"], times, grid, periods["states"], is_discrete),
        "observations": _nearest(values["observations"], times, grid, step),
        "controls": _averaged(values["controls"], times, grid, step, periods["controls"]),
    }
    if all(role != "states" for role, _ in run.clocks):  # they were a series' own readings
        found["states"] = found["observations"]
    tables = {role: Table(found[role], columns[role].names) for role in run.tables}
    return Run(tables, labels_at(grid, run.times), run.label)


def _nearest(readings: Array, times: Array, grid: Array, step: float) -> Array:
    placed = np.full((len(grid), readings.shape[1]), np.nan)
    ticks = ((grid[1:] + grid[:-1]) / 2).searchsorted(times)
    misses = abs(times - grid[ticks])
    order = np.argsort(misses, kind="stable")
    for column, own in zip(readings.T, placed.T, strict=True):
        rows = order[np.isfinite(column[order]) & (misses[order] < 0.75 * step)]
        filled, closest = np.unique(ticks[rows], return_index=True)
        own[filled] = column[rows[closest]]
    return placed


def _averaged(controls: Array, times: Array, grid: Array, step: float, periods: Array) -> Array:
    """Each control's mean over the step that ends at each tick, where it is known for most of that step."""
    lengths, averages = np.diff(times, prepend=times[0] - step), np.empty((len(grid), controls.shape[1]))
    lines, edges = _unwrapped(held(controls, lengths / step), periods), np.r_[grid[0] - step, grid]
    for line, own in zip(lines.T, averages.T, strict=True):
        totals = (np.r_[0, np.cumsum(part * lengths)] for part in (np.nan_to_num(line), np.isfinite(line)))
        area, known = (np.diff(np.interp(edges, np.r_[times[0] - step, times], total)) for total in totals)
        own[:] = np.where(known > step / 2, area / known.clip(step / 2), np.nan)
    return _on_turn_of(controls, averages, periods)


def _unwrapped(values: Array, periods: Array) -> Array:
    values = values.copy()
    for j in np.flatnonzero(np.isfinite(periods)):
        is_known = np.isfinite(values[:, j])
        values[is_known, j] = np.unwrap(values[is_known, j], period=periods[j])
    return values


def _on_turn_of(given: Array, values: Array, periods: Array) -> Array:
    """Angles from 0 to their period, or around zero if any of those `given` was negative."""
    low = -periods / 2 * (given < 0).any(0)
    return np.where(np.isfinite(periods), low + (values - low) % periods, values)
