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
from kbfilter.filters.calibrator import Calibrator
from kbfilter.filters.health.novelty import Novelty
from kbfilter.filters.health.screen import Screen, Screened, ScreenState
from kbfilter.filters.known import Offsets
from kbfilter.filters.monitor import OUTLIER
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.recovery.estimate import Pending, Region, Stored

MOST_LOST = 0.9


@stored("progress")
@dataclass(frozen=True)
class Progress:
    """Where a run has got to."""

    states: tuple[object, ...]  # each member's own
    misfits: Array  # (member,) see `Calibrator`
    alarm: float = 0.0
    streak: float = 0.0  # the share of the recent rows that were under alarm
    screen: ScreenState | None = None
    novelty: Array | None = None
    offsets: Offsets | None = None


@stored("ensemble")
@dataclass(frozen=True)
class Ensemble:
    """The first member leads: it has the greatest share, and the likelihood and the alarms are its own."""

    members: tuple[Filter[Any], ...]
    calibrator: Calibrator
    space: Space
    region: Region
    log_scales: Array  # (channel,) of the observations, to give likelihoods in the user's units
    screen: Screen | None = None
    novelty: Novelty | None = None

    @property
    def lead(self) -> Filter[Any]:
        return self.members[0]

    @cached_property
    def sensing(self) -> Filter[Any] | None:
        """The first member that can say what readings a state calls for."""
        return next((member for member in self.members if member.has_sensor), None)

    def start(self, prior: Belief | None = None) -> Progress:
        return Progress(
            tuple(member.start(prior) for member in self.members),
            np.zeros(len(self.members)),
            screen=self.screen.start() if self.screen else None,
            novelty=self.novelty.start() if self.novelty else None,
        )

    def run(self, progress: Progress, rows: Rows) -> tuple[Pending, Progress]:
        seen, views, progress = self.screened(progress, rows)
        traces, progress = self.traced(progress, views)
        return self.combine(traces, rows, seen, progress)

    def screened(self, progress: Progress, rows: Rows) -> tuple[Screened, list[Rows], Progress]:
        """What the screen makes of the rows, each member's view of them, and `progress` with those checks moved on.

        Offsets are measured against a model of the sensor. A member that has none keeps the readings as they came,
        since its own hidden errors take up an offset.
        """
        corrected, offsets, screen = rows, progress.offsets, progress.screen
        if offsets and self.sensing:
            corrected, offsets = offsets.run(rows, self.sensing, self.region.states, self.space)
        seen = Screened(corrected)
        if self.screen and screen:
            seen, screen = self.screen.run(screen, corrected)
        raw = seen.rows
        if corrected is not rows:
            raw = replace(raw, observations=np.where(np.isnan(raw.observations), np.nan, rows.observations))
        views = [seen.rows if member.has_sensor else raw for member in self.members]
        return seen, views, replace(progress, screen=screen, offsets=offsets)

    def traced(self, progress: Progress, views: Sequence[Rows]) -> tuple[Sequence[Trace], Progress]:
        """Each member's trace of its view of the rows, and the progress with the members' new states."""
        runs = [
            member.run(state, view) for member, state, view in zip(self.members, progress.states, views, strict=True)
        ]
        traces, states = zip(*runs, strict=True)
        return traces, replace(progress, states=states)

    def nothing(self, rows: Rows) -> Stored:
        """A result of no steps, for `rows` that are empty."""
        return self.run(self.start(), rows.blank())[0].stored()[np.zeros(0, int)]

    def combine(
        self, traces: Sequence[Trace], rows: Rows, seen: Screened, progress: Progress
    ) -> tuple[Pending, Progress]:
        """The mix of the members' traces of the rows `seen`; and `progress` with its alarms brought up to date."""
        clouds = tuple(trace.cloud for trace in traces)
        log_likelihoods = np.array([trace.log_likelihood for trace in traces])
        is_present = seen.rows.observations == seen.rows.observations
        present = is_present.sum(1)
        in_units = np.full(len(rows), np.nan)
        if self.lead.has_density:
            in_units = np.where(present, log_likelihoods[0] - is_present.dot(self.log_scales), np.nan)
        handicaps = None
        if seen.growth is not None:
            # A wider density is lower, which is no surprise. Members that cannot discount the noise count for less.
            log_likelihoods += np.outer(self._heeds_noise, 0.5 * np.log(seen.growth).sum(1))
            handicaps = np.where(self._heeds_noise, 1, seen.growth.mean(1, keepdims=True))

        calibrator = self.calibrator
        signs = calibrator.signs(progress.misfits, clouds, log_likelihoods, present)
        mix = calibrator(signs, handicaps)
        watched = calibrator.monitor.run(
            log_likelihoods[0], present, progress.alarm, progress.streak, self._finds_itself
        )
        recorded = {
            "observed_channels": present if seen.rows is rows else np.isfinite(rows.observations).sum(1),
            "log_likelihood": in_units,
            "surprise": watched.surprise,
            "outlier": watched.surprise > OUTLIER,
            "lost": watched.alarms > calibrator.monitor.limit,
        } | seen.diagnostics()
        lost = np.minimum(watched.lost * mix.shares[:, 0], MOST_LOST)  # the others may well be on track
        novelty = progress.novelty
        if self.novelty and novelty is not None:
            recorded["outside_training"], doubts, novelty = self.novelty.run(novelty, rows, clouds[0].mean(), present)
            lost = np.maximum(lost, MOST_LOST * doubts)

        is_known = None if rows.known is None else rows.is_known
        estimate = Pending(clouds, mix, calibrator.widening, lost, self.space, self.region, recorded, is_known)
        alarm = float(watched.alarms[-1])
        return estimate, replace(
            progress, misfits=signs.misfits[-1], alarm=alarm, streak=watched.streak, novelty=novelty
        )

    @cached_property
    def _finds_itself(self) -> bool:
        return self.lead.extrapolates

    @cached_property
    def _heeds_noise(self) -> Array:
        return np.array([member.heeds_extra_noise for member in self.members])
