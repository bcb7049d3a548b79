"""From the user's settings and training runs to a fitted model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kbfilter.core.errors import InputError
from kbfilter.data.fitted import Fitted
from kbfilter.data.recipe import Recipe
from kbfilter.data.sequences import Run
from kbfilter.data.simulated import with_simulated_readings
from kbfilter.data.training import Declared, read_training
from kbfilter.models.given import GaussianModel, GivenMotion, GivenSensor, Likelihood, Simulator, standard_covariance
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.baselines import KalmanDecoder
from kbfilter.selection.families.series import fit_series
from kbfilter.selection.mixing import mix
from kbfilter.selection.parts import Parts
from kbfilter.selection.search import search
from kbfilter.selection.settings import Settings
from kbfilter.selection.synthetic import synthetic_runs
from kbfilter.selection.trials import Trials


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
    elif recipe.season:
        raise InputError("season is for a series with no true states; give a calendar to other models as controls")
    elif "observations" in runs[0].tables:
        if isinstance(recipe.sensor, Simulator) or (recipe.sensor and recipe.published):
            raise InputError(
                "this sensor can only draw example observations, and there are some; leave out one of the two"
            )
    else:
        runs = with_simulated_readings(runs, recipe.sensor, np.random.default_rng(seed))
    if not (ordered or recipe.transition):
        raise InputError("unordered examples say nothing about motion; give a transition too")
    if recipe.transition:
        declared = replace(declared, extra_controls=recipe.transition.controls)
    schema, examples, usage = read_training(runs, declared, ordered)
    settings = Settings(
        recipe.published or recipe.rule,
        recipe.memory,
        recipe.power,
        recipe.atoms,
        kernel=recipe.kernel,
        state_kernel=recipe.state_kernel,
        season=recipe.season,
        calendar=schema.clock.seasons,
        seed=seed,
    )
    states, observations = schema.states.space, schema.observations.space
    held_out = examples
    if recipe.transition:
        if schema.clock.uneven:
            raise InputError("a given transition takes one even step, but the training times are uneven")
        known = examples.states[examples.known]
        motion = GivenMotion.adapt(recipe.transition, states, schema.controls.space, known, examples.rows.controls)
        settings, held_out = (
            replace(settings, motion=motion),
            synthetic_runs(examples, motion) if recipe.published and not ordered else examples,
        )
    if isinstance(sensor := recipe.sensor, GaussianModel | Likelihood) and not recipe.published:
        covariance = standard_covariance(sensor, observations, "sensor") if isinstance(sensor, GaussianModel) else None
        given = GivenSensor(sensor.function, covariance, states, observations)
        settings = replace(settings, sensor=SensorBank((given,), observations.size))
    trials = Trials(examples, held_out, on_trial=on_trial, has_given_motion=bool(recipe.transition))
    if is_series:
        ensemble, candidates = fit_series(trials, settings)
    else:
        parts = Parts(examples, settings)
        trials.is_hedged = not recipe.published and parts.tests.any
        ensemble, candidates = mix(search([family(parts) for family in recipe.families], trials), trials)
    return Fitted(schema, ensemble, KalmanDecoder.fit(examples), usage, candidates, recorded, seed)
