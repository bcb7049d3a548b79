"""The one place that sets a mix's shares and widths, from signs that need no true states.

    log share_m = a_m − κ · tanh(2 · relative misfit_m) − γ · log(variance_m / its usual one) + constant
    log width_m = w_m + b · log(1 + 2 · the mix's excess misfit) + c · log(1 + disagreement) + e · tanh(distance)

A member's *misfit* is the running average of the nats per channel by which its log likelihood falls short of what it
scored on held-out rows. So shares follow the day (dynamic model averaging; Raftery, Kárný and Ettler 2010), and a hard
day widens every density (adaptive inflation; Anderson 2007). A member whose own variance has grown, as in a gap, yields
to the others, and one that has made more of later rows or of a known state gains. *Disagreement* is the variance
between the members' means over that within them, and *distance* is how far their mean lies beyond the training states.

An average errs less than its members do, but their plain mixture is wider than any of them (Gneiting and Ranjan 2013).
So each density is pulled some of the way to the common mean. Last, each is a scale mixture, which gives it heavy tails.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.filters.monitor import OUTLIER, Monitor
from kbfilter.recovery.cloud import Cloud
from kbfilter.recovery.estimate import Mix, Widening

RATE = 0.02  # of the misfit's running average
MOST_EXCESS = 1.25  # nats per channel
SUREST = 0.1  # of its usual variance; a member gains little share by claiming less
REACH = 0.2  # the unit of distance, in standard deviations of the training states
MOST_DISAGREEMENT = 30.0
LEAST_VARIANCE = 1e-3  # of the usual one, so that members which were all told the state do not seem to disagree


class Slopes(NamedTuple):
    misfit: float = 0.0  # κ
    variance: float = 0.0  # γ
    inflation: float = 0.0  # b
    disagreement: float = 0.0  # c
    distance: float = 0.0  # e


class Signs(NamedTuple):
    misfits: Array  # (row, member), NaN for a member with no likelihood
    means: Array  # (row, member, coordinate)
    variances: Array  # (row, member, coordinate)


@stored("misfit-scale")
@dataclass(frozen=True)
class MisfitScale:
    """What the members' log likelihoods were on held-out rows."""

    usual: Array  # (member,) per channel; NaN where it has none
    spread: float = math.inf  # the standard deviation of one row's, per root of the channels present
    contrast: float = math.inf  # the standard deviation of a member's misfit about the members' mean
    slack: float = math.inf  # the misfit that chance explains

    @classmethod
    def fit(cls, log_likelihoods: Array, present: Array, margin: float) -> "MisfitScale":
        """From `log_likelihoods` (member, row). The slack is `margin` standard deviations of their misfit."""
        has_one = np.isfinite(log_likelihoods).all(1)
        usual = np.full(len(log_likelihoods), np.nan)
        monitors = [Monitor.fit(own, present) for own in log_likelihoods[has_one]]
        if not monitors or math.isinf(spread := float(np.mean([monitor.spread for monitor in monitors]))):
            return cls(usual)
        usual[has_one] = [monitor.usual for monitor in monitors]
        misfits = cls(usual, spread).run(np.zeros(len(usual)), log_likelihoods, present)[:, has_one]
        common = misfits.mean(1, keepdims=True)
        # Near twins differ by almost nothing, which must not make any difference look large.
        contrast = max((misfits - common).std(), 0.05 * common.std()) + 1e-9
        return cls(usual, spread, float(contrast), margin * float(common.std()))

    def run(self, start: Array, log_likelihoods: Array, present: Array) -> Array:
        """The misfits (row, member), going on from those at the `start`."""
        return _misfits(plain(start), plain(log_likelihoods), plain(present), self.usual, self.spread)


