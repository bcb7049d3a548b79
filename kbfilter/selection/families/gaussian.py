"""Candidates on Gaussian atoms, with or without memory and hidden errors."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.space import wrap_where
from kbfilter.filters.gaussian import priors
from kbfilter.filters.gaussian.filter import GaussianFilter
from kbfilter.models.counts import CountSensor
from kbfilter.models.examples import Examples
from kbfilter.models.given import GivenMotion, GivenSensor
from kbfilter.models.hidden import MotionErrors, SensorErrors
from kbfilter.models.invariants import Invariants
from kbfilter.models.moments import HasMoments, SensorMoments, far_slopes
from kbfilter.models.motion import LearnedMotion
from kbfilter.regression.trend import MOST_ROWS
from kbfilter.selection.family import Family, beside
from kbfilter.selection.parts import NO_MEMORY, POWERS, Memory, Parts
from kbfilter.selection.thresholds import AFFORDABLE

SPLITS = (27, 9, 3)  # on Markov data; on other data, whose models are too rough for more to pay; and if those are dear
MOTION_NOISES = (1.0, 3.0, 9.0)  # times the variance of held-out moves, which new runs often exceed


@dataclass(frozen=True)
class GaussianSpec:
    memory: Memory = NO_MEMORY
    hidden: bool = False
    splits: int = SPLITS[0]
    motion_noise: float = 1.0
    power: float = 1.0

    def __str__(self) -> str:
        atoms = f"gaussian, up to {self.splits} atoms{self.memory}" + ", hidden errors" * self.hidden
        noise = f", motion noise × {self.motion_noise:g}" * (self.motion_noise != 1)
        return atoms + noise + f", power {self.power:g}" * (self.power != 1)


class GaussianFamily(Family[GaussianSpec]):
    rules = ("auto", "residual", "gaussian")

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._fitted = cache(self._fit)

    def starts(self) -> list[GaussianSpec]:
        parts, settings = self.parts, self.settings
        motion, sensors = parts.motion(), parts.sensor().parts
        is_given_whole = [
            part.covariance is not None for part in (motion, *sensors) if isinstance(part, GivenMotion | GivenSensor)
        ]
        if not (sensors and all(isinstance(part, HasMoments) for part in sensors) and all(is_given_whole)):
            return []
        if settings.atoms and settings.rule != "gaussian":
            return []  # the user is asking for so many point atoms
        hidden = parts.tests.any
        noise = MOTION_NOISES[hidden and settings.motion is None]
        first = GaussianSpec(
            Memory(settings.memory or ()), hidden, settings.atoms or SPLITS[hidden], noise, settings.power or 1.0
        )
        specs = [first, replace(first, memory=parts.memory)] if hidden else [first]
        if parts.tests.errors_persist:  # with no hidden state to soak it up, a lasting burst of error stays an outlier
            plain = replace(first, hidden=False, power=settings.power or POWERS[3])
            specs += [plain, replace(plain, motion_noise=1.0)]
        return list(dict.fromkeys(map(self._affordable, specs)))

    def _affordable(self, spec: GaussianSpec) -> GaussianSpec:
        is_dear = self.parts.tests.any and not self.settings.atoms and self.build(spec).cost > AFFORDABLE
        return replace(spec, splits=SPLITS[-1]) if is_dear else spec

    def build(self, spec: GaussianSpec) -> GaussianFilter:
        fitted = self._fitted(spec.memory, spec.hidden)
        errors = fitted.motion_errors.scaled(spec.motion_noise)
        return replace(fitted, motion_errors=errors, splits=spec.splits, power=spec.power)

    def neighbours(self, spec: GaussianSpec) -> list[GaussianSpec | None]:
        settings, changes = self.settings, list[tuple[str, Any]]()
        if self.parts.tests.any:
            changes += [("motion_noise", noise) for noise in beside(spec.motion_noise, MOTION_NOISES)[::-1]]
            changes += [("power", None if settings.power else beside(spec.power, POWERS)[0])]
        return [None if value is None else replace(spec, **{name: value}) for name, value in changes]

    @cached_property
    def _invariants(self) -> Invariants | None:
        return Invariants.find(self.examples.states[self.examples.known])

    def _fit(self, memory: Memory, hidden: bool) -> GaussianFilter:
        examples, moving = self.parts.widened(memory), self.parts.widened(Memory(memory.rates))
        motion, bank = self.parts.motion(memory), self.parts.sensor(memory)
        sensor = SensorMoments(bank, examples.observation_angles, memory.controls)
        assert isinstance(motion, LearnedMotion | GivenMotion)
        if isinstance(motion, GivenMotion):
            assert motion.covariance is not None
            motion_errors = MotionErrors.white(np.zeros(examples.space.size), motion.covariance)
        elif hidden:
            residuals = motion.residuals(moving, moving.driven_arrivals()[-MOST_ROWS:]).T
            motion_errors = MotionErrors.fit(residuals, motion.step_spread[: examples.space.size])
        else:
            motion_errors = MotionErrors.white(motion.noise.shape.mean()[0], motion.noise.shape.covariance()[0])
        if isinstance(given := bank.parts[0], GivenSensor):
            assert given.covariance is not None
            sensor_errors = SensorErrors.gaussian(given.covariance)
        else:
            is_count = np.concatenate([[isinstance(part, CountSensor)] * len(part.channels) for part in bank.parts])
            sensor_errors = SensorErrors.fit(_held_out_residuals(sensor, examples), hidden, is_count)
        states, angles = moving.states[moving.known], moving.state_angles
        usual = priors.training_prior(states, angles)
        is_tethered = motion.is_tethered if isinstance(motion, LearnedMotion) else np.zeros(len(angles), bool)
        is_free = far_slopes(sensor.moments, examples.states.shape[1], len(angles)).any(0) & ~is_tethered
        is_free[: examples.space.size] &= ~examples.space.is_folded
        far = priors.far_prior(states, angles, is_free) if is_free.any() else None
        parts = motion, motion_errors, sensor, sensor_errors, examples.space, usual, far, is_tethered
        return GaussianFilter(*parts, SPLITS[0], 1.0, self._invariants, _memory_range(sensor, examples, len(angles)))


def _memory_range(sensor: SensorMoments, examples: Examples, seen: int) -> Array | None:
    """That of training, if the sensor stops counting well beyond it."""
    states, memory = examples.states[examples.known], slice(examples.space.size, seen)
    some = states[scattered(len(states), 200)]
    beyond = some.copy()
    beyond[:, memory] += 2 * np.ptp(states[:, memory], axis=0)
    here, there = (sensor.moments(points.T)[1] for points in (some, beyond))
    return np.array([states.min(0), states.max(0)])[:, memory] if np.median(there / here) > 2 else None


def _held_out_residuals(sensor: SensorMoments, examples: Examples) -> Array:
    """(channel, row) in time order, in units of the local spread."""
    rows = examples.known[-MOST_ROWS:]
    residuals = np.ascontiguousarray(sensor.readings(examples.rows.observations[rows]).T, float)
    for fold in np.unique(examples.folds[rows]):
        held = examples.folds[rows] == fold
        centres, spreads = sensor.without(fold).moments(examples.states[rows[held]].T)
        residuals[:, held] = wrap_where(sensor.angles[:, None], residuals[:, held] - centres) / spreads
    return residuals
