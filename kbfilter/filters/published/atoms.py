"""The training states as fixed atoms with signed weights, which all the published rules share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, solve_positive, systematic_indices
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.conditional import ridge_smoother
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.pooling import Resolution

BACKWARD_RIDGE = 8e-3
BACKWARD_ATOMS = 192
REMEMBERED_STEPS = 100  # of the kernel Kalman rule's covariances, at under 1 MB each


@stored("training-atoms")
@dataclass(frozen=True)
class TrainingAtoms:
    """The training states as atoms, and how to write any other embedding as weights on them."""

    points: Array  # (coordinate, atom)
    features: LowRankFeatures
    ridge: float
    folds: Array  # (atom,)
    hidden_fold: int = -1

    @cached_property
    def shown(self) -> Array:
        return np.asarray(self.folds != self.hidden_fold)

    @cached_property
    def own_features(self) -> Array:
        return self.features(self.points.T)

    @cached_property
    def smoother(self) -> Array:
        return self.smoother_of(self.own_features)

    def expressed(self, features: Array) -> Array:
        """The weights whose embedding has these mean features. Single precision halves a step's memory traffic."""
        return np.asarray(self._single_smoother @ features.astype(np.float32))

    @cached_property
    def _single_smoother(self) -> Array:
        return self.smoother.astype(np.float32)

    @cached_property
    def _single_features(self) -> Array:
        return self.own_features.astype(np.float32)

    @cached_property
    def resolution(self) -> Resolution:
        size, count = self.points.shape
        return Resolution(np.full(size, 0.005), np.full(size, count ** (-1 / size)), 1.0, 384)

    def smoother_of(self, features: Array) -> Array:
        return ridge_smoother(features * self.shown[:, None], self.shown.sum() * self.ridge)

    def start(self, prior: Belief | None) -> Belief:
        if prior is None:
            return Belief(self.points, self.shown / self.shown.sum(), self.features.kernel)
        return self.believe(self.expressed(prior.weights @ self.features(prior.points.T)))

    def believe(self, weights: Array) -> Belief:
        """Normalise. Weights that cancel out know nothing, and give way to the prior."""
        total = weights.sum()
        is_sound = total > 1e-3 * abs(weights).sum()
        return Belief(self.points, weights / total, self.features.kernel) if is_sound else self.start(None)

    def backward(self, before: Belief, predicted: Belief, later: Array, expect: Callable[[Array], Array]) -> Array:
        """The kernel Bayes smoother (after Nishiyama et al. 2016), in importance-weighted form.

        It regresses the ratio of the smoothed to the predicted belief on the features. `expect` takes such
        coefficients (rank, ...) to the function's expected value after each atom's move (atom, ...).
        """
        # Signs that cancel are noise, and damp the ratio. A sample of the atoms gives the covariance well enough.
        prior = abs(predicted.weights)
        chosen, copies = np.unique(systematic_indices(prior, BACKWARD_ATOMS), return_counts=True)
        rooted = (
            self._single_features[chosen] * np.sqrt(copies * prior.sum() / BACKWARD_ATOMS, dtype=np.float32)[:, None]
        )
        gaps = ((later - predicted.weights).astype(np.float32) @ self._single_features).T
        # By Woodbury's identity, as those atoms are fewer than the features.
        inner = rooted @ rooted.T + BACKWARD_RIDGE * np.eye(len(rooted))
        excess = (gaps - rooted.T @ solve_positive(inner, rooted @ gaps).astype(np.float32)) / BACKWARD_RIDGE
        weights = before.weights * np.maximum(1 + expect(excess).T, 0)
        return np.where(weights.sum(-1, keepdims=True) > 1e-3, weights, before.weights)

    def without(self, fold: int) -> "TrainingAtoms":
        fewer = replace(self, hidden_fold=fold)
        fewer.__dict__["own_features"] = self.own_features
        return fewer


class OnTrainingAtoms:
    """What every sum rule on the training states has in common."""

    atoms: TrainingAtoms
    extrapolates = False

    @property
    def resolution(self) -> Resolution:
        return self.atoms.resolution

    @property
    def cost(self) -> float:
        return 50 + len(self.atoms.folds) / 8

    def start(self, prior: Belief | None = None) -> Belief:
        return self.atoms.start(prior)
