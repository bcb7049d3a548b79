"""A sensor for continuous readings: a trend in the state, plus the embedded residuals."""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import wrap, wrap_where
from kbfilter.models.examples import Pairs
from kbfilter.regression.noise import ChannelNoise
from kbfilter.regression.products import Units
from kbfilter.regression.ridge import equal_rows
from kbfilter.regression.trend import Trend, fit_trend


@stored("reading-sensor")
@dataclass(frozen=True)
class ReadingSensor:
    channels: Array
    trend: Trend
    noise: ChannelNoise

    @classmethod
    def fit(cls, pairs: Pairs, channels: Array, angles: Array) -> "ReadingSensor":
        states, readings = pairs.states, pairs.observations[channels]
        units = pairs.units and Units(*(part[channels] for part in pairs.units))
        trend, residuals = fit_trend(states, pairs.state_angles, pairs.folds, readings, angles, pairs.rank, 0, units)
        # A rounded reading says nothing finer than its last digit.
        digits = np.array([np.median(np.diff(np.unique(r[np.isfinite(r)]))) for r in readings])
        least = np.maximum(0.5 * digits / np.median(trend(states)[1], axis=1), 0.05)
        return cls(channels, trend, ChannelNoise.fit(residuals, least))

    @property
    def is_curved(self) -> bool:
        return not self.trend.extrapolates

    def respond(self, points: Array) -> tuple[Array, ...]:
        centre, spread = (part.astype(np.float32, copy=False) for part in self.trend(points))
        return centre, 1 / spread, np.log(spread)

    def log_likelihood(self, response: tuple[Array, ...], observations: Array) -> Array:
        readings = observations.take(self.channels, 1)
        present = readings == readings
        if np.count_nonzero(present) == present.size:
            return self._complete(response, readings, np.arange(len(self.channels)))
        logs = np.zeros((len(readings), response[0].shape[1]), np.float32)
        for rows in equal_rows(present):
            seen = np.flatnonzero(present[rows[0]])
            logs[rows] = self._complete(tuple(part[seen] for part in response), readings[rows][:, seen], seen)
        return logs

    def misses(self, response: tuple[Array, ...], observations: Array) -> tuple[Array, Array]:
        centre, sharpness, _ = response
        errors = wrap_where(self.trend.angles[:, None], observations[:, self.channels, None] - centre)
        return errors, self.noise.variances / sharpness**2

    def residuals(self, points: Array, observations: Array) -> Array:
        centre, spread = self.trend(points)
        errors = observations[:, self.channels].T - centre
        return np.asarray(wrap_where(self.trend.angles[:, None], errors) / spread)

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        centre, spread = self.trend(points)
        return np.asarray(centre + spread * self.noise.sample(points.shape[1], rng))

    def readings(self, observations: Array) -> Array:
        return observations[:, self.channels]

    def moments(self, points: Array) -> tuple[Array, Array]:
        return self.trend(points)

    def without(self, fold: int) -> "ReadingSensor":
        return replace(self, trend=self.trend.without(fold))

    def _complete(self, response: tuple[Array, ...], readings: Array, seen: Array) -> Array:
        centre, sharpness, log_spread = response
        residuals = readings[..., None] - centre
        if self.trend.has_angles:
            angles = self.trend.angles[seen]
            residuals[:, angles] = wrap(residuals[:, angles])
        residuals *= sharpness
        return np.asarray(self.noise.log_density(residuals, seen) - log_spread.sum(0))
