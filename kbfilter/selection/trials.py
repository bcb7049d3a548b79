"""Run a candidate over blocks of training rows that it has not learned from, and score its densities."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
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
from kbfilter.selection.thresholds import HOPELESS, LEAST_VISITS, MOST_CLASSES, STEP_GAIN

LEAST_READINGS = 20
LONGEST_WARM_UP = 2500


class Stretch(NamedTuple):
    """One fold's windows, end to end, each after the rows that warm a filter up. Those that meet run on."""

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
    def present(self) -> Array:
        """How many channels each held-out row has."""
        return np.asarray(np.isfinite(self.runs.rows.observations[self.sources]).sum(1))

    @cached_property
    def scored_rows(self) -> Array:
        """The rows that get a density, as positions among all the held-out ones."""
        firsts = np.cumsum([0, *(len(stretch.held) for stretch in self.stretches)])
        return np.concatenate([first + rows for first, rows in zip(firsts, self.spaced, strict=False)])

    @cached_property
    def truth(self) -> Array:
        return np.asarray(self.runs.states[self.sources[self.scored_rows]])

    @cached_property
    def blur(self) -> Array:
        """A covariance that every scored density gains. Where a state repeats a few values exactly, candidates then
        compete on the mass that they give the right value, and not on how narrow their spikes are."""
        values = [np.unique(column) for column in self.examples.states[self.examples.known].T]
        most = min(MOST_CLASSES, len(self.examples.known) / LEAST_VISITS)
        return np.diag([(np.diff(own).min() / 20) ** 2 if 1 < len(own) <= most else 0.0 for own in values])

    def run(self, name: str, member: Filter[Any], may_stop: bool = False, rival: "Trial | None" = None) -> "Trial":
        """Fold by fold. If it `may_stop`, a candidate that falls hopelessly behind is spared the other folds, and so
        is one that is unlikely to beat its `rival`."""
        self.on_trial(name)
        trial, stretches = Trial(name, member, self), self._stretches(member.warm_up)
        for done, (stretch, scored) in enumerate(zip(stretches, self.spaced, strict=True), 1):
            held_out = member.without(stretch.fold)
            (cloud, log_likelihood), _ = held_out.run(held_out.start(None), stretch.rows)
            trial.add(Trace(cloud[stretch.held], log_likelihood[stretch.held]), scored)
            if may_stop and self.lag(trial) > HOPELESS * len(stretches) / done:
                break
            behind = rival.scores(len(trial.errors))[0] - trial.score if rival else -np.inf
            if behind > 2 * STEP_GAIN * (len(stretches) / done - 2):
                break
        self.tried.append(trial)
        return trial

    def lag(self, trial: "Trial") -> float:
        """How far it is behind the best on the same rows. A hedged mix has a use for the best mean too."""
        rows, others = len(trial.errors), [other for other in self.tried if other.is_complete]
        lags = np.max([other.scores(rows) for other in [trial, *others]], 0) - trial.scores(rows)
        return float(lags.min() if self.is_hedged else lags[0])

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
        stretches, readings = [], np.isfinite(examples.rows.observations).any(1).cumsum()
        starts = np.maximum.accumulate(np.arange(len(readings)) * np.isinf(examples.rows.elapsed))
        for fold in np.unique(examples.folds[known]):
            windows, is_run = list(self._windows(known[examples.folds[known] == fold])), np.zeros(len(readings), bool)
            for inside in windows:
                # Only rows with a reading warm a filter up, and a cold start within an outage says nothing about it.
                first = readings.searchsorted(readings[inside[0]] - min(warm_up, LEAST_READINGS))
                first = max(min(first, inside[0] - warm_up), inside[0] - LONGEST_WARM_UP, starts[inside[0]])
                is_run[first : inside[-1] + 1] = True
            sources = np.flatnonzero(is_run)
            rows, held = examples.rows[sources], sources.searchsorted(np.concatenate(windows))
            rows.elapsed[np.diff(sources, prepend=-2) > 1] = np.inf
            stretches.append(Stretch(int(fold), rows, held, sources[held]))
        return stretches


@dataclass(eq=False)
class Trial:
    """One candidate's results on the folds that it has run, in order."""

    name: str
    member: Filter[Any]
    trials: Trials
    traces: list[Trace] = field(default_factory=list)
    mixture: Mixture = field(init=False)  # at the scored rows
    errors: Array = field(init=False)  # (scored row, coordinate) of the mean, in standard units
    densities: Array = field(init=False)  # (scored row, variant) at the true states
    logs: Array = field(init=False)  # (scored row,) of the density, once its widths are calibrated

    def add(self, trace: Trace, scored: Array) -> None:
        """Take the next fold's trace, of which the rows `scored` get a density."""
        trials, space, done = self.trials, self.trials.examples.space, len(self.errors) if self.traces else 0
        mixture, truth = trace.cloud[scored].recover(space, MEMBER_COMPONENTS), trials.truth[done : done + len(scored)]
        mixture = replace(mixture, covariances=mixture.covariances + trials.blur)
        variants = Widening(WIDTHS, np.ones((1, len(AS_IS)))).variants(0, mixture, trials.region.covariance)
        densities = np.exp(np.hstack([Density(one, space).log_density(truth[:, None]) for one in variants]))
        densities += RESTART * densities[:, -1:] + 1e-100
        self.mixture = chain([self.mixture, mixture]) if done else mixture
        self.densities = np.concatenate([self.densities, densities]) if done else densities
        self.errors = space.difference(self.mixture.mean(), trials.truth[: len(self.mixture)])
        self.logs = np.log(self.densities @ best_shares(self.densities))
        self.traces.append(trace)

    @property
    def log_likelihoods(self) -> Array:
        """(held-out row,) of the observations."""
        return np.concatenate([trace.log_likelihood for trace in self.traces])

    @property
    def is_complete(self) -> bool:
        return len(self.traces) == len(self.trials.stretches)

    @property
    def score(self) -> float:
        return float(self.logs.mean())

    def scores(self, rows: int) -> Array:
        """On the first so many scored rows: the mean log density, and minus the log of the mean's typical error."""
        return np.array([self.logs[:rows].mean(), -np.log((self.errors[:rows] ** 2).mean() + 1e-20) / 2])
