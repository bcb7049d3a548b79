"""The state regressed on the whole history of readings and controls, with the size of that estimate's error."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, blocks, row_key
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.models.decoder.channels import ChannelMemory, Channels, Inputs
from kbfilter.models.decoder.committee import Committee, Memories, weighted
from kbfilter.models.decoder.spread import LEAST_SPREAD, Ignorance, Spread
from kbfilter.models.decoder.targets import Targets

NEARLY = 0.9  # of a step; a row that comes this long after the last whole step completes the next
DRAWS = 2048
DISAGREEMENT_WEIGHT = 0.5  # of its log among the features, beside estimates in standard units


class Regressed(NamedTuple):
    """What some rows say of the state. See `Targets` for an estimate's entries."""

    estimates: Array  # (row, entry)
    deviations: Array  # (row, entry) the standard deviation of the error that remains with a whole history
    ignorance: Array  # (row, entry) the share of the training variance that missing history adds
    features: Array  # (row, feature) on which the shape of the error may depend
    inputs: Array  # (row, input) with their gaps filled
    is_whole: Array  # (row,) whether it completes a step
    log_likelihood: Array  # (row,)


@stored("regression-memory")
@dataclass(frozen=True)
class RegressionMemory:
    channels: ChannelMemory
    learners: tuple[Memories, Memories]
    outputs: Array | None = None  # (learner, 1, output) at the last whole step
    phase: float = 0.0  # the part of a step that has passed since then


@stored("history-regression")
@dataclass(frozen=True)
class HistoryRegression:
    targets: Targets
    channels: Channels
    committee: Committee
    spread: Spread | None  # None where no coordinate is continuous
    vote_deviations: Array  # (class,)
    variances: Array  # (entry,) in training
    ignorance: Ignorance

    def start(self) -> RegressionMemory:
        return RegressionMemory(self.channels.start(), self.committee.start)

    def run(self, memory: RegressionMemory, rows: Rows) -> tuple[Regressed, RegressionMemory]:
        inputs, channels = self.channels(rows, memory.channels)
        outputs, is_whole, memory = (self._between_steps if rows.is_split else self._on_steps)(memory, inputs, rows)
        estimates, disagreements = consensus(self.targets, self.committee.curved.shares, outputs)
        centres = estimates[:, : self.targets.size]
        deviations = np.empty(estimates.shape)
        deviations[:, self.targets.size :] = self.vote_deviations
        features = centres
        if self.spread:
            deviations[:, : self.targets.size] = self.spread(centres, disagreements)
            features = error_features(self.targets, self.spread, centres, disagreements)
        regressed = Regressed(
            estimates,
            capped(deviations, self.variances),
            self.ignorance(inputs.coldness, inputs.unseen),
            features,
            inputs.values,
            is_whole,
            inputs.log_likelihood,
        )
        return regressed, replace(memory, channels=channels)

    def observe(self, memory: RegressionMemory, rows: Rows, seed: int) -> Iterator[Array]:
        """Draws (channel, draw) of the observation at each of some rows that have none."""
        channels = memory.channels
        for t, number in enumerate(rows.numbers.tolist()):
            channels = self.channels(rows[t : t + 1], channels)[1]
            yield self.channels.draw(channels, DRAWS, np.random.default_rng(row_key(seed, number)))

    def without(self, fold: int) -> "HistoryRegression":
        return replace(self, committee=self.committee.without(fold), spread=self.spread and self.spread.without(fold))

    @property
    def cost(self) -> float:
        return 10 + self.committee.products / 10_000

    def _on_steps(self, memory: RegressionMemory, inputs: Inputs, rows: Rows) -> tuple[Array, Array, RegressionMemory]:
        """The learners' outputs (learner, row, output), where every row is one step."""
        learners, parts = memory.learners, []
        for block in blocks(len(rows), 8000):
            fresh = rows.elapsed[block] == np.inf
            outputs, learners = self.committee(inputs.values[block], inputs.coldness[block], fresh, learners)
            parts.append(outputs)
        memory = RegressionMemory(memory.channels, learners, outputs[:, -1:])
        return np.concatenate(parts, 1), np.ones(len(rows), bool), memory

    def _between_steps(
        self, memory: RegressionMemory, inputs: Inputs, rows: Rows
    ) -> tuple[Array, Array, RegressionMemory]:
        """The learners know only whole steps. A row within one tries that step, and goes its share of the way.

        The channels' own model keeps such a row's readings for the step's end.
        """
        parts, is_whole = [], np.zeros(len(rows), bool)
        for t, elapsed in enumerate(rows.elapsed.tolist()):
            row = slice(t, t + 1)
            outputs, _, stepped = self._on_steps(memory, Inputs(*(part[row] for part in inputs)), rows[row])
            phase = memory.phase + elapsed
            if phase >= NEARLY or memory.outputs is None:
                is_whole[t] = True
                memory = replace(stepped, phase=phase - 1 if phase < 2 else 0.0)
            else:
                outputs = memory.outputs + max(phase, 0) * (outputs - memory.outputs)
                memory = replace(memory, phase=phase)
            parts.append(outputs)
        return np.concatenate(parts, 1), is_whole, memory


def consensus(targets: Targets, shares: Array, outputs: Array) -> tuple[Array, Array]:
    """From `outputs` (learner, row, output): the estimates (row, entry), and the learners' variance about the
    continuous ones."""
    estimates = targets.decode(weighted(shares, outputs))
    gaps = targets.difference(targets.decode(outputs), estimates)[..., : targets.size]
    return estimates, weighted(np.sqrt(shares), gaps**2)


def error_features(targets: Targets, spread: Spread, centres: Array, disagreements: Array) -> Array:
    """(row, feature): where the learners put the state, and last how far they disagree."""
    disagreement = np.log1p(disagreements / spread.usual).mean(1)
    return np.column_stack([lift(centres.T, targets.angles).T, DISAGREEMENT_WEIGHT * disagreement])


def capped(deviations: Array, variances: Array) -> Array:
    """A power law has no limit, but an estimate should not do worse than the mean of the training states."""
    return np.asarray(np.minimum(deviations, np.sqrt(variances) + LEAST_SPREAD))
