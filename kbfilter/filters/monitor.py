"""Whether the observations still fit the filter, judged by their likelihoods."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.models.history import running_average

OUTLIER = 6.0
ALARM_RATE = 0.25
STREAK_RATE = 0.02
GROWTH = 0.3  # of the log of the share for being lost, in each of the first rows of an alarm
COASTING = 4.0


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
        alarm = unlimited.alarm(unlimited.surprise(log_likelihood, present), 0.0)
        return cls(usual, unlimited.spread, max(2.5, float(np.quantile(alarm, 0.995))), min(closeness, 1.0))

    def surprise(self, log_likelihood: Array, present: Array) -> Array:
        """NaN where no channel is present."""
        channels = np.where(present, present, np.nan)
        return np.asarray((self.usual * channels - log_likelihood) / (self.spread * np.sqrt(channels)))

    def alarm(self, surprise: Array, start: float) -> Array:
        """Clipped, so that one wild reading cannot raise it."""
        clipped = np.fmin(np.fmax(surprise, -1.0) + np.isnan(surprise), OUTLIER)
        return running_average(clipped, ALARM_RATE, np.array(start))

    def lost(self, alarms: Array, streak: float, finds_itself: bool) -> tuple[Array, float]:
        """The share to give a density as broad as the training states, and the streak of alarms to carry on.

        A filter that was close a moment ago is still fairly close. So the share starts where it would about double
        the variance, and grows geometrically for as long as the alarm lasts. A filter that `finds_itself` again is
        more likely coasting through a burst of bad readings, so its share stops early.
        """
        streaks = running_average(1.0 * (alarms > self.limit), STREAK_RATE, np.array(streak))
        ceiling = COASTING * self.closeness if finds_itself else 1
        most = np.minimum(self.closeness * np.exp(GROWTH / STREAK_RATE * streaks), min(ceiling, 1))
        return np.minimum(np.maximum(alarms - self.limit, 0), most), float(streaks[-1])
