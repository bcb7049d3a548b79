"""The embedding of an estimate's error given some features, by kernel Bayes' rule on held-out examples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.conditional import bayes_weights
from kbfilter.embeddings.features import LowRankFeatures

RIDGE = 3.0  # δ times the episodes: a place needs about so many of its own before it outweighs the prior


@stored("error-embedding")
@dataclass(frozen=True)
class ErrorEmbedding:
    """Σ_i w_i k(·, e_i) over example errors e_i, where w = L F (FᵀLF + δI)⁻¹ f (Xu, Chen, Doucet and Gretton 2022).

    F and f are the low-rank kernel features of the examples and of the new row, and L holds the prior weights. Those
    are equal among the examples in use, so this is also Eq. (2) of Kanagawa and Fukumizu (2014). The weights fade far
    from the examples, and whatever they lack of 1 stays with the prior.
    """

    errors: Array  # (coordinate, atom), whitened
    features: LowRankFeatures | None  # None where the examples came with none, so that the prior stands
    examples: Array  # (atom, rank) F
    episodes: float  # how many independent errors the examples are worth
    folds: Array  # (atom,)
    hidden_fold: int = -1

    def weights(self, features: Array) -> Array:
        """(row, atom), signed and summing to 1, from `features` (row, feature). Cost: O(atoms · rank) a row."""
        if self.features is None:
            return np.tile(self.prior, (len(features), 1))
        weights = self.features(features) @ self._operator.T
        return np.asarray(weights + (1 - weights.sum(1, keepdims=True)) * self.prior)

    def without(self, fold: int) -> "ErrorEmbedding":
        return replace(self, hidden_fold=fold)

    @cached_property
    def prior(self) -> Array:
        is_used = (self.folds != self.hidden_fold) | (self.folds == self.hidden_fold).all()
        return np.asarray(is_used / is_used.sum())

    @cached_property
    def _operator(self) -> Array:
        """(atom, rank). The rule is linear in f, so it is solved once."""
        return bayes_weights(
            self.prior, self.examples, np.eye(self.examples.shape[1]), RIDGE / self.episodes, clipped=True
        )
