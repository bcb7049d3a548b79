"""A learned joint embedding, behind the `Sensor` protocol."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift, wrap_where
from kbfilter.models.joint.branches import Branches
from kbfilter.models.joint.patches import Patches

REACH = 30.0  # standard deviations; beyond, nothing changes but the risk of overflow


@stored("joint-sensor")
@dataclass(frozen=True)
class JointSensor:
    coordinates: Array  # those of the state that the observation depends on
    angles: Array  # (coordinate,) which of those are angles
    atoms: Patches | Branches
    fold_atoms: tuple[Patches | Branches, ...]  # each fitted without that fold's rows
    cost = 0.3

    @property
    def channels(self) -> Array:
        return self.atoms.layout.channels.ravel()

    @property
    def is_curved(self) -> bool:
        return True

    def respond(self, points: Array) -> Any:
        return self.atoms.respond(self._inputs(points))

    def log_likelihood(self, response: Any, observations: Array) -> Array:
        layout = self.atoms.layout
        cells = layout.read(observations)
        return np.asarray(self.atoms.log_density(response, cells) - layout.log_stretch(cells)[:, None])

    def moments(self, points: Array) -> tuple[Array, Array]:
        """The mean and the spread (own channel, point) of a reading. Sorted detections are taken as unsorted."""
        layout, inputs = self.atoms.layout, self._inputs(points)
        parts = [self.atoms.moments(inputs[part]) for part in blocks(len(inputs), 1, 256)]
        mean, variance = (np.concatenate(part)[:, None] for part in zip(*parts, strict=True))
        return layout.write(mean), (np.sqrt(variance) * layout.scale).reshape(len(mean), -1).T

    def readings(self, observations: Array) -> Array:
        return observations[:, self.channels]

    def residuals(self, points: Array, observations: Array) -> Array:
        layout, (mean, spread) = self.atoms.layout, self.moments(points)
        angles = np.resize(np.r_[layout.angles, np.zeros(len(layout.is_binary), bool)], len(mean))
        errors = wrap_where(angles[:, None], self.readings(observations).T - mean) / spread
        # The least of several is low at every visit to a place, which would pass for an error that persists.
        return np.full(errors.shape, np.nan) if layout.order else np.asarray(errors)

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        return self.atoms.layout.write(self.atoms.sample(self._inputs(points), rng))

    def without(self, fold: int) -> "JointSensor":
        return replace(self, atoms=self.fold_atoms[fold])

    def _inputs(self, points: Array) -> Array:
        return lift(points[self.coordinates].astype(float), self.angles).T.clip(-REACH, REACH)
