"""Find a target that is beyond the training states altogether, by inverting a linear sensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters.recursive import Latest, Step
from kbfilter.filters.weighted import WeightedFilter
from kbfilter.models.examples import Examples
from kbfilter.models.moments import far_slopes
from kbfilter.models.readings import ReadingSensor
from kbfilter.models.sensor import SensorBank

FARTHEST = 300  # training spreads; a reading that points beyond this is a fault
GUESSES = 512
CONVINCING = 7.0  # nats


@stored("locator")
@dataclass(frozen=True)
class Locator:
    sensor: ReadingSensor
    states: Array  # (coordinate, guess), training states
    size: int  # the user's coordinates, which alone are moved
    poor: float  # a log likelihood that a filter on track seldom falls below

    @classmethod
    def fit(cls, examples: Examples, bank: SensorBank) -> "Locator | None":
        """None where no sensor is linear, or the state space has edges."""
        sensor = next((part for part in bank.parts if isinstance(part, ReadingSensor)), None)
        if sensor is None or not examples.space.is_flat:
            return None
        if not far_slopes(sensor.moments, examples.states.shape[1], examples.space.size).any():
            return None
        rows = examples.known[scattered(len(examples.known), GUESSES)]
        states = examples.states[rows].T.astype(np.float32)
        fits = replace(bank, parts=(sensor,)).paired_log_likelihood(states, examples.rows.observations[rows])
        return cls(sensor, states, examples.space.size, float(np.quantile(fits, 0.02)) - 3)

    @cached_property
    def _slopes(self) -> Array:
        return far_slopes(self.sensor.moments, len(self.states), self.size)

    def __call__(self, observation: Array) -> Belief | None:
        """Training states, each moved just far enough to explain the observation."""
        trend, reading = self.sensor.trend, observation[self.sensor.channels]
        seen, (centres, spreads) = np.isfinite(reading), trend(self.states)
        slopes = (self._slopes / spreads.mean(1, keepdims=True))[seen]
        misses = ((reading[:, None] - centres) / spreads.mean(1, keepdims=True))[seen]
        misses = misses + 2 * np.random.default_rng(0).standard_normal(misses.shape)
        # Directions that the sensor barely feels are left as they were.
        axes, gains, directions = np.linalg.svd(slopes, full_matrices=False)
        moves = (directions.T * (gains > 1) / np.maximum(gains, 1)) @ (axes.T @ misses)
        if not 0 < abs(moves).max(initial=0) < FARTHEST:
            return None
        points = self.states.copy()
        points[: self.size] += moves
        return Belief.even(points)


@stored("missed-belief")
@dataclass(slots=True)
class Missed(Belief):
    """A belief that the last observation fitted poorly."""


@stored("relocating-filter")
@dataclass(frozen=True)
class Relocating(WeightedFilter[Belief]):
    """After two misses in a row, as one may be a wild reading, it starts again from where the observation points."""

    locator: Locator

    def steps(self, state: Latest[Belief], rows: Rows) -> Iterator[Step[Belief]]:
        missed = isinstance(state.belief, Missed) or (state.belief is None and state.prior is None)
        while len(rows):
            for t, step in enumerate(super().steps(state, rows)):
                was_missed, missed = missed, step.log_likelihood < self.locator.poor
                if missed and was_missed and (found := self._relocated(step, rows[t : t + 1])):
                    state, rows, missed = Latest(found.filtered), rows[t + 1 :], False
                    yield found
                    break
                if missed:
                    step.filtered = Missed(step.filtered.points, step.filtered.weights, step.filtered.kernel)
                yield step
            else:
                return

    def _relocated(self, step: Step[Belief], row: Rows) -> Step[Belief] | None:
        if not (guess := self.locator(row.observations[0])):
            return None
        fresh = next(super().steps(Latest(None, guess), row))
        is_convincing = fresh.log_likelihood > step.log_likelihood + CONVINCING
        return replace(fresh, log_likelihood=step.log_likelihood) if is_convincing else None
