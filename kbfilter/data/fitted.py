"""All that `fit` learns, and how it gets from the user's settings and data to there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.errors import InputError
from kbfilter.data.recipe import Recipe
from kbfilter.data.schema import Schema
from kbfilter.data.sequences import Run
from kbfilter.data.simulated import with_simulated_readings
from kbfilter.data.training import Declared, Usage, read_training
from kbfilter.filters.ensemble import Ensemble
from kbfilter.models.given import GaussianModel, GivenMotion, GivenSensor, Likelihood, standard_covariance
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.baselines import KalmanDecoder
from kbfilter.selection.mixing import Candidate, mix
from kbfilter.selection.rehearsal import rehearse
from kbfilter.selection.search import search
from kbfilter.selection.series import fit_series
from kbfilter.selection.settings import Settings
from kbfilter.selection.trials import Trials


@dataclass(frozen=True)
class Fitted:
    schema: Schema
    ensemble: Ensemble
    baseline: KalmanDecoder
    usage: Usage
    candidates: tuple[Candidate, ...]
    settings: str  # JSON, as recorded in every file
    seed: int


def learn(
    runs: Sequence[Run],
    recipe: Recipe,
    declared: Declared,
    ordered: bool,
    seed: int,
    recorded: str,
    on_trial: Callable[[str], object],
) -> Fitted:
    is_series = "states" not in runs[0].tables
    if is_series:
        if recipe.rule != "auto" or recipe.transition or recipe.sensor or recipe.memory or recipe.power:
            raise InputError(
                "a series with no states takes only the default rule, with no transition, sensor, memory or power"
            )
        runs = [replace(run, tables={"states": run.tables["observations"], **run.tables}) for run in runs]
        angles = declared.periodic or declared.periodic_observations
        declared = replace(declared, periodic=angles, periodic_observations=angles, is_series=True)
    elif "observations" not in runs[0].tables:
        runs = with_simulated_readings(runs, recipe.sensor, np.random.default_rng(seed))
    if not (ordered or recipe.transition):
        raise InputError("unordered examples say nothing about motion; give a transition too")
    if recipe.transition:
        declared = replace(declared, extra_controls=recipe.transition.controls)
    schema, examples, usage = read_training(runs, declared, ordered)
    settings = Settings(
        recipe.published or recipe.rule, recipe.memory, recipe.power, recipe.atoms, kernel=recipe.kernel, seed=seed
    )
    states, observations = schema.states.space, schema.observations.space
    rehearsed = examples
    if recipe.transition:
        if schema.clock.uneven:
            raise InputError("a given transition takes one even step, but the training times are uneven")
        known = examples.states[examples.known]
        motion = GivenMotion.adapt(recipe.transition, states, schema.controls.space, known, examples.rows.controls)
        settings, rehearsed = (
            replace(settings, motion=motion),
            rehearse(examples, motion) if recipe.published and not ordered else examples,
        )
    if isinstance(sensor := recipe.sensor, GaussianModel | Likelihood) and not recipe.published:
        covariance = standard_covariance(sensor, observations, "sensor") if isinstance(sensor, GaussianModel) else None
        given = GivenSensor(sensor.function, covariance, states, observations)
        settings = replace(settings, sensor=SensorBank((given,), observations.size))
    trials = Trials(examples, rehearsed, on_trial=on_trial)
    ensemble, candidates = fit_series(trials, settings) if is_series else mix(search(trials, settings), trials)
    return Fitted(schema, ensemble, KalmanDecoder.fit(examples), usage, candidates, recorded, seed)
