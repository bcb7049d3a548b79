"""Run a candidate over blocks of training rows that it has not learned from, and score its densities."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, effective_count, evenly
from kbfilter.embeddings.belief import RESTART, Rows
from kbfilter.embeddings.mixture import Mixture, chain
from kbfilter.filters.filtering import Carry, HistoryFilter, Member, Trace
from kbfilter.models.examples import Examples
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import AS_IS, MEMBER_COMPONENTS, WIDTHS, Region, Widening
from kbfilter.selection.stacking import best_shares

WARM_UP = 25
HISTORY_WARM_UP = 600
QUICK_ATOMS, QUICK_COMPONENTS = 96, 3


class Stretch(NamedTuple):
    """One fold's windows, end to end, each after the rows that warm a filter up."""

    fold: int
    rows: Rows
    held: Array  # positions in `rows`
    sources: Array  # the same rows' positions in the examples


@dataclass
class Trials:
    """The held-out rows, and a record of every candidate tried on them."""

    examples: Examples  # what the candidates learn from
    runs: Examples  # what they are run on: the same rows, unless those have no order
    window: int = 60  # rows per block
    scored: int = 600  # of those, how many get a density
    on_trial: Callable[[str], object] = lambda name: None
    is_hedged: bool = False  # see `stack`
    tried: list["Trial"] = field(default_factory=list)

    @cached_property
    def region(self) -> Region:
        examples, known = self.examples, self.examples.known
        return Region.around(examples.states[known], examples.space.angles, examples.folds[known])

    @cached_property
    def stretches(self) -> dict[int, list[Stretch]]:
        return {warm_up: self._stretches(warm_up) for warm_up in (WARM_UP, HISTORY_WARM_UP)}

    @cached_property
    def sources(self) -> Array:
        return np.concatenate([stretch.sources for stretch in self.stretches[WARM_UP]])

    def spaced(self, count: int) -> list[Array]:
        """About `count` held-out rows in all, as positions within each fold's."""
        stretches = self.stretches[WARM_UP]
        return [evenly(len(stretch.held), count // len(stretches)) for stretch in stretches]

    def truth(self, count: int) -> Array:
        pairs = zip(self.stretches[WARM_UP], self.spaced(count), strict=True)
        return np.asarray(self.runs.states[np.concatenate([stretch.sources[rows] for stretch, rows in pairs])])

    def run(self, name: str, member: Member) -> "Trial":
        self.on_trial(name)
        stretches = self.stretches[HISTORY_WARM_UP if isinstance(member, HistoryFilter) else WARM_UP]
        traces = []
        for stretch in stretches:
            cloud, log_likelihood, trust, _ = member.without(stretch.fold).run(Carry(), stretch.rows)
            traces.append(Trace(cloud[stretch.held], log_likelihood[stretch.held], trust[stretch.held], Carry()))
        self.tried.append(Trial(name, member, traces, self))
        return self.tried[-1]

    def _windows(self, rows: Array) -> Iterator[Array]:
        """One window in each block of these rows, or three short ones in a long block."""
        blocks = self.runs.blocks[rows]
        for block in np.unique(blocks):
            inside = rows[blocks == block]
            count, length = (3, self.window // 2) if len(inside) > 10 * self.window else (1, self.window)
            for part in np.array_split(inside, count):
                # The golden ratio spreads the windows over all parts of a run.
                first = int(block * 0.618 % 1 * max(len(part) - length, 0))
                yield part[first : first + length]

    def _stretches(self, warm_up: int) -> list[Stretch]:
        examples, known = self.runs, self.runs.known
        stretches = []
        for fold in np.unique(examples.folds[known]):
            windows, held = [], []
            for inside in self._windows(known[examples.folds[known] == fold]):
                windows.append(np.arange(max(inside[0] - warm_up, 0), inside[-1] + 1))
                held.append(np.isin(windows[-1], inside))
            sources, is_held = np.concatenate(windows), np.concatenate(held)
            rows = examples.rows[sources]
            rows.elapsed[np.cumsum([0, *map(len, windows[:-1])])] = np.inf
            stretches.append(Stretch(int(fold), rows, np.flatnonzero(is_held), sources[is_held]))
        return stretches


@dataclass(eq=False)
class Trial:
    name: str
    member: Member
    traces: list[Trace]
    trials: Trials

    @cached_property
    def errors(self) -> Array:
        """The mean's error (row, coordinate), in standard units."""
        examples = self.trials.runs
        means = np.concatenate([trace.cloud.mean(examples.space.angles) for trace in self.traces])
        return examples.space.difference(means, examples.states[self.trials.sources])

    @property
    def squared_error(self) -> float:
        return float((self.errors**2).sum(1).mean())

    def effective_atoms(self, quantile: float = 0.5) -> float:
        counts = np.concatenate([effective_count(trace.cloud.weights) for trace in self.traces])
        return float(np.quantile(counts, quantile))

    @cached_property
    def rough_score(self) -> float:
        """The mean log density from a coarse recovery, good enough to compare like with like."""
        count = 2 * self.trials.scored // 3
        return _calibrated(self._at_truth(self._recovered(count, QUICK_COMPONENTS, QUICK_ATOMS), count))

    @cached_property
    def mixture(self) -> Mixture:
        return self._recovered(self.trials.scored, MEMBER_COMPONENTS, None)

    @cached_property
    def densities(self) -> Array:
        """At the true states (scored row, variant)."""
        return self._at_truth(self.mixture, self.trials.scored)

    @property
    def score(self) -> float:
        return _calibrated(self.densities)

    def _recovered(self, count: int, components: int, atoms: int | None) -> Mixture:
        clouds = [trace.cloud[rows] for trace, rows in zip(self.traces, self.trials.spaced(count), strict=True)]
        return chain([cloud.recover(self.trials.examples.space, components, atoms) for cloud in clouds])

    def _at_truth(self, mixture: Mixture, count: int) -> Array:
        trials, truth = self.trials, self.trials.truth(count)[:, None]
        variants = Widening(WIDTHS, np.ones((1, len(AS_IS)))).variants(0, mixture, trials.region.covariance)
        densities = np.exp(np.hstack([Density(one, trials.examples.space).log_density(truth) for one in variants]))
        return np.asarray(densities + RESTART * densities[:, -1:] + 1e-100)


def _calibrated(densities: Array) -> float:
    return float(np.log(densities @ best_shares(densities)).mean())
