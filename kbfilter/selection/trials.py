"""Run a candidate over blocks of training rows that it has not learned from, and score its densities."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, evenly
from kbfilter.embeddings.belief import RESTART, Rows
from kbfilter.embeddings.mixture import Mixture, chain
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.examples import Examples
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import AS_IS, MEMBER_COMPONENTS, WIDTHS, Region, Widening
from kbfilter.selection.stacking import best_shares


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
    has_given_motion: bool = False
    is_hedged: bool = False  # see `stack`
    tried: list["Trial"] = field(default_factory=list)

    @cached_property
    def region(self) -> Region:
        examples, known = self.examples, self.examples.known
        return Region.around(examples.states[known], examples.space.angles, examples.folds[known])

    @cached_property
    def stretches(self) -> list[Stretch]:
        return self._stretches(0)

    @cached_property
    def sources(self) -> Array:
        return np.concatenate([stretch.sources for stretch in self.stretches])

    @cached_property
    def spaced(self) -> list[Array]:
        """The rows that get a density, as positions within each fold's held-out rows."""
        return [evenly(len(stretch.held), self.scored // len(self.stretches)) for stretch in self.stretches]

    @cached_property
    def truth(self) -> Array:
        pairs = zip(self.stretches, self.spaced, strict=True)
        return np.asarray(self.runs.states[np.concatenate([stretch.sources[rows] for stretch, rows in pairs])])

    def run(self, name: str, member: Filter[Any]) -> "Trial":
        self.on_trial(name)
        traces = []
        for stretch in self._stretches(member.warm_up):
            held_out = member.without(stretch.fold)
            (cloud, log_likelihood, trust), _ = held_out.run(held_out.start(None), stretch.rows)
            traces.append(Trace(cloud[stretch.held], log_likelihood[stretch.held], trust[stretch.held]))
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
    member: Filter[Any]
    traces: list[Trace]
    trials: Trials

    @cached_property
    def mixture(self) -> Mixture:
        clouds = [trace.cloud[rows] for trace, rows in zip(self.traces, self.trials.spaced, strict=True)]
        return chain([cloud.recover(self.trials.examples.space, MEMBER_COMPONENTS) for cloud in clouds])

    @cached_property
    def errors(self) -> Array:
        """The mean's error (scored row, coordinate), in standard units."""
        space = self.trials.examples.space
        return space.difference(self.mixture.mean(), self.trials.truth)

    @cached_property
    def error_score(self) -> float:
        """Minus the log of the mean's typical error: what a Gaussian about it would score in each coordinate."""
        return float(-np.log((self.errors**2).mean() + 1e-20) / 2)

    @cached_property
    def densities(self) -> Array:
        """At the true states (scored row, variant)."""
        trials, truth = self.trials, self.trials.truth[:, None]
        variants = Widening(WIDTHS, np.ones((1, len(AS_IS)))).variants(0, self.mixture, trials.region.covariance)
        densities = np.exp(np.hstack([Density(one, trials.examples.space).log_density(truth) for one in variants]))
        return np.asarray(densities + RESTART * densities[:, -1:] + 1e-100)

    @cached_property
    def score(self) -> float:
        """The mean log density at the truth, once the widths are calibrated."""
        return float(np.log(self.densities @ best_shares(self.densities)).mean())
