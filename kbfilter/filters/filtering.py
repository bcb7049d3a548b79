"""The one step function, which serves batch runs, live tracking, smoothing and forecasts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Belief, Grain, Rows, Transition, Update
from kbfilter.embeddings.mixture import Mixture
from kbfilter.models.decoder import Decoder
from kbfilter.models.history import Innovations
from kbfilter.models.locator import Locator
from kbfilter.recovery.cloud import Cloud, Tape

CONVINCING = 7.0  # nats


@dataclass(frozen=True)
class Carry:
    """All that a member remembers from one stretch of rows to the next."""

    belief: Belief | None = None
    history: Array | None = None
    prior: Belief | None = None  # the user's, until the first row has used it
    trust: float = 1.0
    missed: bool = False
    answer: Mixture | None = None  # a decoder's last, from which a forecast may set off


@dataclass(slots=True)
class Step:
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
        transition, update, poor = self.transition, self.update, self.locator.poor if self.locator else -math.inf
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
            step = Step(predicted, belief, log_likelihood, is_fresh, log_likelihood < poor)
            if step.missed and missed:  # one miss alone may be a wild reading
                step = self._relocated(step, rows.observations[t], evidence)
            belief, missed = step.filtered, step.missed
            yield step

    def run(self, carry: Carry, rows: Rows) -> Trace:
        tape, log_likelihoods = self.tape(len(rows)), []
        for step in self.steps(carry, rows):
            tape.append(step.filtered.points, step.filtered.weights)
            log_likelihoods.append(step.log_likelihood)
        carry = Carry(step.filtered, rows.observations[-1] if self.innovations else None, missed=step.missed)
        return Trace(tape.cloud(), np.array(log_likelihoods), np.ones(len(rows)), carry)

    def tape(self, steps: int) -> Tape:
        return Tape(steps, self._grain)

    @cached_property
    def _grain(self) -> Grain:
        grain = self.transition.grain
        return grain._replace(blur=grain.blur[: self.size], fallback=grain.fallback[: self.size])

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
        carry = Carry(None, history, carry.prior, trust[-1], answer=density[-1:])
        return Trace(Cloud.of(density), np.full(len(rows), np.nan), trust, carry)

    def without(self, fold: int) -> "HistoryFilter":
        return HistoryFilter(self.decoder.without(fold))


Member = Filter | HistoryFilter
