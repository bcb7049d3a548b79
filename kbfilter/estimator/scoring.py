"""Score a model on runs whose true states are known, once or fold by fold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.errors import InputError, OneClassError
from kbfilter.core.threads import one_thread
from kbfilter.data.arguments import as_count
from kbfilter.data.columns import Columns, with_every_column
from kbfilter.data.sequences import Run
from kbfilter.data.stretches import with_worst_stretches
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.mixture import chain
from kbfilter.estimator.running import Runner
from kbfilter.evaluation.report import METRICS, report
from kbfilter.evaluation.verdict import verdict
from kbfilter.filters.baselines import training_marginal
from kbfilter.filters.known import expected_readings, given_only
from kbfilter.recovery.density import Density
from kbfilter.recovery.series import Series

PROBED = 10  # rows of a stretch whose readings are compared with the truth


def evaluate(runner: Runner, runs: Sequence[Run], smooth: bool) -> xr.Dataset:
    fitted, states = runner.fitted, runner.fitted.schema.states
    truth, runs = np.concatenate([fitted.schema.truth(run) for run in runs]), [run.without_truth() for run in runs]
    outcomes = runner.smoothed(runs, None) if smooth else [outcome for _, outcome in runner.filtered(runs)]
    baseline = fitted.baseline.smooth if smooth else fitted.baseline.filter
    decoded = runner.each(runs, lambda rows, shown: (baseline(rows, runner.prior)[shown], rows[shown]))
    seen = [found for found, _ in decoded]
    mixtures = {
        "kbfilter": chain([part.mixture for series, _ in outcomes for part in series.parts]),
        "kalman decoder": chain([mixture for mixture, _ in seen]),
        "training marginal": training_marginal(fitted.ensemble.region.states)[np.zeros(len(truth), int)],
    }
    counts = [len(times) for _, times in outcomes]
    numbers, firsts = np.repeat(np.arange(len(runs)), counts), np.cumsum([0, *counts])
    labels = [0 if run.label is None else run.label for run in runs]
    times = np.concatenate([times.to_numpy("M8[us]" if times.dtype.kind == "M" else None) for _, times in outcomes])

    def surprise(rows: Array) -> Array:
        return _surprise(runner, seen[numbers[rows[0]]][1][rows - firsts[numbers[rows[0]]]], truth[rows])

    with one_thread():
        densities = {name: Density(mixture, states.space) for name, mixture in mixtures.items()}
        scores = report(densities, truth, numbers, labels, times, states.columns.names, states.columns.units)
        scores = with_worst_stretches(scores, surprise, fitted.schema.observations.columns.names)
    return scores.assign_attrs(verdict=verdict(scores))


def _surprise(runner: Runner, rows: Rows, truth: Array) -> Array:
    """(channel,) the root mean square of the readings' errors about what the true states call for, in their spreads."""
    fitted, readings = runner.fitted, runner.fitted.schema.observations.space
    ensemble, read = fitted.ensemble, np.flatnonzero(np.isfinite(rows.observations).any(1))
    squares = np.full((PROBED, readings.size), np.nan)
    probed = read[evenly(len(read), PROBED)] if fitted.expects_readings and len(read) else ()
    for own, t in zip(squares, probed, strict=False):
        state = given_only(truth[t], ensemble.region.states, ensemble.space)
        centre, variance = expected_readings(fitted.sensing, state, rows[t : t + 1], readings.angles)
        own[:] = readings.difference(rows.observations[t], centre) ** 2 / variance.clip(1e-12)
    return np.asarray(np.sqrt(np.ma.masked_invalid(squares).mean(0).filled(np.nan)))


def mean_log_density(runner: Runner, runs: Sequence[Run]) -> float:
    schema, outcomes = runner.fitted.schema, runner.filtered([run.without_truth() for run in runs])
    truth = np.concatenate([schema.truth(run) for run in runs])
    if not len(known := np.flatnonzero(np.isfinite(truth).all(1))):
        raise InputError("there is no row with a whole state to score")
    with one_thread():
        density = Series([part for _, (series, _) in outcomes for part in series.parts], schema.states.space).density
        return float(density[known].log_density(truth[known, None]).mean() - density.space.log_volume)


def cross_validate(
    fit: Callable[[Sequence[Run]], Runner], runs: Sequence[Run], folds: int, by: str | None, smooth: bool
) -> xr.Dataset:
    folds, by = as_count(folds, "folds", 2), by or ("run" if len(runs) >= folds else "time")
    if by not in ("run", "time"):
        raise InputError(f"by must be 'run' or 'time', not {by!r}")
    if by == "run" and len(runs) < 2:
        raise InputError("cross-validating by run needs two or more runs; use by='time'")
    runs = with_every_column(runs)
    splits = _by_run(runs, min(folds, len(runs))) if by == "run" else _by_time(runs, folds)
    reports = {}
    counts: list[float] = []
    for fold, (training, held) in enumerate(splits):
        try:
            runner = fit(training)
        except OneClassError:
            counts.append(np.nan)
            continue
        scorable, left_out = _without_new_classes(held, runner.fitted.schema.states.columns)
        counts.append(left_out)
        if left_out and not any(np.isfinite(runner.fitted.schema.truth(run)).all(1).any() for run in scorable):
            continue
        scores = evaluate(runner, scorable, smooth)
        kept = scores[[*METRICS, "scores", "state_scores", "level_coverage"]].drop_attrs(deep=False)
        reports[fold] = kept.assign(rows=scores.sizes["row"])
    if not reports:
        raise InputError("no fold can be scored: for each, the others hold only one class, or none of its classes")
    joined = xr.concat(list(reports.values()), pd.Index(list(reports), name="fold"), coords="minimal")
    joined = joined.reindex(fold=range(len(counts)), fill_value={"rows": 0})
    return joined.assign(new_class_rows=("fold", counts)).assign_attrs(by=by)


def _without_new_classes(runs: Sequence[Run], states: Columns) -> tuple[list[Run], int]:
    """The runs with no truth where its class was not in training, and how many such rows there were.

    A model gives that class no mass, so one such row would make the NLL infinite. Its readings are still filtered.
    """
    kept = []
    count = 0
    for run in runs:
        table = run.tables["states"]
        is_new = states.has_new_class(table)
        kept.append(replace(run, tables=run.tables | {"states": table.blanked(is_new)}))
        count += int(is_new.sum())
    return kept, count


def _by_run(runs: Sequence[Run], folds: int) -> Iterator[tuple[list[Run], list[Run]]]:
    for first, end in pairwise(fold * len(runs) // folds for fold in range(folds + 1)):
        yield [*runs[:first], *runs[end:]], list(runs[first:end])


def _by_time(runs: Sequence[Run], folds: int) -> Iterator[tuple[list[Run], list[Run]]]:
    """The rows before and after a block are separate runs."""
    for fold in range(folds):
        cuts = [(run, len(run) * fold // folds, len(run) * (fold + 1) // folds) for run in runs]
        training = [run.take(rows) for run, first, end in cuts for rows in (slice(first), slice(end, None))]
        held = [replace(run.take(slice(first, end)), label=k) for k, (run, first, end) in enumerate(cuts)]
        yield list(filter(len, training)), list(filter(len, held))
