"""Find a target that is beyond the training states altogether, by inverting a linear sensor."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.belief import Belief
from kbfilter.models.examples import Examples
from kbfilter.models.readings import ReadingSensor
from kbfilter.models.sensor import SensorBank

FARTHEST = 300  # training spreads; a reading that points beyond this is a fault
GUESSES = 512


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
        if sensor is None or sensor.is_curved or sensor.trend.has_angles or not examples.space.is_flat:
            return None
        rows = examples.known[scattered(len(examples.known), GUESSES)]
        states = examples.states[rows].T.astype(np.float32)
        fits = sensor.log_likelihood(sensor.respond(states), examples.rows.observations[rows]).diagonal()
        return cls(sensor, states, examples.space.size, float(np.quantile(fits, 0.02)) - 3)

    def __call__(self, observation: Array) -> Belief | None:
        """Training states, each moved just far enough to explain the observation."""
        trend, reading = self.sensor.trend, observation[self.sensor.channels]
        seen, (centres, spreads) = np.isfinite(reading), trend(self.states)
        basis = trend.centre.basis
        slopes = (trend.centre.coefficients[:, 1:] / basis.scale / spreads.mean(1, keepdims=True))[seen, : self.size]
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
