"""Fit a regression on the history, and keep its held-out errors.

History is scarce at the start of a run, and training has few starts and few gaps. So stretches of the training rows
are replayed from cold, which teaches the learners what to do then. Others are replayed with readings taken out, which
shows what a gap costs.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Rows
from kbfilter.models.decoder.channels import Channels
from kbfilter.models.decoder.committee import Committee, Recruitment, weighted
from kbfilter.models.decoder.regression import HistoryRegression, capped, consensus, error_features
from kbfilter.models.decoder.spread import LEAST_SPREAD, Ignorance, Spread, cold_costs, gap_costs
from kbfilter.models.decoder.targets import Targets
from kbfilter.models.examples import Examples
from kbfilter.regression.processes import Moments
from kbfilter.regression.sequence.learner import Runs

MOST_ROWS, STRETCHES = 30_000, 20  # of more rows than this, only so many stretches are used
REPLAYS, REPLAY_ROWS = 24, 160
REPLAY_SHARE = 0.1  # of the training weight
GAP_LENGTHS = (1, 2, 5, 15, 60)  # rows; each replay with gaps has one of these
GAP_KINDS = ("whole rows", "observations", "each column apart")
PROBED_GROUPS, PROBED_STRETCHES = 12, 3  # for the importance of the columns


class HeldOut(NamedTuple):
    """At the rows of `runs`, by learners that did not see them."""

    runs: Runs
    estimates: Array  # (row, entry)
    errors: Array  # (row, entry), 0 where the state is unknown
    deviations: Array  # (row, entry) that were expected of them, missing history included
    features: Array  # (row, feature)


@dataclass(frozen=True)
class RegressionTraining:
    """What the regressions on one set of examples share."""

    examples: Examples

    def fit(self, has_network: bool) -> tuple[HistoryRegression, HeldOut]:
        recruitment, states = self._recruitment
        runs, size = recruitment.runs, self._targets.size
        committee, outputs = recruitment.committee(has_network)
        estimates, disagreements = consensus(self._targets, committee.curved.shares, outputs)
        rows, is_known = runs.sample(8000), runs.weights > 0
        targets = self._targets.calibrated(states[rows], estimates[rows])
        errors = np.nan_to_num(targets.errors(states, estimates)) * is_known[:, None]
        squares = runs.stakes @ errors**2 / runs.stakes.sum() + LEAST_SPREAD**2
        variances = self.training.covariance.diagonal()

        def cold_start(deviations: Array) -> tuple[Array, Array]:
            """What it costs beside these `deviations` (row, entry), and the variance (row, entry) that it adds."""
            losses, usual = ((part[is_known] ** 2 / variances).mean(1) + 1e-12 for part in (errors, deviations))
            costs = cold_costs(recruitment.coldness[is_known], losses, usual)
            return costs, (recruitment.coldness @ costs)[:, None] * variances

        # The errors' own sizes and the cost of a cold start are fitted in turn, each given the other.
        spread, features = None, estimates[:, :size]
        deviations = np.tile(np.sqrt(squares), (len(errors), 1))
        cold, excess = cold_start(deviations)
        if size:
            warm = runs.weights / (1 + excess[:, :size].mean(1) / squares[:size].mean()) ** 2
            warm_runs = replace(runs, weights=warm / warm.max())
            spread, deviations[:, :size] = Spread.fit(warm_runs, estimates[:, :size], disagreements, errors[:, :size])
            features = error_features(targets, spread, estimates[:, :size], disagreements)
            cold, excess = cold_start(deviations)

        channels = replace(self._channels, importance=self._importance(committee))
        ignorance = Ignorance(cold, self._gap_costs(channels, committee, squares))
        regression = HistoryRegression(
            targets, channels, committee, spread, np.sqrt(squares[size:]), variances, ignorance
        )
        return regression, HeldOut(
            runs, estimates, errors, np.sqrt(capped(deviations, variances) ** 2 + excess), features
        )

    @cached_property
    def training(self) -> Moments:
        """Of the true entries."""
        recruitment, states = self._recruitment
        rows = recruitment.runs.sample(8000)
        return self._targets.moments(states[rows], np.full(len(rows), 1 / len(rows)))

    def _importance(self, committee: Committee) -> Array:
        """(column,) shares of how far the estimates move when a column, or a group of them, is held at its mean."""
        rows = self._replayed(PROBED_STRETCHES)
        inputs = self._channels(rows, self._channels.start())[0]
        committee = committee.without(0)
        whole = self._estimates(committee, inputs.values, inputs.coldness, rows)
        importance = np.empty(len(self._channels.centre))
        for group in np.array_split(np.arange(len(importance)), min(len(importance), PROBED_GROUPS)):
            values = inputs.values.copy()
            values[:, group] = 0
            changes = self._targets.difference(self._estimates(committee, values, inputs.coldness, rows), whole)
            importance[group] = (changes**2).mean() / len(group) + 1e-12
        return np.asarray(importance / importance.sum())

    def _gap_costs(self, channels: Channels, committee: Committee, squares: Array) -> Array:
        """An estimate from fewer readings is the mean of those from more, so its extra error is their difference."""
        rows = self._replayed(len(GAP_KINDS) * len(GAP_LENGTHS))
        whole, damaged = (channels(own, channels.start())[0] for own in (rows, _with_gaps(rows)))
        before, after = (self._estimates(committee, own.values, own.coldness, rows) for own in (whole, damaged))
        variances = self.training.covariance.diagonal()
        losses = self._targets.difference(after, before) ** 2 / variances
        unseen = (damaged.unseen - whole.unseen).clip(0)
        return np.transpose([gap_costs(unseen, *own) for own in zip(losses.T, squares / variances, strict=True)])

    def _estimates(self, committee: Committee, inputs: Array, coldness: Array, rows: Rows) -> Array:
        outputs = committee(inputs, coldness, np.isinf(rows.elapsed), committee.start)[0]
        return self._targets.decode(weighted(committee.curved.shares, outputs))

    @cached_property
    def _channels(self) -> Channels:
        return Channels.fit(self.examples)

    @cached_property
    def _targets(self) -> Targets:
        space = self.examples.space
        return Targets.fit(self.examples.states[self.examples.known, : space.size], space.angles, space.is_discrete)

    @cached_property
    def _recruitment(self) -> tuple[Recruitment, Array]:
        """Also the state at each of its rows, with 0 where that is unknown."""
        examples, total = self.examples, len(self.examples.states)
        whole = (
            np.arange(total) if total <= MOST_ROWS else np.unique(self._stretches(STRETCHES, MOST_ROWS // STRETCHES))
        )
        replays = self._stretches(REPLAYS, min(REPLAY_ROWS, total // 8))
        sources = np.r_[whole, replays.ravel()]
        rows, is_replay = examples.rows[sources], np.arange(len(sources)) >= len(whole)
        rows.elapsed[np.diff(sources, prepend=-2) != 1] = rows.elapsed[len(whole) :: replays.shape[1]] = np.inf
        inputs = self._channels(rows, self._channels.start())[0]
        states = examples.states[sources, : examples.space.size]
        is_known, early = np.isfinite(states).all(1), np.tile(1 / (np.arange(replays.shape[1]) + 5), len(replays))
        weights = is_known * np.r_[np.ones(len(whole)), (REPLAY_SHARE * len(whole) * early / early.sum()).clip(max=1)]
        targets = self._targets.encode(states := np.nan_to_num(states)).astype(np.float32, "C")
        # The errors of a cold start are mostly beyond help, and would drown the differences between fits.
        stakes = is_known * ~is_replay * (1.001 - inputs.coldness[:, -2]) ** 2
        fresh = np.isinf(rows.elapsed)
        runs = Runs(inputs.values, fresh, targets, weights, stakes / stakes.max(), examples.folds[sources])
        return Recruitment(runs, inputs.coldness), states

    def _replayed(self, count: int) -> Rows:
        """So many stretches of the training rows, each from a cold start."""
        stretches = self._stretches(count, min(REPLAY_ROWS, len(self.examples.states) // 2))
        rows = self.examples.rows[stretches.ravel()]
        rows.elapsed[:: stretches.shape[1]] = np.inf
        return rows

    def _stretches(self, count: int, length: int) -> Array:
        """Rows (stretch, row), spread over those with a state."""
        known = self.examples.known
        places = (np.arange(count) + np.arange(1, count + 1) * 0.618 % 1) / count  # uneven, to miss no rhythm
        firsts = known[(places * len(known)).astype(int)]
        return np.asarray(firsts.clip(max=len(self.examples.states) - length)[:, None] + np.arange(length))


def _with_gaps(rows: Rows) -> Rows:
    """Each part of the rows loses a third of its cells, in gaps of one length and of one kind."""
    rng = np.random.default_rng(0)
    cells = np.c_[rows.observations, rows.controls].astype(float)
    channels = rows.observations.shape[1]
    patterns = list(product(GAP_LENGTHS, GAP_KINDS))
    for part, (length, kind) in zip(np.array_split(cells, len(patterns)), patterns, strict=True):
        gaps = np.arange(len(part)) // length
        if kind == "each column apart":
            part[(rng.random((gaps[-1] + 1, part.shape[1])) < 1 / 3)[gaps]] = np.nan
        else:
            part[gaps % 3 == 1, : channels if kind == "observations" else None] = np.nan
    return replace(rows, observations=cells[:, :channels], controls=cells[:, channels:])
