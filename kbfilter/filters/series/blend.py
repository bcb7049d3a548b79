"""A series whose motion is partly nonlinear: the mix of a structural filter and a filter on its lags.

The lags are the readings themselves, so only the structural filter can tell a reading from its noise. It therefore
answers alone at the rows that are seen, unless the lags foresee a reading better than that much noise would allow.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.filters.recursive import Latest
from kbfilter.filters.series.reveal import RevealUpdate
from kbfilter.filters.series.structural import Known, StructuralFilter
from kbfilter.filters.weighted import WeightedFilter
from kbfilter.recovery.cloud import Points

Both = tuple[Known, Latest[Belief]]


@stored("series-blend")
@dataclass(frozen=True)
class Blend(Filter[Both]):
    structural: StructuralFilter
    nonlinear: WeightedFilter[Belief]
    share: float  # of the nonlinear filter
    denoises: bool

    @property
    def cost(self) -> float:
        return self.structural.cost + self.nonlinear.cost

    @property
    def extrapolates(self) -> bool:
        return True

    def start(self, prior: Belief | None) -> Both:
        return self.structural.start(prior), self.nonlinear.start(prior)

    def run(self, state: Both, rows: Rows) -> tuple[Trace, Both]:
        (first, known), (second, latest) = self.structural.run(state[0], rows), self.nonlinear.run(state[1], rows)
        return self._mixed(first, second, rows), (known, latest)

    def smooth(self, state: Both, rows: Rows, lag: int | None) -> Trace:
        first, second = self.structural.smooth(state[0], rows, lag), self.nonlinear.smooth(state[1], rows, lag)
        return self._mixed(first, second, rows)

    def sample_paths(self, state: Both, rows: Rows, count: int, rng: np.random.Generator) -> Array:
        wanted = rng.binomial(count, self._shares(rows).min())
        first = [self.structural.sample_paths(state[0], rows, count - wanted, rng)] if wanted < count else []
        second = [self.nonlinear.sample_paths(state[1], rows, wanted, rng)] if wanted else []
        return np.concatenate(first + second, 1)

    def most_probable_path(self, state: Both, rows: Rows) -> Array:
        if self._shares(rows).min() > 0.5:
            return self.nonlinear.most_probable_path(state[1], rows)
        return self.structural.most_probable_path(state[0], rows)

    def observe(self, state: Both, rows: Rows, seed: int) -> Iterator[Belief]:
        beliefs = self.structural.observe(state[0], rows, seed), self.nonlinear.observe(state[1], rows, seed)
        for first, second in zip(*beliefs, strict=True):
            weights = np.concatenate([(1 - self.share) * first.weights, self.share * second.weights])
            yield Belief(np.hstack([first.points, second.points]), weights)

    def _shares(self, rows: Rows) -> Array:
        return np.where(np.isfinite(rows.observations).all(1), float(not self.denoises), self.share)

    def _mixed(self, first: Trace, second: Trace, rows: Rows) -> Trace:
        linear, curved, shares = first.cloud, second.cloud, self._shares(rows)[:, None].astype(np.float32)
        assert isinstance(linear, Points) and isinstance(curved, Points)
        points = np.concatenate([linear.points, curved.points], 2)
        weights = np.hstack([(1 - shares) * linear.weights, shares * curved.weights])
        with np.errstate(divide="ignore"):
            logs = np.log([[1 - self.share], [self.share]]) + np.array([first.log_likelihood, second.log_likelihood])
        return Trace(Points(points, weights, curved.resolution), np.logaddexp(*logs))


def structural_part(member: object) -> StructuralFilter | None:
    inner = member.structural if isinstance(member, Blend) else member
    return inner if isinstance(inner, StructuralFilter) else None


def follows_series(member: object) -> bool:
    """Whether a filter was fitted on a series with no true states."""
    return structural_part(member) is not None or isinstance(getattr(member, "rule", None), RevealUpdate)
