"""Kernel Bayes' rule as published: no sensor density, only the examples' own observations."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.memo import Memo
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.conditional import bayes_weights
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.regression.ridge import equal_rows

Evidence = tuple[Array, Array, int] | None
LEAST_SIMILARITY = 1e-12


@stored("example-observations")
@dataclass(frozen=True)
class ExampleObservations:
    """One complete observation per atom, and their features under a kernel."""

    values: Array  # (atom, used channel)
    channels: Array  # the used channels
    size: int  # channels in all
    features: LowRankFeatures

    def prepare(self, observations: Array) -> list[Evidence]:
        """For each row: the examples' features, the row's own, and a number for the channels present."""
        readings = observations[:, self.channels].astype(float)
        evidence: list[Evidence] = [None] * len(readings)
        for rows in equal_rows(np.isfinite(readings)):
            if (seen := np.isfinite(readings[rows[0]])).any():
                features, examples = self.on(seen)
                for row, own in zip(rows, features(np.where(seen, readings[rows], 0.0)), strict=True):
                    evidence[row] = examples, own, hash(seen.tobytes())
        return evidence

    def on(self, seen: Array) -> tuple[LowRankFeatures, Array]:
        """Features that ignore the channels not `seen`, by setting them equal on both sides."""
        return self._patterns.get(seen.tobytes(), self._restricted)

    def _restricted(self, packed_seen: bytes) -> tuple[LowRankFeatures, Array]:
        features, seen = self.features, np.frombuffer(packed_seen, bool)
        if not seen.all():
            features = LowRankFeatures.fit(features.landmarks * seen, features.kernel, features.rank, 1e-6)
        return features, np.ascontiguousarray(features(self.values * seen), np.float32)

    def observe(self, belief: Belief) -> Belief:
        points = np.full((self.size, len(self.values)), np.nan)
        points[self.channels] = self.values.T
        return Belief(points, belief.weights)

    @cached_property
    def _patterns(self) -> Memo[bytes, tuple[LowRankFeatures, Array]]:
        return Memo(64)


@stored("bayes-update")
@dataclass(frozen=True)
class BayesUpdate:
    """See `bayes_weights`. A step costs O(n r²)."""

    examples: ExampleObservations
    ridge: float
    clipped: bool
    has_density = extrapolates = False
    cost = 0.0

    def prepare(self, observations: Array) -> list[Evidence]:
        return self.examples.prepare(observations)

    def apply(self, belief: Belief, evidence: Evidence) -> tuple[Belief, float]:
        if evidence is None:
            return belief, 0.0
        features, observed, _ = evidence
        similarity = max(float(belief.weights.astype(np.float32).dot(features).dot(observed)), LEAST_SIMILARITY)
        weights = bayes_weights(belief.weights, features, observed, self.ridge, self.clipped)
        total = weights.sum()
        # An observation unlike every example leaves weights that are all rounding, or that cancel out.
        is_sound = total > max(1e-9, 1e-3 * abs(weights).sum())
        return Belief(belief.points, weights / total, belief.kernel) if is_sound else belief, math.log(similarity)

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        return self.examples.observe(belief)

    def without(self, fold: int) -> "BayesUpdate":
        return self  # a hidden atom has no prior weight, and so gets none
