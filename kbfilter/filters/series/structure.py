"""The linear model of one channel, for many settings of its parameters at once. Each setting is a member.

    z[t] = level[t] + drift·t + Σ harmonics + cycle[t] + β·controls[t] + noise
    level[t] = level[t−1] + slope[t−1] + shock          slope[t] = damping·slope[t−1] + shock
    cycle[t] = Σ weight[k]·cycle[t−k] + γ·controls[t] + shock

This is Harvey's structural model, where z is a power of the reading and each harmonic's two coefficients wander.
The state is the level, the slope, the cycle's lags, the drift, β, γ and then the harmonics.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.series.kalman import CYCLE, LEVEL, SLOPE, Inputs, System, forward
from kbfilter.filters.series.power import Power
from kbfilter.filters.series.seasons import season_times, waves

DIFFUSE = 1e7  # the variance of a level that has not been seen yet, in units of one step's
OUTLIER = 3.0  # standard deviations
VAGUE = 4.0  # steps' variances; a prediction with more is of a point of a peaked season that has not been seen yet


class Parameters(NamedTuple):
    """Each is (member,) and unbounded. A variance is a logarithm, in units of about one step's variance."""

    noise: Array  # the variances of the shocks, which are then scaled to sum to 1
    level: Array
    cycle: Array
    slope: Array
    damping: Array  # a logit
    drift: Array  # the prior variance of the drift
    season: Array  # of the harmonics, as a multiple of their rough powers
    season_change: Array  # the variance of the season's change in one period
    effect: Array  # the prior variance of the controls' coefficients
    exponent: Array  # of the power transform, clipped to between 0 and 1
    forgetting: Array  # the logit of the rate at which the scale is forgotten
    settled: Array  # above 0, the level is a constant that all runs share, and there is no slope or drift


@stored("structure-moments")
@dataclass(frozen=True)
class Moments:
    """What the members know after a row; see `kalman.forward`."""

    gaussians: Array
    scales: Array


