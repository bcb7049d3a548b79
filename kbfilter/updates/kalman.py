"""The update of the kernel Kalman rule: the observation's features are linear in the state's, plus noise."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.atoms import TrainingAtoms
from kbfilter.core.belief import Belief
from kbfilter.updates.bayes import LEAST_SIMILARITY, Evidence, ExampleObservations


class Gain(NamedTuple):
    pattern: int
    before: Array
    sensor: Array
    noise: Array
    gain: Array
    after: Array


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
        (mean, covariance), (features, observed, pattern) = belief.latent, evidence
        known = self._gain(covariance, features, pattern)
        expected = known.sensor @ mean
        similarity = math.log(max(float(expected @ observed), LEAST_SIMILARITY))
        if observed @ observed < 1e-6:  # unlike every example
            return belief, similarity
        mean = mean + known.gain @ (observed - expected)
        weights = self.atoms.believe(self.atoms.expressed(mean)).weights
        return Belief(belief.points, weights, latent=(mean, known.after)), similarity

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        return self.examples.observe(belief)

    def without(self, fold: int) -> "KalmanUpdate":
        return replace(self, atoms=self.atoms.without(fold))

    def _gain(self, covariance: Array, features: Array, pattern: int) -> Gain:
        last = next((gain for gain in self._last if gain.pattern == pattern), None)
        if last and last.before is covariance:
            return last
        if last:
            sensor, noise = last.sensor, last.noise
        else:
            sensor = features.T @ self.atoms.smoother
            errors = (features - self.atoms.own_features @ sensor.T)[self.atoms.shown]
            noise = errors.T @ errors / len(errors) + self.ridge / 10 * np.eye(len(sensor))
        seen = sensor @ covariance
        gain = np.linalg.solve(seen @ sensor.T + noise, seen).T
        after = covariance - gain @ seen
        found = Gain(pattern, covariance, sensor, noise, gain, (after + after.T) / 2)
        self._last[:] = [found]
        return found

    @cached_property
    def _last(self) -> list[Gain]:
        return []
