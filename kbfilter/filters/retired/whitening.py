"""Sensor errors that persist, for point atoms: condition each reading on the one before.

If the error follows e_t = ρ e_{t−1} + noise, then y_t − ρ y_{t−1} depends on the recent states and on fresh noise
alone (Bryson and Henrikson 1968). A state with memory holds those recent states.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.filters.recursive import Latest
from kbfilter.filters.weighted import WeightedFilter


@stored("whitened-state")
@dataclass(frozen=True)
class WhitenedState:
    latest: Latest[Belief]
    observation: Array | None = None


def whiten(rows: Rows, persistence: Array, last: Array | None = None) -> Rows:
    """The channels double. A reading goes to the second half as y_t − ρ y_{t−1}, or stays in the first half where
    ρ is 0 or the one before is missing, or fresh noise drowns the error that persists."""
    now = rows.observations
    before = np.vstack([np.full(now.shape[1], np.nan) if last is None else last, now[:-1]])
    before[np.isinf(rows.elapsed)] = np.nan
    fresh = np.where(persistence != 0, now - persistence * before, np.nan)
    if (extra := rows.extra_noise) is not None:
        fresh[extra > 0], extra = np.nan, np.c_[extra, np.zeros(extra.shape)]
    return replace(rows, observations=np.c_[np.where(np.isnan(fresh), now, np.nan), fresh], extra_noise=extra)


@stored("whitened-filter")
@dataclass(frozen=True)
class Whitened(Filter[WhitenedState]):
    inner: WeightedFilter[Belief]
    persistence: Array  # (channel,) ρ

    @property
    def cost(self) -> float:
        return self.inner.cost

    @property
    def extrapolates(self) -> bool:
        return self.inner.extrapolates

    @property
    def heeds_extra_noise(self) -> bool:
        return self.inner.heeds_extra_noise

    @property
    def heeds_known_states(self) -> bool:
        return self.inner.heeds_known_states

    @property
    def splits_steps(self) -> bool:
        return self.inner.splits_steps

    def without(self, fold: int) -> Self:
        return replace(self, inner=self.inner.without(fold))

    def start(self, prior: Belief | None) -> WhitenedState:
        return WhitenedState(self.inner.start(prior))

    def run(self, state: WhitenedState, rows: Rows) -> tuple[Trace, WhitenedState]:
        trace, latest = self.inner.run(*self._seen(state, rows))
        return trace, WhitenedState(latest, rows.observations[-1])

    def smooth(self, state: WhitenedState, rows: Rows, lag: int | None) -> Trace:
        return self.inner.smooth(*self._seen(state, rows), lag)

    def sample_paths(self, state: WhitenedState, rows: Rows, count: int, rng: np.random.Generator) -> Array:
        return self.inner.sample_paths(*self._seen(state, rows), count, rng)

    def most_probable_path(self, state: WhitenedState, rows: Rows) -> Array:
        return self.inner.most_probable_path(*self._seen(state, rows))

    def observe(self, state: WhitenedState, rows: Rows, seed: int) -> Iterator[Belief]:
        last = np.full((1, 1), np.nan) if state.observation is None else state.observation[:, None]
        for expected in self.inner.observe(*self._seen(state, rows), seed):
            plain, fresh = np.split(expected.points, 2)
            persistent = fresh + self.persistence[:, None] * last
            last = np.where(np.isnan(persistent), plain, persistent)
            yield Belief(last, expected.weights)

    def _seen(self, state: WhitenedState, rows: Rows) -> tuple[Latest[Belief], Rows]:
        return state.latest, whiten(rows, self.persistence, state.observation)
