"""A weighted average of filters. An average of embeddings is an embedding, so it is a filter too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, logit

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.calibrator import Calibrator
from kbfilter.filters.faults.diagnosis import FaultModel, FaultState, View
from kbfilter.filters.faults.offsets import Offsets
from kbfilter.filters.monitor import OUTLIER
from kbfilter.filters.novelty import Novelty
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.recovery.estimate import Pending, Region, Stored

MOST_LOST = 0.9
EVEN_MISFIT = 0.08  # nats per channel, the lag at which new steering has even odds


@stored("progress")
@dataclass(frozen=True)
class Progress:
    """Where a run has got to."""

    states: tuple[object, ...]  # each member's own
    misfits: Array  # (member,) see `Calibrator`
    alarm: float = 0.0
    streak: float = 0.0  # the share of the recent rows that were under alarm
    faults: FaultState | None = None
    novelty: Array | None = None
    offsets: Offsets | None = None
    dispute: "Dispute | None" = None  # while there is one, the rest is of the branch that believes the readings

    def settled(self) -> "Progress":
        """The likelier branch alone."""
        if self.dispute and self.dispute.weight > 0.5:
            return replace(self.dispute.branch, faults=self.faults, offsets=self.offsets)
        return replace(self, dispute=None)


@stored("dispute")
@dataclass(frozen=True)
class Dispute:
    """The branch of a run that doubts some readings, and how it stands. See `explanations`."""

    branch: Progress
    chance: float = 0.0  # of the fault, from the readings alone
    evidence: float = 0.0  # nats that the filters have added to its log odds
    quiet: int = 0  # observed rows since a reading was last disputed
    compared: int = 0  # rows so far that had an undisputed reading

    @property
    def weight(self) -> float:
        return float(expit(logit(self.chance) + self.evidence))


@stored("ensemble")
@dataclass(frozen=True)
class Ensemble:
    """The first member leads: it has the greatest share, and the likelihood and the alarms are its own."""

    members: tuple[Filter[Any], ...]
    calibrator: Calibrator
    space: Space
    region: Region
    log_scales: Array  # (channel,) of the observations, to give likelihoods in the user's units
    faults: FaultModel | None = None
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
            faults=self.faults.start() if self.faults else None,
            novelty=self.novelty.start() if self.novelty else None,
        )

    def run(self, progress: Progress, rows: Rows, view: View | None = None) -> tuple[Pending, Progress]:
        """Under one `view` of the rows, which by default takes them as they are. `explanations` weighs the views."""
        view = view or View(rows)
        traces, progress = self.traced(progress, view)
        return self.combine(traces, rows, view, progress)

    def shown(self, view: View) -> list[Rows]:
        """The rows that each member gets."""
        return [view.corrected if member.has_sensor else view.rows for member in self.members]

    def traced(self, progress: Progress, view: View) -> tuple[Sequence[Trace], Progress]:
        """Each member's trace, and the progress with the members' new states."""
        each = zip(self.members, progress.states, self.shown(view), strict=True)
        runs = [member.run(state, rows) for member, state, rows in each]
        traces, states = zip(*runs, strict=True)
        return traces, replace(progress, states=states)

    def nothing(self, rows: Rows) -> Stored:
        """A result of no steps, for `rows` that are empty."""
        return self.run(self.start(), rows.blank())[0].stored()[np.zeros(0, int)]

    def combine(self, traces: Sequence[Trace], rows: Rows, view: View, progress: Progress) -> tuple[Pending, Progress]:
        """The mix of the members' traces of a `view`; and `progress` with its alarms brought up to date."""
        clouds = tuple(trace.cloud for trace in traces)
        log_likelihoods = np.array([trace.log_likelihood for trace in traces])
        is_present = view.rows.observations == view.rows.observations
        present = is_present.sum(1)
        in_units = np.full(len(rows), np.nan)
        if self.lead.has_density:
            in_units = np.where(present, log_likelihoods[0] - is_present.dot(self.log_scales), np.nan)
        handicaps = None
        if view.growth is not None:  # a wider density is lower, which is no surprise
            log_likelihoods += np.outer(self._heeds_noise, 0.5 * (np.log(view.growth) * is_present).sum(1))
            if view.suspects is not None:  # members that cannot discount a faulty channel's noise count for less
                growth = np.where(view.suspects, view.growth, 1).mean(1, keepdims=True)
                handicaps = np.where(self._heeds_noise, 1, growth)

        calibrator = self.calibrator
        signs = calibrator.signs(progress.misfits, clouds, log_likelihoods, present)
        if self._assumes_steering.any():
            handicaps = self._against_steering(signs.misfits) * (1 if handicaps is None else handicaps)
        mix = calibrator(signs, handicaps)
        watched = calibrator.monitor.run(
            log_likelihoods[0], present, progress.alarm, progress.streak, self._finds_itself
        )
        recorded = {
            "observed_channels": present if view.rows is rows else np.isfinite(rows.observations).sum(1),
            "log_likelihood": in_units,
            "surprise": watched.surprise,
            "outlier": watched.surprise > OUTLIER,
            "lost": watched.alarms > calibrator.monitor.limit,
        } | suspect_diagnostics(view)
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

    def _against_steering(self, misfits: Array) -> Array:
        """(row, member) the odds that the steering is new, for a member that assumes otherwise, and 1 for the rest.

        The evidence is how much more its foresight of the readings has suffered than that of the best of the rest.
        """
        assumes = self._assumes_steering
        others = np.fmin.reduce(misfits[:, ~assumes], 1, keepdims=True, initial=np.inf)
        excess = np.nan_to_num(misfits - others).clip(0) * assumes
        return np.asarray(1 + (excess / EVEN_MISFIT) ** 4)

    @cached_property
    def _assumes_steering(self) -> Array:
        return np.array([member.assumes_steering for member in self.members])

    @cached_property
    def _finds_itself(self) -> bool:
        return self.lead.extrapolates

    @cached_property
    def _heeds_noise(self) -> Array:
        return np.array([member.heeds_extra_noise for member in self.members])


def suspect_diagnostics(view: View) -> dict[str, Array]:
    """How many channels are suspect at each row, and the position of the first, or −1."""
    if view.suspects is None:
        counts = np.zeros(len(view.rows), int)
        return {"suspect_channels": counts, "suspect_channel": counts - 1}
    counts = view.suspects.sum(1)
    return {"suspect_channels": counts, "suspect_channel": np.where(counts, view.suspects.argmax(1), -1)}
