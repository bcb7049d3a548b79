"""The one step function, which serves batch runs, live tracking, smoothing and forecasts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.belief import Belief, Rows, Transition, Update
from kbfilter.learning.decoder import Decoder
from kbfilter.learning.history import Innovations
from kbfilter.learning.locator import Locator
from kbfilter.recovery.cloud import Cloud

CONVINCING = 7.0  # nats


@dataclass(frozen=True)
class Carry:
    """All that a member remembers from one stretch of rows to the next."""

    belief: Belief | None = None
    history: Array | None = None
    prior: Belief | None = None  # the user's, until the first row has used it
    trust: float = 1.0
    missed: bool = False


class Step(NamedTuple):
    predicted: Belief
    filtered: Belief
    log_likelihood: float
    is_fresh: bool  # the belief owes nothing to the row before
    missed: bool  # the observation fitted it poorly


class Trace(NamedTuple):
    """One member's account of some rows."""

    cloud: Cloud
    log_likelihood: Array
    trust: Array  # (row,) from 0 to 1
    carry: Carry


@dataclass(frozen=True)
class Filter:
    transition: Transition
    update: Update
    size: int  # the user's state coordinates
    innovations: Innovations | None = None
    locator: Locator | None = None

    def steps(self, carry: Carry, rows: Rows) -> Iterator[Step]:
        viewed = self.innovations(rows, carry.history)[0] if self.innovations else rows
        transition, update, locator = self.transition, self.update, self.locator
        belief, prior, missed = carry.belief, carry.prior, carry.missed
        timing = zip(rows.controls, rows.elapsed.tolist(), rows.numbers.tolist(), strict=True)
        for t, (evidence, (control, elapsed, number)) in enumerate(
            zip(update.prepare(viewed.observations), timing, strict=True)
        ):
            if is_fresh := belief is None or elapsed == math.inf:
                predicted, missed, prior = transition.start(prior), prior is None, None
            else:
                predicted = transition.predict(belief, control, elapsed, number)
            belief, log_likelihood = update.apply(predicted, evidence)
            step = Step(
                predicted, belief, log_likelihood, is_fresh, locator is not None and log_likelihood < locator.poor
            )
            if step.missed and missed:  # one miss alone may be a wild reading
                step = self._relocated(step, rows.observations[t], evidence)
            belief, missed = step.filtered, step.missed
            yield step

    def run(self, carry: Carry, rows: Rows) -> Trace:
        _, beliefs, log_likelihoods, _, missed = zip(*self.steps(carry, rows), strict=True)
        carry = Carry(beliefs[-1], rows.observations[-1] if self.innovations else None, missed=missed[-1])
        return Trace(self.cloud(beliefs), np.array(log_likelihoods), np.ones(len(rows)), carry)

    def _relocated(self, step: Step, observation: Array, evidence: Any) -> Step:
        """Start again from where the observation points, if that explains it far better."""
        if not (guess := self.locator and self.locator(observation)):
            return step
        predicted = self.transition.start(guess)
        belief, log_likelihood = self.update.apply(predicted, evidence)
        return (
            Step(predicted, belief, step.log_likelihood, True, False)
            if log_likelihood > step.log_likelihood + CONVINCING
            else step
        )

    def cloud(self, beliefs: Sequence[Belief]) -> Cloud:
        first = beliefs[0].points
        is_fixed = all(belief.points is first for belief in beliefs)
        points = first[None, : self.size] if is_fixed else np.array([belief.points[: self.size] for belief in beliefs])
        grain = self.transition.grain
        grain = grain._replace(blur=grain.blur[: self.size], fallback=grain.fallback[: self.size])
        return Cloud(points, np.array([belief.weights for belief in beliefs]), grain)

    def without(self, fold: int) -> "Filter":
        return replace(self, transition=self.transition.without(fold), update=self.update.without(fold))


@dataclass(frozen=True)
class HistoryFilter:
    """A decoder, with a filter's interface."""

    decoder: Decoder

    def run(self, carry: Carry, rows: Rows) -> Trace:
        density, trust, history = self.decoder(rows, carry.history)
        # It cannot use a prior, so it stays out until the averages have outlived one.
        if carry.prior is not None:
            trust = trust * (rows.numbers * min(self.decoder.history.rates)).clip(1e-20, 1) ** 8
        last = Belief(density[-1:].quadrature(256)[0].T.astype(np.float32), np.full(256, 1 / 256, np.float32))
        return Trace(Cloud.of(density), np.full(len(rows), np.nan), trust, Carry(last, history, carry.prior, trust[-1]))

    def without(self, fold: int) -> "HistoryFilter":
        return HistoryFilter(self.decoder.without(fold))


Member = Filter | HistoryFilter
