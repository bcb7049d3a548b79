"""From the user's settings and training runs to a fitted model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from kbfilter.core.errors import InputError
from kbfilter.data.events import without_events
from kbfilter.data.fitted import Fitted
from kbfilter.data.recipe import Recipe
from kbfilter.data.schema import Schema
from kbfilter.data.sequences import Run
from kbfilter.data.simulated import with_simulated_readings
from kbfilter.data.training import Declared, read_training
from kbfilter.filters.baselines import KalmanDecoder
from kbfilter.models.examples import Examples
from kbfilter.models.given import GaussianModel, GivenMotion, GivenSensor, Likelihood, Simulator
from kbfilter.models.kept import KeptRows
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.families.chain import ChainFamily
from kbfilter.selection.families.decoder import DecoderFamily
from kbfilter.selection.families.series import fit_series
from kbfilter.selection.family import Family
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
    runs, declared = completed(runs, recipe, declared, ordered, seed)
    schema, examples, usage = read_training(runs, declared, ordered)
    if recipe.transition and recipe.transition.timed:
        schema = replace(schema, clock=schema.clock.measuring())
    settings = standard_settings(recipe, schema, examples, seed)
    is_walked = isinstance(settings.motion, GivenMotion) and recipe.published and not ordered
    held_out = synthetic_runs(examples, cast(GivenMotion, settings.motion)) if is_walked else examples
    trials = Trials(examples, held_out, on_trial=on_trial, has_given_motion=bool(recipe.transition))
    spare = None
    if declared.is_series:
        ensemble, candidates = fit_series(trials, settings)
    else:
        finalists = search(contenders(recipe, Parts(examples, settings), trials), trials)
        ensemble, candidates = mix(finalists, trials)
        if not ensemble.sensing and (sensing := [trial for trial in finalists if trial.member.has_sensor]):
            spare = max(sensing, key=lambda trial: trial.score).member
    kept = None if declared.is_series else KeptRows.of(examples)
    return Fitted(schema, ensemble, KalmanDecoder.fit(examples), usage, candidates, recorded, seed, spare, kept)


def contenders(recipe: Recipe, parts: Parts, trials: Trials) -> list[Family[Any]]:
    """The families to search. Also tells the `trials` whether their mix is to be hedged."""
    families = recipe.families
    is_decoded = parts.settings.rule == "decoder"
    trials.is_hedged = is_decoded or (not recipe.published and parts.tests.any)
    if recipe.rule == "auto" and parts.examples.space.is_discrete.all() and not (recipe.transition or recipe.memory):
        families = [ChainFamily, DecoderFamily]  # the others would take the classes' numbers for distances
    return [family(parts) for family in ([DecoderFamily] if is_decoded else families)]


def completed(
    runs: Sequence[Run], recipe: Recipe, declared: Declared, ordered: bool, seed: int
) -> tuple[Sequence[Run], Declared]:
    """With both states and observations. A series is its own state, and a given sensor draws missing observations."""
    if "states" not in runs[0].tables:
        if recipe.rule != "auto" or recipe.transition or recipe.sensor or recipe.memory or recipe.power:
            raise InputError(
                "a series with no states takes only the default rule, with no transition, sensor, memory or power"
            )
        runs = [
            replace(run, tables={"states": run.tables["observations"], **run.tables}) for run in without_events(runs)
        ]
        angles = declared.periodic or declared.periodic_observations
        declared = replace(declared, periodic=angles, periodic_observations=angles, is_series=True)
    elif recipe.season:
        raise InputError("season is for a series with no true states; give a calendar to other models as controls")
    elif "observations" not in runs[0].tables and not recipe.sensor:
        if recipe.rule not in ("auto", "decoder") or recipe.transition or recipe.memory or recipe.power:
            raise InputError("controls with no observations take only the decoder, with no transition, memory or power")
    elif "observations" not in runs[0].tables:
        runs = with_simulated_readings(runs, recipe.sensor, np.random.default_rng(seed))
    elif isinstance(recipe.sensor, Simulator) or (recipe.sensor and recipe.published):
        raise InputError("this sensor can only draw example observations, and there are some; leave out one of the two")
    if not (ordered or recipe.transition):
        raise InputError("unordered examples say nothing about motion; give a transition too")
    return runs, replace(declared, extra_controls=recipe.transition.controls) if recipe.transition else declared


def standard_settings(recipe: Recipe, schema: Schema, examples: Examples, seed: int) -> Settings:
    """The user's choices, with any given models in standard units."""
    states, observations, known = schema.states.space, schema.observations.space, examples.states[examples.known]
    motion = bank = None
    if given := recipe.transition:
        if recipe.published and (given.timed or getattr(given, "noise", None)):
            name = recipe.published.name
            raise InputError(f"rule {name!r} takes neither a timed transition nor a covariance that is a function")
        if schema.clock.uneven and not given.timed:
            raise InputError("a given transition takes one even step, but the training times are uneven; make it timed")
        controls = schema.controls.space
        motion = GivenMotion.adapt(given, states, controls, known, examples.rows.controls, schema.clock.step)
    if isinstance(sensor := recipe.sensor, GaussianModel | Likelihood) and not recipe.published:
        bank = SensorBank((GivenSensor.adapt(sensor, states, observations, known),), observations.size)
    return Settings(
        "decoder" if recipe.asks_for_decoder or not observations.size else recipe.published or recipe.rule,
        recipe.memory,
        recipe.power,
        recipe.atoms,
        motion,
        bank,
        recipe.kernel,
        recipe.state_kernel,
        recipe.season,
        schema.clock.seasons,
        seed,
    )
