"""The one step function, which serves batch runs, live tracking, smoothing and forecasts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.belief import Belief, Rows, Transition, Update
from kbfilter.learning.decoder import Decoder
from kbfilter.learning.history import Innovations
from kbfilter.recovery.cloud import Cloud


@dataclass(frozen=True)
class Carry:
    """All that a member remembers from one stretch of rows to the next."""

    belief: Belief | None = None
    history: Array | None = None
    prior: Belief | None = None  # the user's, until the first row has used it
    trust: float = 1.0


class Step(NamedTuple):
    predicted: Belief
    filtered: Belief
    log_likelihood: float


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

    def steps(self, carry: Carry, rows: Rows) -> Iterator[Step]:
        if self.innovations:
            rows = self.innovations(rows, carry.history)[0]
        transition, update, belief, prior = self.transition, self.update, carry.belief, carry.prior
        given = zip(
            update.prepare(rows.observations),
            rows.controls,
            rows.elapsed.tolist(),
            rows.numbers.tolist(),
            strict=True,
        )
        for evidence, control, elapsed, number in given:
            if belief is None or elapsed == math.inf:
                predicted, prior = transition.start(prior), None
            else:
                predicted = transition.predict(belief, control, elapsed, number)
            belief, log_likelihood = update.apply(predicted, evidence)
            yield Step(predicted, belief, log_likelihood)

    def run(self, carry: Carry, rows: Rows) -> Trace:
        _, beliefs, log_likelihoods = zip(*self.steps(carry, rows), strict=True)
        carry = Carry(beliefs[-1], rows.observations[-1] if self.innovations else None)
        return Trace(self.cloud(beliefs), np.array(log_likelihoods), np.ones(len(rows)), carry)

    def cloud(self, beliefs: Sequence[Belief]) -> Cloud:
        first = beliefs[0].points
        is_fixed = all(belief.points is first for belief in beliefs)
        points = (
            first[None, : self.size]
            if is_fixed
            else np.array([belief.points[: self.size] for belief in beliefs])
        )
        grain = self.transition.grain
        grain = grain._replace(blur=grain.blur[: self.size], fallback=grain.fallback[: self.size])
        return Cloud(points, np.array([belief.weights for belief in beliefs]), grain)

    def without(self, fold: int) -> "Filter":
        return Filter(self.transition.without(fold), self.update.without(fold), self.size, self.innovations)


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
        return Trace(
            Cloud.of(density), np.full(len(rows), np.nan), trust, Carry(last, history, carry.prior, trust[-1])
        )

    def without(self, fold: int) -> "HistoryFilter":
        return HistoryFilter(self.decoder.without(fold))


Member = Filter | HistoryFilter
