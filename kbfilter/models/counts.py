"""A sensor for counts and for yes-or-no readings, with a learned log rate."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import expit, gammaln

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.models.examples import Pairs
from kbfilter.regression.basis import Basis, Regression
from kbfilter.regression.lengths import tune_design

SHAPES = np.array([0.25, 0.5, 1, 2, 4, 8, 16, 50, 1000])
NEWTON_STEPS = 5
RANK = 96
SHRINKAGE = 0.15


@stored("count-sensor")
@dataclass(frozen=True)
class CountSensor:
    """Negative binomial counts, of variance rate + rate² / shape. A channel of 0s and 1s is Bernoulli.

    Both have a log likelihood that is linear in the count, so a block of rows costs one matrix product.
    """

    channels: Array
    log_rate: Regression  # the log odds, for a Bernoulli channel; then the probes of its error
    log_range: Array  # (3, channel, 1): least, most and usual
    shape: Array  # (channel, 1)
    is_binary: Array  # (channel, 1)

    @classmethod
    def fit(cls, pairs: Pairs, channels: Array) -> tuple["CountSensor", Array]:
        """Also returns each channel's held-out variance, as a multiple of a Poisson count's."""
        counts = pairs.observations[channels]
        present, known = np.isfinite(counts), np.nan_to_num(counts)
        is_binary = known.max(1, keepdims=True) <= 1
        usual = known.sum(1, keepdims=True) / present.sum(1, keepdims=True)
        log_range = np.log([0.03 * usual.clip(max=0.3), np.where(is_binary, 200, known.max(1, keepdims=True) + 1)])

        def rate_of(logs: Array) -> Array:
            return np.asarray(np.where(is_binary, expit(logs), np.exp(logs)))

        design = tune_design(
            Basis.linear(pairs.states, pairs.state_angles), pairs.states, pairs.folds, np.sqrt(counts), RANK
        )
        # On the log scale a rate is smoother than its root, and its prior spread is about 1.5.
        design = replace(design.with_basis(0.8 * design.basis.rates, design.basis.centres), ridges=np.array([1, 0.3]))
        logs, choices, shape = np.log((known + 3 * usual) / 4), None, np.full(usual.shape, SHAPES[-1])
        for step in range(NEWTON_STEPS):
            rate = rate_of(logs)
            slope = np.where(is_binary, rate * (1 - rate), rate)
            weights = present * slope / np.where(is_binary, 1, 1 + rate / shape)
            # The first steps only find the neighbourhood, so they keep the usual penalty.
            fit = design.solve(logs + (known - rate) / slope, weights, near=choices, search=step >= 2)
            choices = fit.choices
            logs = (fit.coefficients[-1] @ design.features).clip(log_range[0] - 2, log_range[1])
            held_out = rate_of(fit.held_out.clip(*log_range))
            shape = _best_shape(known, present, held_out) if step in (1, NEWTON_STEPS - 1) else shape
        excess = (present * (known - held_out) ** 2).sum(1) / (present * held_out).sum(1)
        log_range = np.r_[log_range, np.log(usual / np.where(is_binary, 1 - usual, 1))[None]]
        log_rate = design.regression(np.concatenate([fit.coefficients, design.probes(weights.mean(0))], 1))
        sensor = cls(channels, log_rate, log_range.astype(np.float32), shape.astype(np.float32), is_binary)
        return sensor, np.where(is_binary[:, 0], 1, excess)

    @property
    def is_curved(self) -> bool:
        return True

    @property
    def cost(self) -> float:
        return self.log_rate.cost + 0.012 * len(self.channels)

    def respond(self, points: Array) -> tuple[Array, ...]:
        """The log likelihood's slope in the count, stacked on its value at zero."""
        logs = self._logs(points, np.float32)
        shape = np.where(self.is_binary, 1, self.shape)
        softened = np.log1p(np.exp(logs) / shape)
        return (np.concatenate([logs - ~self.is_binary * softened, -shape * softened]),)

    def log_likelihood(self, response: tuple[Array, ...], observations: Array) -> Array:
        counts, shape = observations[:, self.channels], self.shape.T
        # A count far beyond anything seen is a fault of the sensor, and says nothing about the state.
        present = (counts >= 0) & (counts <= 3 * np.exp(self.log_range[1].T) + 10)
        faults = (np.isfinite(counts) & ~present).sum(1, keepdims=True)
        counts = np.where(present, counts, 0)
        constant = _log_normaliser(counts.astype(float), shape.astype(float)) @ ~self.is_binary - 30.0 * faults
        return np.asarray(np.concatenate([counts, present], 1) @ response[0] + constant.astype(np.float32))

    def residuals(self, points: Array, observations: Array) -> Array:
        rate = np.exp(self._logs(points))
        rate = np.where(self.is_binary, rate / (1 + rate), rate)
        return np.asarray((observations[:, self.channels].T - rate) / np.sqrt(rate + 0.1))

    def readings(self, observations: Array) -> Array:
        return observations[:, self.channels]

    def moments(self, points: Array) -> tuple[Array, Array]:
        """The mean and standard deviation (channel, point)."""
        rate = np.exp(self._logs(points))
        mean = np.where(self.is_binary, rate / (1 + rate), rate)
        # A Gaussian would take a rare count for an outlier, so none is narrower than this.
        return mean, np.sqrt(mean + mean**2 * np.where(self.is_binary, -1, 1 / self.shape) + 0.05)

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        rate = np.exp(self._logs(points))
        counts = rng.poisson(rng.gamma(self.shape, rate / self.shape))
        return np.asarray(np.where(self.is_binary, rng.random(rate.shape) * (1 + rate) < rate, counts), float)

    def _logs(self, points: Array, dtype: DTypeLike = float) -> Array:
        """Where the fit is unsure of itself, each rate returns to its channel's average."""
        return _shrunk(self.log_rate(points), self.log_range).astype(dtype, copy=False)

    def without(self, fold: int) -> "CountSensor":
        return replace(self, log_rate=self.log_rate.without(fold))


@compiled
def _shrunk(outputs: Array, log_range: Array) -> Array:
    """`outputs` (output, point) are the log rates, and then the probes of their error."""
    channels, count = log_range.shape[1], outputs.shape[1]
    logs, kept = np.empty((channels, count)), np.zeros(count)
    for probe in range(channels, len(outputs)):
        for n in range(count):
            kept[n] += SHRINKAGE * outputs[probe, n] ** 2
    for n in range(count):
        kept[n] = 1 / (1 + kept[n] ** 2)
    for c in range(channels):
        least, most, usual = log_range[0, c, 0], log_range[1, c, 0], log_range[2, c, 0]
        for n in range(count):
            logs[c, n] = usual + kept[n] * (min(max(outputs[c, n], least), most) - usual)
    return logs


def _log_normaliser(counts: Array, shape: Array) -> Array:
    return np.asarray(gammaln(counts + shape) - gammaln(shape) - gammaln(counts + 1) - counts * np.log(shape))


def _best_shape(counts: Array, present: Array, rate: Array) -> Array:
    scores = []
    values, which = np.unique(counts, return_inverse=True)
    for shape in SHAPES:
        logs = _log_normaliser(values, shape)[which] - (counts + shape) * np.log1p(rate / shape)
        scores.append((present * logs).sum(1))
    scores[-1] += 2  # Poisson, unless the counts say otherwise
    return np.asarray(SHAPES[np.argmax(scores, 0), None])
