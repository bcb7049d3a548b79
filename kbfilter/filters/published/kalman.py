"""The prediction of the kernel Kalman rule (Gebhardt, Kupcsik and Neumann): a Kalman filter on features.

A belief carries the mean and covariance of the state's features, and the covariance that was last predicted.
Covariances never see the observations, so every run shares them, and a step is a few matrix-vector products.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import lu_factor, lu_solve

from kbfilter.core.arrays import Array
from kbfilter.core.memo import Memo, Same
from kbfilter.embeddings.belief import Belief, Grain
from kbfilter.filters.published.atoms import REMEMBERED_STEPS
from kbfilter.filters.published.sum_rule import SumRule

SETTLED = 1e-7


@dataclass(frozen=True)
class KalmanSumRule:
    rule: SumRule

    @property
    def grain(self) -> Grain:
        return self.rule.grain

    def start(self, prior: Belief | None = None) -> Belief:
        return replace(self.rule.start(prior), latent=self._usual if prior is None else self._moments(prior))

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        mean, covariance, earlier = belief.latent
        matrix = self._driven(control, elapsed)
        if len(self.rule.drives):
            spread = matrix @ covariance @ matrix.T + self._noise
        else:
            spread = self._spreads.get(Same(covariance), lambda _: self._spread(covariance, earlier))
        mean = matrix @ mean
        total = self._total @ mean
        # Ridge regression leaks a little mass each step.
        mean = mean / total if total > 1e-3 else self._usual[0]
        return Belief(belief.points, self.rule.atoms.expressed(mean), latent=(mean, spread, spread))

    def retrace(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        """The Rauch-Tung-Striebel step, on features."""
        atoms, ahead = self.rule.atoms, predicted.latent[1]
        matrix = self._driven(control, elapsed)
        gaps = ((later - predicted.weights) @ atoms.own_features).T
        factors = self._factors.get(Same(ahead), lambda _: lu_factor(ahead + 1e-6 * np.eye(len(ahead))))
        shift = before.latent[1] @ (matrix.T @ lu_solve(factors, gaps, check_finite=False))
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
