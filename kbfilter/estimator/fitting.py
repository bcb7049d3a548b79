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
from kbfilter.models.given import GaussianModel, GivenMotion, GivenSensor, Likelihood, Simulator
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.baselines import KalmanDecoder
from kbfilter.selection.families.chain import ChainFamily
from kbfilter.selection.families.decoder import DecoderFamily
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
    held_out, known = examples, examples.states[examples.known]
    if recipe.transition:
        if recipe.published and (recipe.transition.timed or getattr(recipe.transition, "noise", None)):
            name = recipe.published.name
            raise InputError(f"rule {name!r} takes neither a timed transition nor a covariance that is a function")
        if recipe.transition.timed:
            schema = replace(schema, clock=schema.clock.measuring())
        elif schema.clock.uneven:
            raise InputError("a given transition takes one even step, but the training times are uneven; make it timed")
        controls, step = examples.rows.controls, schema.clock.step
        motion = GivenMotion.adapt(recipe.transition, states, schema.controls.space, known, controls, step)
        settings, held_out = (
            replace(settings, motion=motion),
            synthetic_runs(examples, motion) if recipe.published and not ordered else examples,
        )
    if isinstance(sensor := recipe.sensor, GaussianModel | Likelihood) and not recipe.published:
        given = GivenSensor.adapt(sensor, states, observations, known)
        settings = replace(settings, sensor=SensorBank((given,), observations.size))
    trials = Trials(examples, held_out, on_trial=on_trial, has_given_motion=bool(recipe.transition))
    if is_series:
        ensemble, candidates = fit_series(trials, settings)
    else:
        parts = Parts(examples, settings)
        trials.is_hedged = not recipe.published and parts.tests.any
        families = recipe.families
        if recipe.rule == "auto" and states.is_discrete.all() and not (recipe.transition or recipe.memory):
            families = [ChainFamily, DecoderFamily]  # the others would take the classes' numbers for distances
        ensemble, candidates = mix(search([family(parts) for family in families], trials), trials)
    return Fitted(schema, ensemble, KalmanDecoder.fit(examples), usage, candidates, recorded, seed)
