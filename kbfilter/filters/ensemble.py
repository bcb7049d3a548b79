"""A weighted average of filters. An average of embeddings is an embedding, so it is a filter too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.filtering import Carry, Filter, Member, Trace
from kbfilter.models.history import running_average
from kbfilter.recovery.estimate import Pending, Region, Stored, Widening

OUTLIER = 6.0
ALARM_RATE = 0.25
MOST_LOST = 0.9


@dataclass(frozen=True)
class Watch:
    """Turns log likelihoods into surprise: standard deviations below what held-out rows scored."""

    usual: float  # per channel present
    spread: float  # per root of the channels present
    limit: float  # a running surprise above this means that the target is lost

    @classmethod
    def fit(cls, log_likelihood: Array, present: Array) -> "Watch":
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


@dataclass(frozen=True)
class Progress:
    """Where a run has got to."""

    carries: tuple[Carry, ...]
    alarm: float = 0.0


@dataclass(frozen=True)
class Ensemble:
    """The first member is always a `Filter`. It reports the likelihood, and takes over when the others cannot."""

    members: tuple[Member, ...]
    shares: Array  # (member,)
    widening: Widening
    space: Space
    region: Region
    watch: Watch
    log_scales: Array  # (channel,) of the observations, to give likelihoods in the user's units

    @property
    def lead(self) -> Filter:
        assert isinstance(self.members[0], Filter)
        return self.members[0]

    def start(self, prior: Belief | None = None) -> Progress:
        return Progress(tuple(Carry(prior=prior) for _ in self.members))

    def run(self, progress: Progress, rows: Rows) -> tuple[Pending, Progress]:
        traces = [member.run(carry, rows) for member, carry in zip(self.members, progress.carries, strict=True)]
        return self.combine(traces, rows, progress.alarm)

    def nothing(self, rows: Rows) -> Stored:
        """A result of no steps, for `rows` that are empty."""
        observations, controls = (
            np.full((1, part.shape[1]), np.nan, np.float32) for part in (rows.observations, rows.controls)
        )
        part = self.run(self.start(), Rows(observations, controls, np.full(1, np.inf), np.zeros(1, int)))[0]
        return part.stored()[np.zeros(0, int)]

    def combine(self, traces: Sequence[Trace], rows: Rows, alarm: float) -> tuple[Pending, Progress]:
        is_present, log_likelihood = rows.observations == rows.observations, traces[0].log_likelihood
        present = is_present.sum(1)
        surprise = self.watch.surprise(log_likelihood, present)
        alarms = self.watch.alarm(surprise, alarm)
        if self.lead.update.has_density:
            in_units = np.where(present, log_likelihood - is_present.dot(self.log_scales), np.nan)
        else:
            in_units = np.full(len(rows), np.nan)
        recorded = {
            "observed_channels": present,
            "log_likelihood": in_units,
            "surprise": surprise,
            "outlier": surprise > OUTLIER,
            "lost": alarms > self.watch.limit,
        }
        lost = np.minimum(np.maximum(alarms - self.watch.limit, 0), MOST_LOST)
        clouds, trusts, carries = zip(*[(trace.cloud, trace.trust, trace.carry) for trace in traces], strict=True)
        estimate = Pending(clouds, self._shares(trusts), self.widening, lost, self.space, self.region, recorded)
        return estimate, Progress(carries, float(alarms[-1]))

    def _shares(self, trusts: Sequence[Array]) -> Array:
        """(row, member). The lead takes up whatever share the others are not trusted with."""
        if len(trusts) == 1:
            return trusts[0][:, None]
        shares = self.shares * np.transpose(trusts)
        shares[:, 0] = np.maximum(1 - shares[:, 1:].sum(1), 0)
        return np.asarray(shares)
