"""The update for a series with no true states, where an observation is the state itself."""

import math
from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array, log_sum_exp
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.space import Space

WIDTH = 0.2  # of the predictive spread
FREEDOM = 6


@stored("reveal-update")
@dataclass(frozen=True)
class RevealUpdate:
    """Atoms that foresaw the value gain weight, which settles any earlier gaps. Then every atom takes the value."""

    states: Space
    observations: Space
    has_density = extrapolates = True
    cost = 0.0

    def prepare(self, observations: Array) -> list[Array]:
        return list(self.states.standardise(self.observations.restore(observations)))

    def apply(self, belief: Belief, evidence: Array) -> tuple[Belief, float]:
        size, seen = self.states.size, np.flatnonzero(np.isfinite(evidence))
        if not len(seen):
            return belief, 0.0
        gaps = self.states.difference(evidence, belief.points[:size].T).T[seen]
        spreads = np.sqrt((gaps - (gaps @ belief.weights)[:, None]) ** 2 @ belief.weights)
        widths = WIDTH * len(seen) ** 0.5 * spreads[:, None] + 1e-6
        height = math.lgamma((FREEDOM + 1) / 2) - math.lgamma(FREEDOM / 2) - math.log(FREEDOM * math.pi) / 2
        logs = (height - np.log(widths) - (FREEDOM + 1) / 2 * np.log1p((gaps / widths) ** 2 / FREEDOM)).sum(0)
        logs += np.log(belief.weights + 1e-38)
        total = float(log_sum_exp(logs, 0))
        points = belief.points.copy()
        points[seen] = evidence[seen, None]
        points[seen - size] = 0  # see `LagMotion` for what follows the value
        if len(points) > 2 * size:
            points[size + seen] += gaps
        rescaling = float(np.log(self.observations.scale / self.states.scale)[seen].sum())
        return Belief(points, np.exp(logs - total).astype(np.float32), belief.kernel), total + rescaling

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        return Belief(
            self.observations.standardise(self.states.restore(belief.points[: self.states.size].T)).T, belief.weights
        )

    def without(self, fold: int) -> "RevealUpdate":
        return self
