"""The prediction of the kernel Kalman rule (Gebhardt, Kupcsik and Neumann): a Kalman filter on features.

A belief carries the mean and covariance of the state's features. The covariance never sees the
observations, so once it settles it is reused, and a step is a few matrix-vector products.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.belief import Belief, Grain
from kbfilter.transitions.published import SumRule

SETTLED = 1e-7


@dataclass(frozen=True)
class KalmanSumRule:
    rule: SumRule

    @property
    def grain(self) -> Grain:
        return self.rule.grain

    def start(self, prior: Belief | None = None) -> Belief:
        atoms = self.rule.atoms
        source = prior or atoms.start(None)
        features, weights = atoms.features(source.points.T), source.weights
        mean = weights @ features
        return replace(atoms.start(prior), latent=(mean, ((features - mean).T * weights) @ (features - mean)))

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        mean, covariance = belief.latent
        matrix = self._driven(control, elapsed)
        covariance = matrix @ covariance @ matrix.T + self._noise if len(self.rule.drives) else self._spread(covariance)
        mean = matrix @ mean
        total = self._total @ mean
        # Ridge regression leaks a little mass each step.
        mean = mean / total if total > 1e-3 else self.start().latent[0]
        return Belief(belief.points, self.rule.atoms.expressed(mean), latent=(mean, covariance))

    def retrace(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        """The Rauch-Tung-Striebel step, on features."""
        atoms, ahead = self.rule.atoms, predicted.latent[1]
        matrix = self._driven(control, elapsed)
        gaps = ((later - predicted.weights) @ atoms.own_features).T
        shift = before.latent[1] @ (matrix.T @ np.linalg.solve(ahead + 1e-6 * np.eye(len(ahead)), gaps))
        return np.asarray(before.weights + (atoms.smoother @ shift).T)

    def without(self, fold: int) -> "KalmanSumRule":
        return replace(self, rule=self.rule.without(fold))

    def _driven(self, control: Array, elapsed: float) -> Array:
        if not len(self.rule.drives):
            return self._matrix
        return np.asarray(self.rule.advance(control, elapsed) @ self._to_landmarks)

    def _spread(self, covariance: Array) -> Array:
        """Hands back the very same array once it has settled, which tells the update that its gain has too."""
        last = self._last.copy()  # another thread may share this model
        if not (last and (last[0] is covariance or abs(last[0] - covariance).max() < SETTLED)):
            self._last[:] = last = [covariance, self._matrix @ covariance @ self._matrix.T + self._noise]
        return last[1]

    @cached_property
    def _last(self) -> list[Array]:
        return []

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
