"""The one time loop, which serves batch runs, live tracking, smoothing and forecasts.

A Bayes filter alternates two rules. The sum rule predicts, p(x_t | y_<t) = ∫ p(x_t | x_{t−1}) p(x_{t−1} | y_<t), and
Bayes' rule updates, p(x_t | y_≤t) ∝ p(y_t | x_t) p(x_t | y_<t). A smoother then walks back through the same steps.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from kbfilter.core.arrays import Array, row_key
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.pooling import Resolution
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.recovery.cloud import Cloud, Gaussians, Points

B = TypeVar("B", bound=Belief)


@stored("latest-belief")
@dataclass(frozen=True)
class Latest(Generic[B]):
    """The belief after the last row, or before row 0 the user's prior, if there is one."""

    belief: B | None = None
    prior: Belief | None = None


@dataclass(slots=True)
class Step(Generic[B]):
    predicted: B
    filtered: B
    log_likelihood: float
    is_fresh: bool  # the belief owes nothing to the row before


class Recursive(Filter[Latest[B]]):
    """A filter that is written as its first belief, a prediction and an update."""

    @abstractmethod
    def first(self, prior: Belief | None) -> B:
        """The belief at row 0, before its observation."""

    @abstractmethod
    def predict(self, belief: B, control: Array, elapsed: float, row: int) -> B:
        """The belief one row later. Any random numbers must depend on the number of the `row` alone."""

    @abstractmethod
    def update(self, belief: B, evidence: Any) -> tuple[B, float]:
        """The belief after one row's evidence, and that row's log likelihood."""

    def condition(self, belief: B, known: Array) -> B:
        """The belief given the coordinates of `known` that are not NaN. Override it with `heeds_known_states`."""
        return belief

    def gather(self, beliefs: Iterable[B], count: int) -> Cloud:
        """`count` beliefs as one cloud. Override it to leave out hidden coordinates, or to say how fine points are."""
        first, *rest = beliefs
        if first.covariances is not None:
            return Gaussians.gather([first, *rest], len(first.points))
        spread = first.points.std(1) + 1e-6
        return Points.gather([first, *rest], count, Resolution(0.01 * spread, 0.1 * spread, 1.0, 2048))

    def prepare(self, rows: Rows) -> Iterable[Any]:
        """Each row's evidence. Work that does not depend on the belief is done here, for many rows at once."""
        return rows.observations

    def start(self, prior: Belief | None) -> Latest[B]:
        return Latest(None, prior)

    def steps(self, state: Latest[B], rows: Rows) -> Iterator[Step[B]]:
        belief, prior = state.belief, state.prior
        columns = self.prepare(rows), rows.controls, rows.elapsed.tolist(), rows.numbers.tolist()
        for t, (evidence, control, elapsed, number) in enumerate(zip(*columns, strict=True)):
            if belief is None or elapsed == math.inf:
                predicted, prior, is_fresh = self.first(prior), None, True
            else:
                predicted, is_fresh = self.predict(belief, control, elapsed, number), False
            belief, log_likelihood = self.update(predicted, evidence)
            if rows.known is not None and np.isfinite(rows.known[t]).any():
                belief = self.condition(belief, rows.known[t])
            yield Step(predicted, belief, log_likelihood, is_fresh)

    def run(self, state: Latest[B], rows: Rows) -> tuple[Trace, Latest[B]]:
        log_likelihoods, last = [], None

        def beliefs() -> Iterator[B]:
            nonlocal last
            for step in self.steps(state, rows):
                log_likelihoods.append(step.log_likelihood)
                yield (last := step.filtered)

        cloud = self.gather(beliefs(), len(rows))
        return Trace(cloud, np.array(log_likelihoods)), Latest(last)


class Reversible(Recursive[B]):
    """A recursive filter that also has a backward step and a sensor to draw from, so it smooths and forecasts."""

    @abstractmethod
    def backward(self, before: B, predicted: B, later: B, control: Array, elapsed: float) -> B:
        """The smoothed belief at a row, from its filtered one and the next row's predicted and smoothed ones."""

    @abstractmethod
    def expect(self, belief: B, control: Array, rng: np.random.Generator) -> Belief:
        """The observation that a belief expects."""

    def smooth(self, state: Latest[B], rows: Rows, lag: int | None) -> Trace:
        steps = list(self.steps(state, rows))
        last = len(steps) - 1
        whole = 0 if lag is None else max(last - lag, 0)
        beliefs = [self.smoothed(steps, rows, t, t + (lag or 0))[0] for t in range(whole)]
        cloud = self.gather(beliefs + self.smoothed(steps, rows, whole, last), len(rows))
        return Trace(cloud, np.array([step.log_likelihood for step in steps]))

    def smoothed(self, steps: Sequence[Step[B]], rows: Rows, first: int, last: int) -> list[B]:
        """The beliefs at rows `first` to `last`, given the rows up to `last`."""
        beliefs = [steps[last].filtered]
        for t in range(last, first, -1):
            before, step = steps[t - 1].filtered, steps[t]
            if not step.is_fresh:
                before = self.backward(before, step.predicted, beliefs[-1], rows.controls[t], rows.elapsed[t])
            beliefs.append(before)
        return beliefs[::-1]

    def observe(self, state: Latest[B], rows: Rows, seed: int) -> Iterator[Belief]:
        for step, control, number in zip(self.steps(state, rows), rows.controls, rows.numbers.tolist(), strict=True):
            yield self.expect(step.predicted, control, np.random.default_rng(row_key(seed, number)))
