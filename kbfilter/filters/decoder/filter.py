"""The decoder: the conditional distribution of the state given all the readings and controls so far.

A Bayes filter models how the state moves and what the sensor makes of it. A decoder regresses the state directly on
the history of the readings. It needs more examples, but assumes less. So it wins where the readings cause the state
(a pump fills a tank), where the sensor has a slow life of its own (a battery's voltage), and where many channels
share noise that no model of ours describes.

A row passes through three parts: `Channels` fills its gaps, a `Committee` of learners estimates the state, and a
`Readout` puts a density around the estimate. History is scarce at the start of a run, and training has few starts.
So stretches of the training rows are replayed from cold, which teaches the learners what to do then, and the readout
how wrong they will be.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters.decoder.channels import SPANS, Channels
from kbfilter.filters.decoder.committee import Committee, Memories, Recruitment
from kbfilter.filters.decoder.readout import Readout, Targets
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.examples import Examples
from kbfilter.recovery.cloud import Gaussians
from kbfilter.regression.sequence.learner import Runs

MOST_ROWS, STRETCHES = 30_000, 20  # of more rows than this, only so many stretches are used
REPLAYS, REPLAY_ROWS = 24, 160
REPLAY_SHARE = 0.1  # of the training weight
WARM_UP = 2500  # its rows are cheap, and what it learned of long memory should show in its trials
PRIOR_ROWS = 30  # a decoder cannot use a prior, so it leaves about so many rows to the filters that can


@stored("decoder-state")
@dataclass(frozen=True)
class DecoderState:
    channels: Array | None
    learners: tuple[Memories, Memories]
    has_prior: bool


@stored("decoder")
@dataclass(frozen=True)
class Decoder(Filter[DecoderState]):
    channels: Channels
    committee: Committee
    readout: Readout

    def start(self, prior: Belief | None) -> DecoderState:
        return DecoderState(None, self.committee.start, prior is not None)

    def run(self, state: DecoderState, rows: Rows) -> tuple[Trace, DecoderState]:
        """Trust falls with the share of the state that gaps have left unknown. At the start, every filter is cold."""
        inputs, coldness, memory = self.channels(rows, state.channels)
        fresh, memories, parts = rows.elapsed == np.inf, state.learners, []
        for block in blocks(len(rows), 8000):
            estimates, memories = self.committee(inputs[block], coldness[block], fresh[block], memories)
            parts.append(estimates)
        density = self.readout(coldness, self.committee.curved.shares, np.concatenate(parts, 1))
        from_gaps = coldness - (1 - 1 / SPANS) ** (rows.numbers[:, None] + 1)
        trust = (1 - self.readout.unknown(from_gaps)[:, 0]).clip(1e-5, 1) ** 4
        if state.has_prior:
            trust *= (rows.numbers / PRIOR_ROWS).clip(1e-20, 1) ** 8
        trace = Trace(Gaussians(density), np.full(len(rows), np.nan), trust)
        return trace, DecoderState(memory, memories, state.has_prior)

    def without(self, fold: int) -> "Decoder":
        return replace(self, committee=self.committee.without(fold), readout=self.readout.without(fold))

    @property
    def warm_up(self) -> int:
        return WARM_UP

    @property
    def cost(self) -> float:
        return 10 + self.committee.products / 10_000


@dataclass(frozen=True)
class DecoderTraining:
    """What the decoders of one set of examples share."""

    examples: Examples

    def decoder(self, has_network: bool) -> Decoder:
        recruitment, states = self._recruitment
        committee, estimates = recruitment.committee(has_network)
        runs, coldness = recruitment.runs, recruitment.coldness
        readout = Readout.fit(self._targets, runs, states, coldness, committee.curved.shares, estimates)
        return Decoder(self._channels, committee, readout)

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
        inputs, coldness, _ = self._channels(rows, None)
        states = examples.states[sources, : examples.space.size]
        is_known, early = np.isfinite(states).all(1), np.tile(1 / (np.arange(replays.shape[1]) + 5), len(replays))
        weights = is_known * np.r_[np.ones(len(whole)), (REPLAY_SHARE * len(whole) * early / early.sum()).clip(max=1)]
        targets = self._targets.encode(states := np.nan_to_num(states)).astype(np.float32, "C")
        # The errors of a cold start are mostly beyond help, and would drown the differences between fits.
        stakes = is_known * ~is_replay * (1.001 - coldness[:, -2]) ** 2
        runs = Runs(inputs, np.isinf(rows.elapsed), targets, weights, stakes / stakes.max(), examples.folds[sources])
        return Recruitment(runs, coldness), states

    def _stretches(self, count: int, length: int) -> Array:
        """Rows (stretch, row), spread over those with a state."""
        known = self.examples.known
        places = (np.arange(count) + np.arange(1, count + 1) * 0.618 % 1) / count  # uneven, to miss no rhythm
        firsts = known[(places * len(known)).astype(int)]
        return np.asarray(firsts.clip(max=len(self.examples.states) - length)[:, None] + np.arange(length))
