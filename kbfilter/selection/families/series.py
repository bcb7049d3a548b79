"""Fit a series with no true states: a structural filter, mixed with a nonlinear motion on its lags where that pays.

The search for that motion is costly, so it is made only if the series oscillates by itself, or if a quick
regression finds that the structural filter's surprises could have been foreseen.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from scipy.spatial.distance import cdist

from kbfilter.core.arrays import Array, evenly, scattered, solve_positive
from kbfilter.filters.calibrator import Calibrator
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.monitor import Monitor
from kbfilter.filters.points.particles import Particles
from kbfilter.filters.protocol import Filter
from kbfilter.filters.series.blend import Blend
from kbfilter.filters.series.structural import StructuralFilter
from kbfilter.models.examples import Examples
from kbfilter.selection.families.series_horizon import lag_share
from kbfilter.selection.families.series_lags import fit_lags
from kbfilter.selection.families.series_structure import StructuralFit, fit_structural
from kbfilter.selection.mixing import Candidate
from kbfilter.selection.settings import Settings
from kbfilter.selection.trials import Trials

LEAST_ROWS, MOST_ROWS = 60, 3000  # for the quick regression
QUICK_LAGS, BUMPS, RIDGES, FOLDS = (1, 2, 4), 48, (0.03, 3.0), 5
SWING = 0.25  # an autocorrelation that falls this far below 0 and then rises as far above marks an oscillation
LEAST_GAIN, LEAST_NATS = 0.025, 8.0  # that it must gain on each held-out row, and on all


def fit_series(trials: Trials, settings: Settings) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """Each candidate's score is its log density one step ahead."""
    examples, space = trials.examples, trials.examples.space
    if space.has_angles:  # which the structural filter does not know
        lags = fit_lags(examples, settings, trials.on_trial)
        member: Filter[Any] = lags.member
        candidates = [(lags.name, lags.score, 1.0)]
    else:
        trials.on_trial("structural")
        fit = fit_structural(examples, settings)
        examples = fit.trusted
        member, candidates = _blended(fit, settings, trials)
    rows = examples.rows[:MOST_ROWS]
    log_likelihood = member.run(member.start(None), rows)[0].log_likelihood
    monitor = Monitor.fit(log_likelihood, np.isfinite(rows.observations).sum(1))
    monitor = replace(monitor, limit=np.inf)  # a series follows its readings, so it is never lost
    log_scales = np.log(examples.observation_space.scale)
    record = tuple(Candidate(name, np.nan, space.log_volume - score, share) for name, score, share in candidates)
    return Ensemble(
        (member,), Calibrator.neutral(np.ones(1), space.size, monitor), space, trials.region, log_scales
    ), record


def _blended(
    fit: StructuralFit, settings: Settings, trials: Trials
) -> tuple[Filter[Any], list[tuple[str, float, float]]]:
    """The filter, and each candidate's name, score and share."""
    structural, score, examples = fit
    if not (_oscillates(structural, examples) or _is_foreseeable(structural, examples)):
        return structural, [(_name(structural), score, 1.0)]
    lags = fit_lags(examples, settings, trials.on_trial)
    share = lag_share(cast(Particles, lags.member.transition), lags.examples, structural)
    noise = [np.mean(channel.system.noise * channel.scales) for channel in structural.channels]
    denoises = np.log(2 * np.pi * np.array(noise)).sum() + len(noise) < -2 * lags.score  # as entropies
    member = Blend(structural, lags.member, share, bool(denoises)) if share else structural
    return member, [(_name(structural), score, round(1 - share, 6)), (lags.name, lags.score, share)]


def _name(structural: StructuralFilter) -> str:
    return ", ".join(["structural", *(f"season {period:g}" for period in structural.periods)])


def _oscillates(structural: StructuralFilter, examples: Examples) -> bool:
    """Whether a channel swings regularly with no season to drive it. Few linear systems keep that up."""
    values = examples.states[examples.known[-MOST_ROWS:]]
    if len(structural.periods) or len(values) < 2 * LEAST_ROWS:
        return False
    places = np.arange(len(values))
    values = values - np.vander(places, 2) @ np.polyfit(places, values, 1)
    correlations = np.array([(values[lag:] * values[:-lag]).sum(0) for lag in range(1, len(values) // 10)])
    correlations /= (values**2).sum(0) + 1e-12
    has_swung = np.minimum.accumulate(correlations) < -SWING
    return bool((has_swung & (correlations > SWING)).any())


def _is_foreseeable(structural: StructuralFilter, examples: Examples) -> bool:
    """Whether lines and bumps on the last few rows of any channel, and on the controls, predict some surprises."""
    rows = examples.rows[-MOST_ROWS:]
    surprises = np.transpose([one.surprises for one in structural.passes(structural.start(None), rows)[0]])
    values, runs = structural.readings(rows), np.isinf(rows.elapsed).cumsum()
    for lags in QUICK_LAGS:
        past = [np.roll(values, lag, 0) for lag in range(1, lags + 1)]
        inputs = np.c_[np.hstack([past[0], *np.diff(past, axis=0)]), rows.controls]
        is_usable = np.isfinite(np.c_[inputs, surprises]).all(1) & (np.roll(runs, lags) == runs)
        is_usable[:lags] = False
        if (count := is_usable.sum()) < LEAST_ROWS:
            return False
        gains = _held_out_gains(inputs[is_usable], surprises[is_usable].clip(-4, 4))
        if gains.max() > max(LEAST_GAIN, LEAST_NATS / count):
            return True
    return False


def _held_out_gains(inputs: Array, targets: Array) -> Array:
    """Nats a row (ridge, target) that ridge regression gains on a constant, over blocks of time."""
    inputs, targets = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-12), targets - targets.mean(0)
    distances = cdist(inputs, inputs[scattered(len(inputs), BUMPS)], "sqeuclidean") / inputs.shape[1]
    features = np.c_[np.ones(len(inputs)), inputs, np.exp(-distances)]
    gram, products = features.T @ features, features.T @ targets
    squares = np.zeros((len(RIDGES), targets.shape[1]))
    for held in np.split(np.arange(len(inputs)), evenly(len(inputs), FOLDS)[1:]):
        own = features[held]
        for k, ridge in enumerate(RIDGES):
            weights = solve_positive(gram - own.T @ own + ridge * np.eye(len(gram)), products - own.T @ targets[held])
            squares[k] += ((targets[held] - own @ weights) ** 2).sum(0)
    return np.asarray(0.5 * np.log(((targets**2).sum(0) + 1e-12) / (squares + 1e-12)))
