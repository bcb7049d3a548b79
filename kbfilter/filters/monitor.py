"""Whether the observations still fit the filter, judged by their likelihoods."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored

OUTLIER = 6.0
ALARM_RATE = 0.25
STREAK_RATE = 0.02
GROWTH = 0.3  # of the log of the share for being lost, in each of the first rows of an alarm
COASTING = 1.5  # times the first share for being lost


class Watched(NamedTuple):
    surprise: Array  # (row,) NaN where no channel is present
    alarms: Array  # (row,) its running average
    lost: Array  # (row,) the share to give a density as broad as the training states
    streak: float  # the share of the latest rows that were under alarm


@stored("monitor")
@dataclass(frozen=True)
class Monitor:
    """Turns log likelihoods into surprise: standard deviations below what held-out rows scored."""

    usual: float  # per channel present
    spread: float  # per root of the channels present
    limit: float  # a running surprise above this means that the target is lost
    closeness: float = 1.0  # the held-out squared error, as a share of the variance of the training states

    @classmethod
    def fit(cls, log_likelihood: Array, present: Array, closeness: float = 1.0) -> "Monitor":
        seen = present > 0
        if seen.sum() < 2:
            return cls(0.0, np.inf, np.inf)
        usual = float(log_likelihood[seen].sum() / present.sum())
        gaps = (log_likelihood - usual * present)[seen] / np.sqrt(present[seen])
        low, middle = np.quantile(gaps, [0.16, 0.5])
        unlimited = cls(usual, max(min(gaps.std(), 1.5 * (middle - low)), 0.5), np.inf)
        alarms = unlimited.run(log_likelihood, present).alarms
        return cls(usual, unlimited.spread, max(2.5, float(np.quantile(alarms, 0.995))), min(closeness, 1.0))

    def towards(self, other: "Monitor", share: float) -> "Monitor":
        """So much of the way to the `other`."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Monitor(*(own + share * (new - own) if math.isfinite(own + new) else own for own, new in pairs))

    def run(
        self, log_likelihood: Array, present: Array, alarm: float = 0.0, streak: float = 0.0, finds_itself: bool = False
    ) -> Watched:
        """From the last `alarm` and `streak` on.

        A filter that was close a moment ago is still fairly close. So the share for being lost starts where it would
        about double the variance, and grows geometrically for as long as the alarm lasts. A filter that `finds_itself`
        again is more likely coasting through a burst of bad readings, so its share stops early.
        """
        most = min(COASTING * self.closeness, 1.0) if finds_itself else 1.0
        settings = self.usual, self.spread, self.limit, self.closeness, most
        return Watched(*_watch(plain(log_likelihood), plain(present), float(alarm), float(streak), *settings))


@compiled
def _watch(
    log_likelihood: Array, present: Array, alarm: float, streak: float,
    usual: float, spread: float, limit: float, closeness: float, most: float,
) -> tuple[Array, Array, Array, float]:  # fmt: skip
    surprise, alarms, lost = np.full(len(present), np.nan), np.empty(len(present)), np.empty(len(present))
    for row in range(len(present)):
        if present[row]:
            surprise[row] = (usual * present[row] - log_likelihood[row]) / (spread * math.sqrt(present[row]))
        # Clipped, so that one wild reading cannot raise the alarm.
        alarm += ALARM_RATE * ((0.0 if math.isnan(surprise[row]) else min(max(surprise[row], -1.0), OUTLIER)) - alarm)
        streak += STREAK_RATE * ((alarm > limit) - streak)
        alarms[row] = alarm
        lost[row] = min(max(alarm - limit, 0.0), closeness * math.exp(GROWTH / STREAK_RATE * streak), most)
    return surprise, alarms, lost, streak
