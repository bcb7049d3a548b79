"""The kernel sum rule as published: signed weights on the training states, moved by ridge regression."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.filters.published.atoms import OnTrainingAtoms, TrainingAtoms


@stored("sum-rule")
@dataclass(frozen=True)
class SumRule(OnTrainingAtoms):
    """μ = (G + nεI)⁻¹ G₊ (G + nεI)⁻¹ G w (Fukumizu, Song and Gretton 2013), at O(n r) a step.

    Controls, and the log of the elapsed time where steps are uneven, multiply the inner kernel.
    """

    atoms: TrainingAtoms
    successors: Array  # (coordinate, atom)
    drives: Array  # (control, atom), the control that moved each atom on
    joint: LowRankFeatures  # of a state beside its control
    drive_width: float

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        if len(self.drives):
            features = self.advance(control, elapsed) @ (belief.weights @ self.near)
        else:
            features = belief.weights @ self._expected_features
        return self.atoms.believe(self.atoms.expressed(features))

    def advance(self, control: Array, elapsed: float) -> Array:
        """The matrix from kernel values at the landmarks to the features of the next state."""
        if not len(self.drives):
            return self._advance
        drive = np.r_[control, np.log(elapsed)][: len(self.drives)]
        return np.asarray(self._advance * self._likeness(self.joint.landmarks[:, len(self.successors) :].T, drive))

    def backward(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        if not len(self.drives):
            return self.atoms.backward(before, predicted, later, self._expected_features.dot)
        advance = self.advance(control, elapsed)
        return self.atoms.backward(before, predicted, later, lambda function: self.near @ (advance.T @ function))

    def without(self, fold: int) -> "SumRule":
        fewer = replace(self, atoms=self.atoms.without(fold))
        fewer.__dict__.update({name: getattr(self, name) for name in ("near", "successor_features", "joint_features")})
        return fewer

    @cached_property
    def near(self) -> Array:
        """The state's kernel (atom, landmark)."""
        return self.atoms.features.kernel(self.atoms.points.T, self.joint.landmarks[:, : len(self.successors)])

    @cached_property
    def successor_features(self) -> Array:
        return self.atoms.features(self.successors.T)

    @cached_property
    def joint_features(self) -> Array:
        return self.joint(np.r_[self.atoms.points, self.drives].T)

    @cached_property
    def _advance(self) -> Array:
        return np.asarray(
            self.successor_features.T @ self.atoms.smoother_of(self.joint_features) @ self.joint.whitener.T
        )

    @cached_property
    def _expected_features(self) -> Array:
        """(atom, feature) after a move with no control. Single precision halves a step's memory traffic."""
        return np.asarray(self.near @ self._advance.T, np.float32)

    def _likeness(self, known: Array, drive: Array) -> Array:
        """The controls' kernel. An unknown control is averaged over, as if it were standard normal."""
        unknown = np.isnan(drive)[:, None]
        gaps = known - np.nan_to_num(drive)[:, None]
        return np.asarray(np.exp(-(gaps**2 / (self.drive_width**2 + 2 * unknown)).sum(0)))