@stored("structure")
@dataclass(frozen=True)
class Structure:
    draws: Array  # (member, parameter): the `Parameters`, then the cycle's partial autocorrelations, before a tanh
    scales: Array  # (member,) the usual variance of a step
    power: Power
    periods: Array  # (harmonic,) of the season that each belongs to
    frequencies: Array  # (harmonic,)
    strengths: Array  # (harmonic,) rough powers, in units of about one step's variance
    controls: int
    confidence: float = 1.0  # how many rows the usual scale is worth at the start of a run
    learned: Array | None = None  # (member, constant, 2): a mean and a variance from training, or else NaN
    turning: Array | None = None  # (member,) the variance of the drift's shock at a row with no reading
    week: float = 0.0  # in rows, if the daily and weekly seasons keep the local clock
    is_peaked: bool = False  # the harmonics' prior is widened for rare peaks, so it is far too wide for most rows

    def __len__(self) -> int:
        return len(self.draws)

    def __getitem__(self, members: Array) -> "Structure":
        learned = None if self.learned is None else self.learned[members]
        turning = None if self.turning is None else self.turning[members]
        return replace(self, draws=self.draws[members], scales=self.scales[members], learned=learned, turning=turning)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(*self.draws.T[: len(Parameters._fields)])

    @cached_property
    def transform(self) -> Power:
        return self.power.raised(self.parameters.exponent.clip(0, 1))

    @property
    def drift(self) -> int:
        """The drift's place in the state, and so the number of coordinates that move."""
        return CYCLE + int(self.draws.shape[1]) - len(Parameters._fields)

    @property
    def first_harmonic(self) -> int:
        return self.drift + 1 + 2 * self.controls

    @property
    def size(self) -> int:
        return self.first_harmonic + 2 * len(self.frequencies)

    @property
    def constants(self) -> Array:
        """The coordinates whose values may carry over from training: the level, the drift, β and γ."""
        return np.asarray(np.r_[LEVEL, self.drift : self.first_harmonic])

    def inputs(self, rows: Rows, times: Array, leads: Array | None = None) -> Inputs:
        """`times` (row,) counts the steps since the run began, and `leads` those that the local clock has gained."""
        design, drives = np.zeros((2, len(rows), self.size))
        direct = self.drift + 1
        design[:, LEVEL], design[:, CYCLE], design[:, self.drift] = 1, 1, times
        design[:, direct : direct + self.controls] = rows.controls
        drives[:, direct + self.controls : self.first_harmonic] = rows.controls
        clocks = times if leads is None else season_times(times, leads, self.periods, self.week)
        design[:, self.first_harmonic :] = waves(clocks, self.frequencies)
        return Inputs(design, drives, np.array(rows.elapsed, float))

    def start(self) -> Moments:
        freedom = np.minimum(self.confidence, 1 / expit(self.parameters.forgetting))
        return Moments(self.system.initial, np.column_stack([freedom, freedom * self.scales, np.zeros((len(self), 3))]))

    def filter(
        self, before: Moments, images: Array, inputs: Inputs, links: Array | None = None, outlier: float = OUTLIER
    ) -> tuple[Array, Moments]:
        """The records of the transformed readings (member, row), and the moments after them."""
        after = Moments(before.gaussians.copy(), before.scales.copy())
        links = np.empty((len(self), 0, self.size)) if links is None else links
        images = np.ascontiguousarray(images)
        return forward(images, inputs, self.system, after.gaussians, after.scales, links, outlier), after

    @cached_property
    def system(self) -> System:
        own, members, moving, size = self.parameters, len(self), self.drift, self.size
        roams = own.settled < 0
        shocks = np.exp(np.array([own.noise, own.level, own.cycle, own.slope]).clip(-25, 25))
        shocks[[1, 3]] *= roams
        noise, level, cycle, slope = shocks / shocks.sum(0)
        damping = expit(own.damping.clip(max=6))
        weights, covariances = _autoregression(np.tanh(self.draws[:, len(own) :].clip(-7, 7)))

        blocks = np.zeros((members, moving, moving))
        blocks[:, LEVEL, [LEVEL, SLOPE]], blocks[:, SLOPE, SLOPE], blocks[:, CYCLE, CYCLE:] = 1, damping, weights
        blocks[:, CYCLE + 1 :, CYCLE:-1] = np.eye(moving - CYCLE - 1)

        wander, variances, means = np.zeros((3, members, size))
        shares = self.strengths / ((self.periods == self.periods[:, None]) @ self.strengths)
        wander[:, LEVEL], wander[:, SLOPE], wander[:, CYCLE] = level, slope, cycle
        wander[:, self.first_harmonic :] = np.outer(np.exp(own.season_change), (shares / self.periods).repeat(2))
        variances[:, LEVEL], variances[:, SLOPE] = DIFFUSE, slope / (1 - damping**2)
        variances[:, moving] = np.exp(own.drift) * roams
        variances[:, moving + 1 : self.first_harmonic] = np.exp(own.effect)[:, None]
        variances[:, self.first_harmonic :] = np.outer(np.exp(own.season), self.strengths.repeat(2))
        variances[:, LEVEL] += 100 * variances[:, self.first_harmonic :].sum(1)
        if self.learned is not None:
            mean, variance = self.learned.transpose(2, 0, 1)
            means[:, self.constants] = np.nan_to_num(mean)
            variances[:, self.constants] = np.where(np.isnan(variance), variances[:, self.constants], variance)

        initial, shared = np.zeros((members, size, size + 1)), np.zeros((members, size), bool)
        initial[:, np.arange(size), np.arange(size)], initial[..., size] = variances, means
        driven = (variances + means**2 / self.scales[:, None])[:, moving + 1 + self.controls : self.first_harmonic]
        initial[:, CYCLE:moving, CYCLE:moving] = (cycle + driven.sum(1))[:, None, None] * covariances
        shared[:, moving : self.first_harmonic], shared[:, LEVEL] = True, ~roams
        turning = np.zeros(members) if self.turning is None else self.turning
        vague = VAGUE if self.is_peaked else np.inf
        return System(
            blocks, wander, noise + 1e-9, self.scales, expit(-own.forgetting), initial, shared, turning, vague
        )


def _autoregression(partials: Array) -> tuple[Array, Array]:
    """The weights (member, lag) and the stationary covariance of the lags, for shocks of variance 1.

    By the Durbin-Levinson recursion from the partial autocorrelations (member, lag).
    """
    members, order = partials.shape
    weights, correlations, left = np.zeros((members, order)), np.ones((members, order + 1)), np.ones(members)
    for k, partial in enumerate(partials.T):
        correlations[:, k + 1] = (weights[:, :k] * correlations[:, k:0:-1]).sum(1) + partial * left
        weights[:, :k] -= partial[:, None] * weights[:, :k][:, ::-1]
        weights[:, k], left = partial, left * (1 - partial**2)
    lags = np.arange(order)
    return weights, correlations[:, abs(lags - lags[:, None])] / left[:, None, None]
