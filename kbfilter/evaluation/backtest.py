"""Score a series' forecasts from rolling origins, beside the naive and the seasonal naive forecast.

From each origin, the filter has seen only the rows up to it. The naive forecasts repeat the last value, or the last
one at the same point of the season, with the normal errors of a random walk. MASE is the mean absolute error over that
of the seasonal naive forecast one step ahead, on the rows before the first one forecast (Hyndman and Koehler 2006).
CRPS is in the series' units.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from kbfilter.core.arrays import Array, blocks, evenly
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.forecasting import forecast_states
from kbfilter.recovery.series import Series

ESTIMATORS = ("kbfilter", "naive", "seasonal naive")
METRICS = ("rmse", "mase", "crps", "coverage")
MOST_ORIGINS, MOST_ROWS = 200, 20_000  # forecast in all
DRAWS = 256
LEVEL = 0.9


class Stretch(NamedTuple):
    """One run to test on."""

    rows: Rows
    values: Array  # (row, channel) in the states' standard units
    origins: Array  # the rows that a forecast may set off from
    times: Array  # (origin,) their labels


def backtest(
    ensemble: Ensemble, stretches: Sequence[Stretch], steps: int, period: int, names: Sequence[str]
) -> xr.Dataset:
    """`period` is the season of the seasonal naive forecast, in rows."""
    total = sum(len(stretch.origins) for stretch in stretches)
    if not total:
        raise InputError(f"no row has enough history before it and {steps} more after it; try fewer steps")
    kept = evenly(total, int(np.clip(MOST_ROWS // steps, 1, MOST_ORIGINS)))
    scores: list[Array] = []
    times, first = [], 0
    for stretch in stretches:
        own = kept[(first <= kept) & (kept < first + len(stretch.origins))] - first
        first += len(stretch.origins)
        scores += _scores(ensemble, stretch, stretch.origins[own], steps, period)
        times.append(stretch.times[own])
    dims = ("origin", "estimator", "part", "horizon", "state")
    error, scaled, crps, covered = xr.DataArray(np.array(scores), dims=dims).transpose("part", ...)
    if error.isnull().all():
        raise InputError("there is no value to score the forecasts against")

    def summary(*over: str) -> xr.DataArray:
        rmse = (error**2).mean(over).sum("state", min_count=1) ** 0.5
        parts = [rmse, *(part.mean([*over, "state"]) for part in (abs(scaled), crps, covered))]
        table: xr.DataArray = xr.concat(parts, pd.Index(METRICS, name="metric"))
        return table.transpose(..., "metric")

    overall = summary("origin", "horizon")
    variables = {
        **dict(zip(METRICS, overall.values[0], strict=True)),
        "scores": overall,
        "horizon_scores": summary("origin"),
        "error": error.isel(estimator=0),
    }
    coords = {"estimator": list(ESTIMATORS), "horizon": np.arange(1, steps + 1), "state": list(names)}
    return xr.Dataset(variables, coords | {"time": ("origin", np.concatenate(times))}, {"season": period})


def _scores(ensemble: Ensemble, stretch: Stretch, origins: Array, steps: int, period: int) -> Iterator[Array]:
    """For each origin, (estimator, part, step, channel); see `_parts`."""
    space, rows, values = ensemble.space, stretch.rows, stretch.values
    changes = {lag: np.ma.masked_invalid(space.difference(values[lag:], values[:-lag])) for lag in {1, period}}
    unit = _naive_error(changes[period], stretch.origins[0] + 1 - period)
    unit = np.where(np.isnan(unit), _naive_error(changes[1], stretch.origins[0]), unit)
    progress, normals = ensemble.start(), ndtri((np.arange(DRAWS) + 0.5) / DRAWS)[:, None]
    for first, end in pairwise([0, *(origins + 1)]):
        for chunk in blocks(end - first, 1, 1024):
            progress = ensemble.run(progress, rows[first:end][chunk])[1]
        ahead, truth = rows[end : end + steps], values[end : end + steps]
        unseen = replace(ahead, observations=np.full(ahead.observations.shape, np.nan))
        forecast = Series(forecast_states(ensemble, progress, unseen), space)
        naive, seasonal = (_repeated(values[:end], changes[lag], lag, steps) for lag in (1, period))
        seasonal = np.where(np.isnan(seasonal).any(0), naive, seasonal)  # with less than a season of history
        found = [(forecast.mean(), forecast.density.quadrature(DRAWS))]
        found += [(means, means[:, None] + spreads[:, None] * normals) for means, spreads in (naive, seasonal)]
        yield np.array([_parts(space, means, draws, truth, unit) for means, draws in found])


def _naive_error(changes: "np.ma.MaskedArray", count: int) -> Array:
    """(channel,) the mean size of the first `count` changes; NaN where there is none."""
    return np.asarray(abs(changes[:count]).mean(0).filled(np.nan) if count > 0 else np.full(changes.shape[1], np.nan))


def _repeated(past: Array, changes: "np.ma.MaskedArray", lag: int, steps: int) -> Array:
    """The mean and the spread (2, step, channel) of a walk that adds one of its past `changes` every `lag` rows."""
    padded = np.concatenate([np.full((lag - len(past) % lag, past.shape[1]), np.nan), past])
    cycles = padded.reshape(-1, lag, past.shape[1])[::-1]
    ages = np.isfinite(cycles).argmax(0)  # how many cycles back each point of the season was last seen
    laps, phases = np.divmod(np.arange(steps), lag)
    variance = (changes[: len(past) - lag] ** 2).mean(0).filled(np.nan) if len(past) > lag else np.nan
    means = np.take_along_axis(cycles, ages[None], 0)[0, phases]
    return np.array([means, np.sqrt(variance * (1 + laps[:, None] + ages[phases]))])


def _parts(space: Space, means: Array, draws: Array, truth: Array, unit: Array) -> Array:
    """The error, the same over the `unit`, the CRPS, and whether the interval held. NaN where there is no truth."""
    errors, gaps = space.difference(means, truth), np.sort(space.difference(draws, truth[:, None]), 1)
    levels = (np.arange(DRAWS)[:, None] + 0.5) / DRAWS
    crps = 2 * (gaps * ((gaps > 0) - levels)).mean(1)  # twice the mean quantile loss
    low, high = np.quantile(gaps, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], 1, method="hazen")
    covered = np.where(np.isnan(low), np.nan, (low <= 0) & (high >= 0))
    return np.array([errors * space.scale, errors / np.where(unit > 0, unit, np.nan), crps * space.scale, covered])
