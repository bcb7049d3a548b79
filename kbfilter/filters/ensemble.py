"""A weighted average of filters. An average of embeddings is an embedding, so it is a filter too."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.adaptation import Adaptation
from kbfilter.filters.health.novelty import Novelty
from kbfilter.filters.health.screen import Screen, Screened, ScreenState
from kbfilter.filters.known import Offsets
from kbfilter.filters.monitor import OUTLIER, Monitor
from kbfilter.filters.protocol import Filter, Forecaster, Trace
from kbfilter.filters.standing_in import ages_of, on_whole_steps, uninformed, whole_steps
from kbfilter.recovery.estimate import MEMBER_COMPONENTS, Pending, Region, Stored, Widening

MOST_LOST = 0.9

Work = Callable[[Filter[Any], Any, Rows], tuple[Trace, Any]]


@stored("progress")
@dataclass(frozen=True)
class Progress:
    """Where a run has got to."""

    states: tuple[object, ...]  # each member's own
    alarm: float = 0.0
    answer: Belief | None = None  # the last belief, where most of it came from members that cannot forecast
    screen: ScreenState | None = None
    novelty: Array | None = None
    streak: float = 0.0  # the share of the recent rows that were under alarm
    offsets: Offsets | None = None
    phase: float = 0.0  # the part of a step that has passed since the last whole one
    since_known: float = math.inf  # steps since a state was known
    misfits: Array | None = None  # (member,) see `Adaptation`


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
    screen: Screen | None = None
    novelty: Novelty | None = None
    adaptation: Adaptation | None = None

    @property
    def lead(self) -> Filter[Any]:
        return self.members[0]

    @cached_property
    def forecasters(self) -> list[int]:
        """The members that can look ahead. The lead always does its best."""
        return [k for k, member in enumerate(self.members) if not k or isinstance(member, Forecaster)]

    def select(self, kept: list[int]) -> "Ensemble":
        shares, widening = self.shares[kept], replace(self.widening, shares=self.widening.shares[kept])
        members, adaptation = tuple(self.members[k] for k in kept), self.adaptation and self.adaptation.select(kept)
        return replace(self, members=members, shares=shares / shares.sum(), widening=widening, adaptation=adaptation)

    def start(self, prior: Belief | None = None) -> Progress:
        states = tuple(member.start(prior) for member in self.members)
        screen, novelty = self.screen.start() if self.screen else None, self.novelty.start() if self.novelty else None
        misfits = self.adaptation.start() if self.adaptation else None
        return Progress(states, screen=screen, novelty=novelty, misfits=misfits)

    def run(self, progress: Progress, rows: Rows) -> tuple[Pending, Progress]:
        seen, screen, offsets = self.screened(progress, rows)
        traces, progress = self.traced(progress, seen.rows)
        estimate, progress = self.combine(traces, rows, seen, progress)
        return estimate, replace(progress, answer=self._answer(estimate), screen=screen, offsets=offsets)

    def screened(self, progress: Progress, rows: Rows) -> tuple[Screened, ScreenState | None, Offsets | None]:
        """The rows as the members are to see them."""
        if offsets := progress.offsets:
            rows, offsets = offsets.run(rows, self.lead, self.region.states, self.space)
        if not (self.screen and progress.screen):
            return Screened(rows), None, offsets
        seen, screen = self.screen.run(progress.screen, rows)
        return seen, screen, offsets

    def traced(
        self, progress: Progress, rows: Rows, work: Work = lambda member, state, rows: member.run(state, rows)
    ) -> tuple[list[Trace], Progress]:
        """Each member's trace of the screened `rows`, and the progress with the members' new states.

        The lead stands in for a member at the rows that it cannot do justice to.
        """
        is_whole, phase = whole_steps(rows, progress.phase)
        ages, (first, state) = ages_of(rows, progress.since_known), work(self.lead, progress.states[0], rows)
        traces, states = [first], [state]
        for member, before in zip(self.members[1:], progress.states[1:], strict=True):
            if is_whole is None or member.splits_steps:
                trace, state = work(member, before, rows)
            else:
                trace, state = on_whole_steps(partial(work, member), before, rows, is_whole, first)
            if ages is not None and not member.heeds_known_states:
                trace = uninformed(trace, first, ages, self.space)
            traces.append(trace)
            states.append(state)
        since_known = math.inf if ages is None else float(ages[-1])
        return traces, replace(progress, states=tuple(states), phase=phase, since_known=since_known)

    def nothing(self, rows: Rows) -> Stored:
        """A result of no steps, for `rows` that are empty."""
        return self.run(self.start(), rows.blank())[0].stored()[np.zeros(0, int)]

    def combine(
        self, traces: Sequence[Trace], rows: Rows, seen: Screened, progress: Progress
    ) -> tuple[Pending, Progress]:
        """The mix of the members' traces of the rows `seen`; and `progress` with its alarms brought up to date."""
        clouds, own_likelihoods, trusts = zip(*traces, strict=True)
        is_present, log_likelihoods = seen.rows.observations == seen.rows.observations, np.array(own_likelihoods)
        present = is_present.sum(1)
        if self.lead.has_density:
            in_units = np.where(present, log_likelihoods[0] - is_present.dot(self.log_scales), np.nan)
        else:
            in_units = np.full(len(rows), np.nan)
        if seen.growth is not None:  # a wider density is lower, which is no surprise
            log_likelihoods += np.outer(self._heeds_noise, 0.5 * np.log(seen.growth).sum(1))
        surprise, alarms, lost, streak = self.monitor.run(
            log_likelihoods[0], present, progress.alarm, progress.streak, self._finds_itself
        )
        recorded = {
            "observed_channels": present if seen.rows is rows else np.isfinite(rows.observations).sum(1),
            "log_likelihood": in_units,
            "surprise": surprise,
            "outlier": surprise > OUTLIER,
            "lost": alarms > self.monitor.limit,
        } | seen.diagnostics()
        shares, novelty, misfits = self._shares(trusts, seen.growth), progress.novelty, progress.misfits
        inflation = None
        if self.adaptation and misfits is not None:
            shares, inflation, history = self.adaptation.run(misfits, log_likelihoods, present, shares)
            misfits, lost = history[-1], lost * shares[:, 0]  # the others may well be on track
        lost = np.minimum(lost, MOST_LOST)
        if self.novelty and novelty is not None:
            recorded["outside_training"], doubts, novelty = self.novelty.run(novelty, rows, clouds[0].mean(), present)
            lost = np.maximum(lost, MOST_LOST * doubts)
        is_known = None if rows.known is None else rows.is_known
        estimate = Pending(clouds, shares, self.widening, lost, self.space, self.region, recorded, is_known, inflation)
        return estimate, replace(progress, alarm=float(alarms[-1]), novelty=novelty, streak=streak, misfits=misfits)

    @cached_property
    def _finds_itself(self) -> bool:
        return self.lead.extrapolates

    @cached_property
    def _heeds_noise(self) -> Array:
        return np.array([member.heeds_extra_noise for member in self.members])

    def _answer(self, estimate: Pending) -> Belief | None:
        if len(self.forecasters) == len(self.members):
            return None
        shares = estimate.shares[-1].copy()
        shares[self.forecasters] = 0
        if shares.sum() <= 0.5:
            return None
        return Belief.of(estimate.clouds[shares.argmax()][-1:].recover(self.space, MEMBER_COMPONENTS))

    def _shares(self, trusts: Sequence[Array], growth: Array | None) -> Array:
        """(row, member). The lead takes up whatever share the others are not trusted with."""
        if len(trusts) == 1:
            return trusts[0][:, None]
        shares = self.shares * np.transpose(trusts)
        shares[:, 0] = np.maximum(1 - shares[:, 1:].sum(1), 0)
        if growth is not None:  # those that cannot discount a noisy channel count for less
            shares /= np.where(self._heeds_noise, 1, growth.mean(1, keepdims=True))
            shares /= shares.sum(1, keepdims=True)
        return np.asarray(shares)
