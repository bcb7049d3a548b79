"""Bayes' rule with a sensor density: multiply each atom's weight by its likelihood."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array, blocks, systematic_indices
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.models.sensor import SensorBank

DEEPEST = -50.0  # keeps single precision clear of underflow
DRAWS = 2048


Likelihood = tuple[Array, Array, float]
"""Each atom's likelihood relative to the peak, tempered and plain, and the log of that peak."""

Evidence = tuple[Array, Likelihood | Array | None]
"""An observation, with either its likelihood at the fixed atoms, or its extra noise, or neither."""


@stored("density-update")
@dataclass(frozen=True)
class DensityUpdate:
    sensor: SensorBank
    power: float = 1.0  # below 1, it discounts errors that persist from row to row
    atoms: Array | None = None  # the transition's fixed atoms, whose likelihoods are computed ahead
    has_density = True

    @property
    def extrapolates(self) -> bool:
        return not any(part.is_curved for part in self.sensor.parts)

    @property
    def cost(self) -> float:
        return 0.004 * (1 + self.sensor.size) + (self.sensor.cost if self.atoms is None else 0)

    def prepare(self, observations: Array) -> list[Evidence]:
        observations = observations.astype(np.float32)
        if self.atoms is None:
            return [(row, None) for row in observations]
        count = self.atoms.shape[1]
        parts = blocks(len(observations), count * observations.shape[1], cells=400_000)
        ahead = (row for part in parts for row in self._likelihoods(self._responses, observations[part], count))
        return list(zip(observations, ahead, strict=True))

    def prepare_noisy(self, observations: Array, extra_noise: Array) -> list[Evidence]:
        rows = zip(self.prepare(observations), extra_noise.astype(np.float32), strict=True)
        return [(evidence[0], extra) if extra.any() else evidence for evidence, extra in rows]

    def apply(self, belief: Belief, evidence: Evidence) -> tuple[Belief, float]:
        (observation, likelihood), is_fixed = evidence, belief.points is self.atoms
        if not (is_fixed and isinstance(likelihood, tuple)):
            responses = self._responses if is_fixed else self.sensor.respond(belief.points)
            extra = likelihood[None] if isinstance(likelihood, np.ndarray) else None
            (likelihood,) = self._likelihoods(responses, observation[None], len(belief.weights), extra)
        tempered, plain, log_peak = likelihood
        total = belief.weights.dot(tempered)
        weights = belief.weights * tempered
        weights /= total
        fit = total if self.power == 1 else belief.weights.dot(plain)
        return Belief(belief.points, weights, belief.kernel), log_peak + math.log(fit)

    def observe(self, belief: Belief, rng: np.random.Generator) -> Belief:
        points = belief.points[:, systematic_indices(belief.weights, DRAWS)]
        return Belief(self.sensor.sample(points, rng), np.full(DRAWS, 1 / DRAWS))

    def without(self, fold: int) -> "DensityUpdate":
        return replace(self, sensor=self.sensor.without(fold))

    @cached_property
    def _responses(self) -> list[Any]:
        assert self.atoms is not None
        return self.sensor.respond(self.atoms.astype(float))

    def _likelihoods(
        self, responses: list[Any], observations: Array, atoms: int, extra_noise: Array | None = None
    ) -> list[Likelihood]:
        logs = self.sensor.log_likelihood(responses, observations, atoms, extra_noise)
        peaks = logs.max(1, keepdims=True)
        logs -= peaks
        plain = np.exp(np.maximum(logs, DEEPEST))
        tempered = plain if self.power == 1 else np.exp(np.maximum(logs * self.power, DEEPEST))
        return list(zip(tempered, plain, peaks[:, 0].tolist(), strict=True))
