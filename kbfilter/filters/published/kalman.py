"""The kernel Kalman rule (Gebhardt, Kupcsik and Neumann): a Kalman filter on the state's features.

The next state's features and the observation's features are both taken to be linear in the state's, plus noise.
Covariances never see the observations, so every run shares them, and a step is a few matrix-vector products.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.memo import Memo, Same
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.pooling import Resolution
from kbfilter.filters.published.atoms import REMEMBERED_STEPS, TrainingAtoms
from kbfilter.filters.published.bayes import LEAST_SIMILARITY, Evidence, ExampleObservations
from kbfilter.filters.published.sum_rule import SumRule

SETTLED = 1e-7


@stored("feature-belief")
@dataclass(slots=True)
class FeatureBelief(Belief):
    """The weights stand for the features' mean."""

    mean: Array = field(kw_only=True)
    covariance: Array = field(kw_only=True)
    last_predicted: Array = field(kw_only=True)  # covariance

    @classmethod
    def on(cls, belief: Belief, mean: Array, covariance: Array, last_predicted: Array) -> "FeatureBelief":
        atoms = belief.points, belief.weights, belief.kernel
        return cls(*atoms, mean=mean, covariance=covariance, last_predicted=last_predicted)


@stored("kalman-sum-rule")
@dataclass(frozen=True)
class KalmanSumRule:
    rule: SumRule
    extrapolates = False

    @property
    def cost(self) -> float:
        return self.rule.cost

    @property
    def resolution(self) -> Resolution:
        return self.rule.resolution

    def start(self, prior: Belief | None = None) -> FeatureBelief:
        return FeatureBelief.on(self.rule.start(prior), *(self._usual if prior is None else self._moments(prior)))

    def predict(self, belief: FeatureBelief, control: Array, elapsed: float, row: int) -> FeatureBelief:
        mean, covariance, earlier = belief.mean, belief.covariance, belief.last_predicted
        matrix = self._driven(control, elapsed)
        if len(self.rule.drives):
            spread = matrix @ covariance @ matrix.T + self._noise
        else:
            spread = self._spreads.get(Same(covariance), lambda _: self._spread(covariance, earlier))
        mean = matrix @ mean
        total = self._total @ mean
        # Ridge regression leaks a little mass each step.
        mean = mean / total if total > 1e-3 else self._usual[0]
        return FeatureBelief.on(
            Belief(belief.points, self.rule.atoms.expressed(mean), belief.kernel), mean, spread, spread
        )

    def backward(
        self, before: FeatureBelief, predicted: FeatureBelief, later: Array, control: Array, elapsed: float
    ) -> Array:
        """The Rauch-Tung-Striebel step, on features."""
        atoms, ahead = self.rule.atoms, predicted.covariance
        matrix = self._driven(control, elapsed)
        gaps = ((later - predicted.weights) @ atoms.own_features).T
        factors = self._factors.get(Same(ahead), lambda _: lu_factor(ahead + 1e-6 * np.eye(len(ahead))))
        shift = before.covariance @ (matrix.T @ lu_solve(factors, gaps, check_finite=False))
        return np.asarray(before.weights + atoms.expressed(shift).T)

    def without(self, fold: int) -> "KalmanSumRule":
        return replace(self, rule=self.rule.without(fold))

    def _driven(self, control: Array, elapsed: float) -> Array:
        if not len(self.rule.drives):
            return self._matrix
        return np.asarray(self.rule.advance(control, elapsed) @ self._to_landmarks)

    def _spread(self, covariance: Array, earlier: Array) -> Array:
        """Hands back the `earlier` prediction itself once they agree, so that the update finds its gain ready."""
        spread = self._matrix @ covariance @ self._matrix.T + self._noise
        return earlier if abs(spread - earlier).max() < SETTLED else spread

    def _moments(self, belief: Belief) -> tuple[Array, Array, Array]:
        features = self.rule.atoms.features(belief.points.T)
        mean = belief.weights @ features
        covariance = ((features - mean).T * belief.weights) @ (features - mean)
        return mean, covariance, covariance

    @cached_property
    def _usual(self) -> tuple[Array, Array, Array]:
        return self._moments(self.rule.start())

    @cached_property
    def _spreads(self) -> Memo[Same, Array]:
        return Memo(REMEMBERED_STEPS)

    @cached_property
    def _factors(self) -> Memo[Same, tuple[Array, Array]]:
        return Memo(1)

    @cached_property
    def _total(self) -> Array:
        return np.asarray(self.rule.atoms.smoother.sum(0))

    @cached_property
    def _to_landmarks(self) -> Array:
        return np.asarray(self.rule.near.T @ self.rule.atoms.smoother)

    @cached_property
    def _matrix(self) -> Array:
        return np.asarray(self.rule.advance(np.zeros(0), 1.0) @ self._to_landmarks)

    @cached_property
    def _noise(self) -> Array:
        rule, atoms = self.rule, self.rule.atoms
        fitted = rule.joint_features @ (atoms.smoother_of(rule.joint_features).T @ rule.successor_features)
        errors = (rule.successor_features - fitted)[atoms.shown]
        return np.asarray(errors.T @ errors / len(errors))


@stored("kalman-update")
@dataclass(frozen=True)
class KalmanUpdate:
    examples: ExampleObservations
    atoms: TrainingAtoms
    ridge: float
    has_density = extrapolates = False
    cost = 0.0

    def prepare(self, observations: Array) -> list[Evidence]:
        return self.examples.prepare(observations)

    def apply(self, belief: FeatureBelief, evidence: Evidence) -> tuple[FeatureBelief, float]:
        if evidence is None:
            return belief, 0.0
        mean, covariance, (features, observed, pattern) = belief.mean, belief.covariance, evidence
        sensor, noise = self._sensors.get(pattern, lambda _: self._sensor(features))
        gain, after = self._gains.get((Same(covariance), pattern), lambda _: _gain(covariance, sensor, noise))
        expected = sensor @ mean
        similarity = math.log(max(float(expected @ observed), LEAST_SIMILARITY))
        if observed @ observed < 1e-6:  # unlike every example
            return belief, similarity
        mean = mean + gain @ (observed - expected)
        atoms = self.atoms.believe(self.atoms.expressed(mean))
        return FeatureBelief.on(atoms, mean, after, belief.last_predicted), similarity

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
