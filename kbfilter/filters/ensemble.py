"""A weighted average of filters. An average of embeddings is an embedding, so it is a filter too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.protocol import Filter, Forecaster, Trace
from kbfilter.models.history import running_average
from kbfilter.recovery.estimate import MEMBER_COMPONENTS, Pending, Region, Stored, Widening

OUTLIER = 6.0
ALARM_RATE = 0.25
MOST_LOST = 0.9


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


@stored("progress")
@dataclass(frozen=True)
class Progress:
    """Where a run has got to."""

    states: tuple[object, ...]  # each member's own
    alarm: float = 0.0
    answer: Belief | None = None  # the last belief, where most of it came from members that cannot forecast


@stored("ensemble")
@dataclass(frozen=True)
class Ensemble:
    """The first member leads. It reports the likelihood, and takes over when the others are not trusted."""

    members: tuple[Filter[Any], ...]
    shares: Array  # (member,)
    widening: Widening
    space: Space
    region: Region
    monitor: Monitor
    log_scales: Array  # (channel,) of the observations, to give likelihoods in the user's units

    @property
    def lead(self) -> Filter[Any]:
        return self.members[0]

    @cached_property
    def forecasters(self) -> list[int]:
        """The members that can look ahead. The lead always does its best."""
        return [k for k, member in enumerate(self.members) if not k or isinstance(member, Forecaster)]

    def select(self, kept: list[int]) -> "Ensemble":
        shares, widening = self.shares[kept], replace(self.widening, shares=self.widening.shares[kept])
        members = tuple(self.members[k] for k in kept)
        return replace(self, members=members, shares=shares / shares.sum(), widening=widening)

    def start(self, prior: Belief | None = None) -> Progress:
        return Progress(tuple(member.start(prior) for member in self.members))

    def run(self, progress: Progress, rows: Rows) -> tuple[Pending, Progress]:
        results = [member.run(state, rows) for member, state in zip(self.members, progress.states, strict=True)]
        traces, states = zip(*results, strict=True)
        estimate, alarm = self.combine(traces, rows, progress.alarm)
        return estimate, Progress(states, alarm, self._answer(estimate))

    def nothing(self, rows: Rows) -> Stored:
        """A result of no steps, for `rows` that are empty."""
        return self.run(self.start(), rows.blank())[0].stored()[np.zeros(0, int)]

    def combine(self, traces: Sequence[Trace], rows: Rows, alarm: float) -> tuple[Pending, float]:
        """The mix of the members' traces, and the alarm after the last row."""
        is_present, log_likelihood = rows.observations == rows.observations, traces[0].log_likelihood
        present = is_present.sum(1)
        surprise = self.monitor.surprise(log_likelihood, present)
        alarms = self.monitor.alarm(surprise, alarm)
        if self.lead.has_density:
            in_units = np.where(present, log_likelihood - is_present.dot(self.log_scales), np.nan)
        else:
            in_units = np.full(len(rows), np.nan)
        recorded = {
            "observed_channels": present,
            "log_likelihood": in_units,
            "surprise": surprise,
            "outlier": surprise > OUTLIER,
            "lost": alarms > self.monitor.limit,
        }
        lost = np.minimum(np.maximum(alarms - self.monitor.limit, 0), MOST_LOST)
        clouds, _, trusts = zip(*traces, strict=True)
        estimate = Pending(clouds, self._shares(trusts), self.widening, lost, self.space, self.region, recorded)
        return estimate, float(alarms[-1])

    def _answer(self, estimate: Pending) -> Belief | None:
        if len(self.forecasters) == len(self.members):
            return None
        shares = estimate.shares[-1].copy()
        shares[self.forecasters] = 0
        if shares.sum() <= 0.5:
            return None
        return Belief.of(estimate.clouds[shares.argmax()][-1:].recover(self.space, MEMBER_COMPONENTS))

    def _shares(self, trusts: Sequence[Array]) -> Array:
        """(row, member). The lead takes up whatever share the others are not trusted with."""
        if len(trusts) == 1:
            return trusts[0][:, None]
        shares = self.shares * np.transpose(trusts)
        shares[:, 0] = np.maximum(1 - shares[:, 1:].sum(1), 0)
        return np.asarray(shares)
