"""The update of the kernel Kalman rule: the observation's features are linear in the state's, plus noise."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.memo import Memo, Same
from kbfilter.embeddings.belief import Belief
from kbfilter.filters.published.atoms import REMEMBERED_STEPS, TrainingAtoms
from kbfilter.filters.published.bayes import LEAST_SIMILARITY, Evidence, ExampleObservations


@dataclass(frozen=True)
class KalmanUpdate:
    examples: ExampleObservations
    atoms: TrainingAtoms
    ridge: float
    has_density = False

    def prepare(self, observations: Array) -> list[Evidence]:
        return self.examples.prepare(observations)

    def apply(self, belief: Belief, evidence: Evidence) -> tuple[Belief, float]:
        if evidence is None:
            return belief, 0.0
        (mean, covariance, earlier), (features, observed, pattern) = belief.latent, evidence
        sensor, noise = self._sensors.get(pattern, lambda _: self._sensor(features))
        gain, after = self._gains.get((Same(covariance), pattern), lambda _: _gain(covariance, sensor, noise))
        expected = sensor @ mean
        similarity = math.log(max(float(expected @ observed), LEAST_SIMILARITY))
        if observed @ observed < 1e-6:  # unlike every example
            return belief, similarity
        mean = mean + gain @ (observed - expected)
        weights = self.atoms.believe(self.atoms.expressed(mean)).weights
        return Belief(belief.points, weights, latent=(mean, after, earlier)), similarity

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        return self.examples.observe(belief)

    def without(self, fold: int) -> "KalmanUpdate":
        return replace(self, atoms=self.atoms.without(fold))

    def _sensor(self, features: Array) -> tuple[Array, Array]:
        """The matrix from the state's features to these, and the covariance of what it misses."""
        sensor = features.T @ self.atoms.smoother
        errors = (features - self.atoms.own_features @ sensor.T)[self.atoms.shown]
        return sensor, errors.T @ errors / len(errors) + self.ridge / 10 * np.eye(len(sensor))

    @cached_property
    def _sensors(self) -> Memo[int, tuple[Array, Array]]:
        return Memo(64)

    @cached_property
    def _gains(self) -> Memo[tuple[Same, int], tuple[Array, Array]]:
        return Memo(REMEMBERED_STEPS)


def _gain(covariance: Array, sensor: Array, noise: Array) -> tuple[Array, Array]:
    """The gain, and the covariance that it leaves."""
    seen = sensor @ covariance
    gain = solve_positive(seen @ sensor.T + noise, seen).T
    after = covariance - gain @ seen
    return gain, (after + after.T) / 2
