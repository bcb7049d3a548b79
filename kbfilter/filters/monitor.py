"""Whether the observations still fit the filter, judged by their likelihoods."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.models.history import running_average

OUTLIER = 6.0
ALARM_RATE = 0.25


@stored("monitor")
@dataclass(frozen=True)
class Monitor:
    """Turns log likelihoods into surprise: standard deviations below what held-out rows scored."""

    usual: float  # per channel present
    spread: float  # per root of the channels present
    limit: float  # a running surprise above this means that the target is lost

    @classmethod
    def fit(cls, log_likelihood: Array, present: Array) -> "Monitor":
        seen = present > 0
        if seen.sum() < 2:
            return cls(0.0, np.inf, np.inf)
        usual = float(log_likelihood[seen].sum() / present.sum())
        gaps = (log_likelihood - usual * present)[seen] / np.sqrt(present[seen])
        low, middle = np.quantile(gaps, [0.16, 0.5])
        unlimited = cls(usual, max(min(gaps.std(), 1.5 * (middle - low)), 0.5), np.inf)
        alarm = unlimited.alarm(unlimited.surprise(log_likelihood, present), 0.0)
        return cls(usual, unlimited.spread, max(2.5, float(np.quantile(alarm, 0.995))))

    def surprise(self, log_likelihood: Array, present: Array) -> Array:
        """NaN where no channel is present."""
        channels = np.where(present, present, np.nan)
        return np.asarray((self.usual * channels - log_likelihood) / (self.spread * np.sqrt(channels)))

    def alarm(self, surprise: Array, start: float) -> Array:
        """Clipped, so that one wild reading cannot raise it."""
        clipped = np.fmin(np.fmax(surprise, -1.0) + np.isnan(surprise), OUTLIER)
        return running_average(clipped, ALARM_RATE, np.array(start))
