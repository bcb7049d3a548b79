"""A sensor whose readings pile up at the ends of its range, as they do at full scale or at a detection floor."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.models.counts import CountSensor
from kbfilter.models.examples import Pairs
from kbfilter.models.readings import ReadingSensor

LEAST_PILE = 10
LEAST_INSIDE = 30


def piled_ends(readings: Array) -> Array:
    """(2, channel): each channel's least and greatest value where readings pile up on it, and otherwise NaN."""
    ends = np.full((2, len(readings)), np.nan)
    for channel, column in enumerate(readings):
        values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        if len(values) > 4 and counts[1:-1].sum() >= LEAST_INSIDE:
            is_pile = counts[[0, -1]] >= np.maximum(LEAST_PILE, 3 * counts[[1, -2]])
            ends[is_pile, channel] = values[[0, -1]][is_pile]
    return ends


@stored("saturating-sensor")
@dataclass(frozen=True)
class SaturatingSensor:
    """Whether a reading is at an end is a yes-or-no channel of its own. The rest are ordinary readings."""

    channels: Array
    ends: Array  # (2, channel)
    inside: ReadingSensor
    at_end: CountSensor

    @classmethod
    def fit(cls, pairs: Pairs, channels: Array, angles: Array, ends: Array) -> "SaturatingSensor":
        inside, flags = (pairs._replace(observations=part.T) for part in _split(pairs.observations[channels].T, ends))
        at_end, _ = CountSensor.fit(flags, np.flatnonzero(np.isfinite(ends)))
        return cls(channels, ends, ReadingSensor.fit(inside, np.arange(len(channels)), angles), at_end)

    @property
    def is_curved(self) -> bool:
        return True

    @property
    def cost(self) -> float:
        return self.inside.cost + self.at_end.cost

    def respond(self, points: Array) -> tuple[Any, Any]:
        return self.inside.respond(points), self.at_end.respond(points)

    def log_likelihood(self, response: tuple[Any, Any], observations: Array) -> Array:
        inside, flags = _split(observations[:, self.channels], self.ends)
        return np.asarray(
            self.inside.log_likelihood(response[0], inside) + self.at_end.log_likelihood(response[1], flags)
        )

    def misses(self, response: tuple[Any, Any], observations: Array) -> tuple[Array, Array]:
        return self.inside.misses(response[0], observations[:, self.channels])

    def residuals(self, points: Array, observations: Array) -> Array:
        return self.inside.residuals(points, _split(observations[:, self.channels], self.ends)[0])

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        readings = np.fmin(np.fmax(self.inside.sample(points, rng), self.ends[0, :, None]), self.ends[1, :, None])
        for flag, is_at_end in zip(self.at_end.channels, self.at_end.sample(points, rng) > 0, strict=True):
            readings[flag % len(self.channels), is_at_end] = self.ends.flat[flag]
        return np.asarray(readings)

    def readings(self, observations: Array) -> Array:
        return _split(observations[:, self.channels], self.ends)[0]

    def moments(self, points: Array) -> tuple[Array, Array]:
        return self.inside.moments(points)

    def without(self, fold: int) -> "SaturatingSensor":
        return replace(self, inside=self.inside.without(fold), at_end=self.at_end.without(fold))


def _split(readings: Array, ends: Array) -> tuple[Array, Array]:
    """Readings (row, channel) with the ends blanked, and flags (row, 2 × channel) for low, then high if not low."""
    is_low, is_high = readings.astype(np.float32) == ends[:, None].astype(np.float32)  # as point atoms read them
    is_missing = np.isnan(readings)
    flags = np.where(np.hstack([is_missing, is_missing | is_low]), np.nan, np.hstack([is_low, is_high]))
    return np.where(is_low | is_high, np.nan, readings), flags.astype(readings.dtype)
