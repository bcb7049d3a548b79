"""A sensor for continuous readings: a trend in the state, plus the embedded residuals."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import wrap_where
from kbfilter.models.examples import Pairs
from kbfilter.regression.noise import ChannelNoise
from kbfilter.regression.tiles import Exact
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
        units = pairs.units and pairs.units.of(channels)
        trend, residuals = fit_trend(states, pairs.state_angles, pairs.folds, readings, angles, pairs.rank, 0, units)
        # A rounded reading says nothing finer than its last digit.
        digits = np.array([np.median(np.diff(np.unique(r[np.isfinite(r)]))) for r in readings])
        least = np.maximum(0.5 * digits / np.median(trend(states)[1], axis=1), 0.05)
        return cls(channels, trend, ChannelNoise.fit(residuals, pairs.folds, least))

    @property
    def is_curved(self) -> bool:
        return not self.trend.extrapolates

    @property
    def cost(self) -> float:
        return self.trend.cost

    def respond(self, points: Array) -> Array:
        """Points in single precision are particles, which come anew at every step, and may be read from tiles."""
        response = np.empty((3, len(self.channels), points.shape[1]), np.float32)
        response[0], response[1] = (self._tiled if points.dtype == np.float32 else self.trend)(points)
        np.log(response[1], out=response[2])
        np.reciprocal(response[1], out=response[1])
        return response

    def log_likelihood(self, response: Array, observations: Array) -> Array:
        readings = observations.take(self.channels, 1).astype(np.float32, copy=False)
        return self.noise.log_density(readings, response, self.trend.angles)

    def misses(self, response: Array, observations: Array) -> tuple[Array, Array]:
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
        return replace(self, trend=self.trend.without(fold), noise=self.noise.without(fold))

    @cached_property
    def _tiled(self) -> Exact:
        return self.trend.tiled(self.noise.detail)
