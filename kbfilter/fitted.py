"""All that `fit` learns, and how it gets from the user's settings and data to there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kbfilter.core.errors import InputError
from kbfilter.core.kernels import Kernel
from kbfilter.core.limits import require_within
from kbfilter.inference.ensemble import Ensemble
from kbfilter.labels.arguments import as_count
from kbfilter.labels.schema import Schema
from kbfilter.labels.sequences import Run, Table
from kbfilter.labels.training import Declared, Usage, read_training
from kbfilter.learning.given import (
    GaussianModel,
    GivenMotion,
    GivenSensor,
    Likelihood,
    Simulator,
    standard_covariance,
)
from kbfilter.learning.sensor import SensorBank
from kbfilter.tuning.baselines import KalmanDecoder
from kbfilter.tuning.mixing import Candidate, mix
from kbfilter.tuning.rehearsal import rehearse
from kbfilter.tuning.search import search
from kbfilter.tuning.series import fit_series
from kbfilter.tuning.settings import PublishedRule, Settings
from kbfilter.tuning.trials import Trials

RULES = ("auto", "residual", "analogue")
PUBLISHED_RULES = ("kbr", "iw", "kalman")


@dataclass(frozen=True)
class Fitted:
    schema: Schema
    ensemble: Ensemble
    baseline: KalmanDecoder
    usage: Usage
    candidates: tuple[Candidate, ...]
    settings: str  # JSON, as recorded in every file
    seed: int


@dataclass(frozen=True)
class Recipe:
    """The choices of filter that the user has made. It refuses any that cannot work together."""

    rule: str | PublishedRule
    transition: Simulator | GaussianModel | None
    sensor: Simulator | GaussianModel | Likelihood | None
    kernel: Kernel | None
    memory: tuple[float, ...] | None
    power: float | None
    atoms: int | None

    def __post_init__(self) -> None:
        rule = self.rule.name if isinstance(self.rule, PublishedRule) else self.rule
        if rule not in (PUBLISHED_RULES if isinstance(self.rule, PublishedRule) else RULES + PUBLISHED_RULES):
            raise InputError(
                f"rule must be one of {', '.join(RULES + PUBLISHED_RULES)} or a PublishedRule, not {rule!r}"
            )
        is_published, has_density = (
            rule in PUBLISHED_RULES,
            isinstance(self.sensor, GaussianModel | Likelihood),
        )
        refusals = {
            "transition must be a Simulator or a GaussianModel": not isinstance(
                self.transition, Simulator | GaussianModel | None
            ),
            "sensor must be a Simulator, a GaussianModel or a Likelihood": not (
                has_density or isinstance(self.sensor, Simulator | None)
            ),
            f"rule {rule!r} learns its motion from examples, and cannot take a transition": rule
            in ("kalman", "analogue")
            and self.transition,
            f"rule {rule!r} needs example observations, which a Likelihood cannot draw": is_published
            and isinstance(self.sensor, Likelihood),
            f"a kernel for the observations needs one of the rules {', '.join(PUBLISHED_RULES)}": self.kernel
            and not is_published,
            f"memory and power belong to the learned sensor density, which rule {rule!r} has not": is_published
            and (self.memory or self.power),
            "memory needs a learned motion and sensor, as a given one sees only the state": self.memory
            and (self.transition or has_density),
            "memory must be rates above 0 and at most 1": not all(0 < rate <= 1 for rate in self.memory or ()),
            "power must be above 0 and at most 1": self.power is not None and not 0 < self.power <= 1,
        }
        for reason in (reason for reason, applies in refusals.items() if applies):
            raise InputError(reason)
        if self.atoms is not None:
            require_within("atoms", as_count(self.atoms, "atoms", 16))

    @property
    def published(self) -> PublishedRule | None:
        if isinstance(self.rule, PublishedRule):
            return self.rule
        return PublishedRule(self.rule) if self.rule in PUBLISHED_RULES else None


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
        runs = _with_simulated_readings(runs, recipe.sensor, np.random.default_rng(seed))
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
        seed=seed,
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


def _with_simulated_readings(runs: Sequence[Run], sensor: Any, rng: np.random.Generator) -> list[Run]:
    """One reading for each training state."""
    simulated = []
    for run in runs:
        states = run.tables["states"].values
        known = np.isfinite(states).all(1)
        drawn = draw_readings(sensor, states[known], rng)
        readings = np.full((len(states), drawn.shape[1]), np.nan)
        readings[known] = drawn
        simulated.append(replace(run, tables={**run.tables, "observations": Table(readings)}))
    return simulated


def draw_readings(sensor: Any, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not isinstance(sensor, Simulator | GaussianModel):
        raise InputError("without example observations, the sensor must be a Simulator or a GaussianModel")
    return sensor.draw((states.copy(),), rng, (len(states), -1), "sensor")


def simulate_states(
    transition: Any, start: Any, steps: int, controls: Any, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """One run of a given transition, and its controls."""
    if not isinstance(transition, Simulator | GaussianModel):
        raise InputError("fitting from a simulator needs a transition")
    state, states, used = np.array(start, float).reshape(1, -1), [], []
    if not callable(controls) and controls is not None and len(controls) != steps:
        raise InputError(f"expected {steps} rows of controls, one per step, got {len(controls)}")
    for t in range(steps):
        control = (
            np.zeros(0)
            if controls is None
            else np.ravel(controls(state[0], rng) if callable(controls) else np.asarray(controls)[t])
        )
        state = transition.draw((state.copy(), control), rng, state.shape, "transition")
        states.append(state[0])
        used.append(control)
    return np.array(states), np.array(used)
