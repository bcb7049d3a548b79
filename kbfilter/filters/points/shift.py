"""Move the atoms towards the observation, where reweighting would leave too few of them.

This is the kernel Kalman rule with a linear kernel, better known as the ensemble Kalman update. It keeps only one
mode, but its error does not grow exponentially with the number of state coordinates.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.filters.points.update import DensityUpdate

GATE = 6.0  # standard deviations; past this, a linear correction cannot be trusted


@stored("shift-update")
@dataclass(frozen=True)
class ShiftUpdate:
    density: DensityUpdate
    has_density = True

    @property
    def extrapolates(self) -> bool:
        return self.density.extrapolates

    def prepare(self, observations: Array) -> list[Array]:
        return list(observations)

    def apply(self, belief: Belief, evidence: Array) -> tuple[Belief, float]:
        points, weights = belief.points, belief.weights
        expected = self.density.sensor.sample(
            points, np.random.default_rng(zlib.crc32(np.nan_to_num(evidence).tobytes()))
        )
        seen = np.isfinite(evidence + expected[:, 0])
        misses = evidence[seen, None] - expected[seen]
        miss = misses @ weights
        weighted = (misses - miss[:, None]) * weights
        covariance = weighted @ misses.T + 1e-9 * np.eye(len(miss))
        if not seen.any() or (miss**2 > GATE**2 * covariance.diagonal()).any():
            return self.density.apply(belief, (evidence, None))
        gain = np.linalg.solve(covariance, weighted @ points.T).T
        fit = miss @ np.linalg.solve(covariance, miss) + np.linalg.slogdet(2 * np.pi * covariance)[1]
        return Belief((points - gain @ misses).astype(np.float32), weights, belief.kernel), -0.5 * float(fit)

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        return self.density.observe(belief, rng)

    def without(self, fold: int) -> "ShiftUpdate":
        return ShiftUpdate(self.density.without(fold))