@stored("calibrator")
@dataclass(frozen=True)
class Calibrator:
    shares: Array  # (member,) exp a
    widths: Array  # (member,) exp w
    slopes: Array  # see `Slopes`
    pull: float  # from 0 to 1
    widening: Widening
    misfit: MisfitScale
    usual_variances: Array  # (member, coordinate) on held-out rows; infinite for an angle, which gives no sign
    ranges: Array  # (2, coordinate) of the training states
    monitor: Monitor  # of the first member
    trained: "Calibrator | None" = None  # as `fit` left it, if it has been fitted again since

    @classmethod
    def neutral(cls, shares: Array, size: int, monitor: Monitor) -> "Calibrator":
        """One that leaves every density as it is, for a state of this `size`."""
        count = len(shares)
        misfit = MisfitScale(np.full(count, np.nan))
        slopes, ranges = np.array(Slopes()), np.zeros((2, size))
        return cls(
            shares, np.ones(count), slopes, 0.0, Widening.none(count), misfit, np.ones((count, size)), ranges, monitor
        )

    def signs(self, start: Array, clouds: Sequence[Cloud], log_likelihoods: Array, present: Array) -> Signs:
        misfits = self.misfit.run(start, log_likelihoods, present)
        if len(clouds) == 1:  # its variance has nothing to be compared with
            means = clouds[0].mean()[:, None]
            return Signs(misfits, means, np.zeros(means.shape))
        means = np.stack([cloud.mean() for cloud in clouds], 1)
        return Signs(misfits, means, np.stack([cloud.variance() for cloud in clouds], 1))

    def __call__(self, signs: Signs, handicaps: Array | None = None) -> Mix:
        """`handicaps` (row, member) divide the shares."""
        misfits, means, variances = map(plain, signs)
        shares = np.full(misfits.shape, self.shares) if handicaps is None else self.shares / handicaps
        widths = np.full(misfits.shape, self.widths)
        shifts = np.zeros(means.shape)
        _reweight(misfits, variances, self.usual_variances, self.misfit.contrast, self.slopes, shares)
        _widen(
            misfits,
            means,
            variances,
            shares,
            self.usual_variances,
            self.ranges,
            self.misfit.slack,
            self.slopes,
            widths,
            shifts,
        )
        return Mix(shares, widths, self.pull * shifts if self.pull else None)


@compiled
def _misfits(start: Array, log_likelihoods: Array, present: Array, usual: Array, spread: float) -> Array:
    misfits = np.empty((len(present), len(usual)))
    for row in range(len(present)):
        for k in range(len(usual)):
            misfit = usual[k] - log_likelihoods[k, row] / present[row]
            most = OUTLIER * spread / math.sqrt(present[row])  # so that one wild reading decides nothing
            misfit = min(max(misfit, -most / 2), most) if present[row] and not math.isnan(misfit) else 0.0
            before = misfits[row - 1, k] if row else start[k]
            misfits[row, k] = np.nan if math.isnan(usual[k]) else (1 - RATE) * before + RATE * misfit
    return misfits


@compiled
def _reweight(misfits: Array, variances: Array, usual: Array, contrast: float, slopes: Array, shares: Array) -> None:
    """The equation of the `shares` (row, member), in place."""
    members, size = variances.shape[1:]
    compared = np.isfinite(usual[0]).sum() + 1e-9
    for row in range(len(shares)):
        common, judged = 0.0, 1e-9
        for k in range(members):
            if not math.isnan(misfits[row, k]):
                common += misfits[row, k]
                judged += 1
        total = 0.0
        for k in range(members):
            relative = 0.0 if math.isnan(misfits[row, k]) else (misfits[row, k] - common / judged) / contrast
            growth = 0.0
            for j in range(size):
                growth += variances[row, k, j] / usual[k, j] / compared
            shares[row, k] *= math.exp(-slopes[0] * math.tanh(2 * relative)) * (SUREST + growth) ** -slopes[1]
            total += shares[row, k]
        for k in range(members):
            shares[row, k] /= total


@compiled
def _widen(
    misfits: Array, means: Array, variances: Array, shares: Array, usual: Array, ranges: Array, slack: float,
    slopes: Array, widths: Array, shifts: Array,
) -> None:  # fmt: skip
    """The equation of the `widths` (row, member), in place. Also fills the `shifts` to the common mean."""
    members, size = means.shape[1:]
    compared = np.isfinite(usual[0]).sum() + 1e-9
    for row in range(len(shares)):
        misfit, judged = 0.0, 1e-300
        for k in range(members):
            if not math.isnan(misfits[row, k]):
                misfit += shares[row, k] * misfits[row, k]
                judged += shares[row, k]
        excess = min(max(misfit / judged - slack, 0.0), MOST_EXCESS)
        disagreement, distance = 0.0, 0.0
        for j in range(size):
            if math.isfinite(usual[0, j]):
                mean, between, within = 0.0, 0.0, 0.0
                for k in range(members):
                    mean += shares[row, k] * means[row, k, j]
                for k in range(members):
                    shifts[row, k, j] = mean - means[row, k, j]
                    between += shares[row, k] * shifts[row, k, j] ** 2
                    within += shares[row, k] * (variances[row, k, j] + LEAST_VARIANCE * usual[k, j])
                disagreement += min(between / within, MOST_DISAGREEMENT) / compared
                distance = max(distance, ranges[0, j] - mean, mean - ranges[1, j])
        growth = (1 + 2 * excess) ** slopes[2] * (1 + disagreement) ** slopes[3]
        growth *= math.exp(slopes[4] * math.tanh(distance / REACH))
        for k in range(members):
            widths[row, k] *= growth
