"""The training states as fixed atoms with signed weights, which all the published rules share."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.belief import Belief, Grain
from kbfilter.core.conditional import bayes_weights, ridge_smoother
from kbfilter.core.features import LowRankFeatures
from kbfilter.core.kernels import GaussianKernel
from kbfilter.core.space import TURN

RETRACE_RIDGE = 3e-3


def standard_kernel(width: Array | float, angles: Array) -> GaussianKernel:
    return GaussianKernel(width, period=np.where(angles, TURN, np.nan) if angles.any() else None)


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

    @cached_property
    def grain(self) -> Grain:
        size, count = self.points.shape
        return Grain(np.full(size, 0.005), np.full(size, count ** (-1 / size)), 1.0, 384)

    def smoother_of(self, features: Array) -> Array:
        return ridge_smoother(features * self.shown[:, None], self.shown.sum() * self.ridge)

    def start(self, prior: Belief | None) -> Belief:
        if prior is None:
            return Belief(self.points, self.shown / self.shown.sum())
        return self.believe(self.smoother @ (prior.weights @ self.features(prior.points.T)))

    def believe(self, weights: Array) -> Belief:
        """Normalise. Weights that cancel out know nothing, and give way to the prior."""
        total = weights.sum()
        return Belief(self.points, weights / total) if total > 1e-3 * abs(weights).sum() else self.start(None)

    def retrace(self, prior: Array, successors: Array, later: Array) -> Array:
        """The kernel Bayes smoother (Nishiyama et al. 2016). `successors` are the features of where each atom went."""
        prior = np.maximum(prior, 0) + 1e-12
        weights = bayes_weights(
            prior / prior.sum(), successors, (later @ self.own_features).T, RETRACE_RIDGE, True
        ).T
        return np.where(weights.sum(-1, keepdims=True) > 1e-9, weights, prior)

    def without(self, fold: int) -> "TrainingAtoms":
        fewer = replace(self, hidden_fold=fold)
        fewer.__dict__["own_features"] = self.own_features
        return fewer
