"""From rows with gaps to the complete inputs that the learners need.

The columns have a linear model of their own, as sums of hidden first-order processes. It fills their gaps, says how
much of them is unknown there, forecasts them, and gives each row a likelihood.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, forward_filled
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.models.examples import Examples
from kbfilter.regression.processes import Moments, Processes, Tracked

SPANS = np.array([1.0, 3.0, 9.0, 27.0, 81.0])
"""Missing history is measured by running averages over so many rows."""

WILD = 3  # a reading this many ranges beyond the training range counts as missing
SKEWED = 1.0  # the skewness from which an upper tail counts as long
OFTEN = 0.02  # where a channel is missing more often than this, its being missing is an input too
MOST_FACTORS = 12
MOST_ROWS = 20_000
LEAST_ROOT = 0.1  # in standard deviations of the root, whose slope is infinite at 0


class Inputs(NamedTuple):
    values: Array  # (row, input), in single precision
    coldness: Array  # (row, span) the share of each span that lies before the run's start or a jump in time
    unseen: Array  # (row, span) the share of the columns' variance that gaps have left unknown
    log_likelihood: Array  # (row,) of the observations, given the earlier rows and the controls


@stored("channel-memory")
@dataclass(frozen=True)
class ChannelMemory:
    hidden: Moments
    columns: Array  # (2, column) the last value, and the steps since it was read
    averages: Array  # (2, span) the last `coldness` and `unseen`

    @classmethod
    def empty(cls, processes: int, columns: int) -> "ChannelMemory":
        averages = np.array([np.ones(len(SPANS)), np.zeros(len(SPANS))])
        return cls(Moments.stationary(processes), np.zeros((2, columns)), averages)


@stored("decoder-channels")
@dataclass(frozen=True)
class Channels:
    """The columns are the observations and then the controls, with each angle as a cosine and a sine."""

    angles: Array  # (observation + control,)
    zeros: Array  # (observation,) the user's 0 where it is taken as a root, which steadies its noise; otherwise NaN
    centre: Array  # (column,)
    scale: Array  # (column,) infinite where training never saw it move
    limits: Array  # (2, column)
    patience: Array  # (column,) the longest gap that was common in training, in rows
    flagged: Array  # indices of the columns whose absence is an input
    steps: Array  # (2,) the least and the most time between rows that was common in training
    processes: Processes  # of the standardised columns
    importance: Array  # (column,) its share of what the estimates lose when nothing is seen

    @classmethod
    def fit(cls, examples: Examples) -> "Channels":
        rows = examples.rows
        zeros = _zeros_of_sizes(examples)
        angles = np.r_[examples.observation_angles, np.resize(examples.control_angles, rows.controls.shape[1])]
        values = _columns(rows, angles, zeros)
        centre, scale, low, high, patience = np.array([_summary(column) for column in values.T]).T.copy()
        limits = np.array([low - WILD * (high - low), high + WILD * (high - low)])
        flagged = np.flatnonzero(abs(np.isnan(values).mean(0) - 0.5) < 0.5 - OFTEN)
        steps = np.quantile(rows.elapsed[np.isfinite(rows.elapsed)], [0.02, 0.98]) * [0.8, 1.25]
        held = np.nan_to_num(forward_filled((values[-MOST_ROWS:] - centre) / scale))
        processes = Processes.fit(held, MOST_FACTORS)
        importance = np.full(len(centre), 1 / len(centre))
        return cls(angles, zeros, centre, scale, limits, patience, flagged, steps, processes, importance)

    def start(self) -> ChannelMemory:
        return ChannelMemory.empty(len(self.processes.persistence), len(self.centre))

    def __call__(self, rows: Rows, memory: ChannelMemory) -> tuple[Inputs, ChannelMemory]:
        """Through a gap as long as those of training, the last reading is held. After that the model fills it."""
        values = _columns(rows, self.angles, self.zeros)
        standard = (values - self.centre) / self.scale
        usable = np.where((self.limits[0] <= values) & (values <= self.limits[1]), standard, np.nan)
        tracked, hidden = self.processes.track(memory.hidden, usable, rows.elapsed, self._controls_first)
        memory = replace(memory, hidden=hidden, columns=memory.columns.copy(), averages=memory.averages.copy())
        inputs = np.empty((len(rows), len(self.centre) + len(self.flagged)), np.float32)
        averages = np.empty((2, len(rows), len(SPANS)))
        _fill(
            usable, tracked.filled, tracked.filled_variances * self.importance, plain(rows.elapsed), rows.is_split,
            self.patience, self.flagged, self.steps, memory.columns, memory.averages, inputs, averages,
        )  # fmt: skip
        return Inputs(inputs, averages[0], averages[1], self._log_likelihood(values, standard, tracked)), memory

    def draw(self, memory: ChannelMemory, count: int, rng: np.random.Generator) -> Array:
        """Observations (channel, count) at the last row, if it had none."""
        hidden = rng.multivariate_normal(memory.hidden.mean, memory.hidden.covariance, count, "ignore")
        standard = rng.normal(hidden @ self.processes.loadings.T, np.sqrt(self.processes.noise))
        values = self.centre + standard * np.nan_to_num(self.scale, posinf=0)
        angles = np.flatnonzero(self.angles)
        values[:, angles] = np.arctan2(values[:, len(self.angles) :], values[:, angles])
        readings = values[:, : len(self.zeros)]
        return np.asarray(np.where(np.isnan(self.zeros), readings, readings.clip(0) ** 2 + self.zeros).T)

    def _log_likelihood(self, values: Array, standard: Array, tracked: Tracked) -> Array:
        """Each innovation has Student's t with 4 degrees of freedom, whose density is 3/8 (1 + z²/4)^(−5/2)."""
        squares = (standard - tracked.predicted) ** 2 / tracked.predicted_variances
        scales = np.sqrt(tracked.predicted_variances) * self._finite_scale
        roots = np.flatnonzero(np.isfinite(self.zeros))
        scales[:, roots] *= 2 * np.maximum(values[:, roots], LEAST_ROOT * self._finite_scale[roots])
        logs = self._dimensions * np.log(3 / 8 / scales) - 2.5 * (self._dimensions > 0) * np.log1p(squares / 4)
        return np.asarray(np.where(np.isnan(values), 0, logs).sum(1))

    @cached_property
    def _finite_scale(self) -> Array:
        return np.nan_to_num(self.scale, posinf=1)

    @cached_property
    def _dimensions(self) -> Array:
        """(column,) of the observations' density: 1 for a reading, ½ for its cosine or sine, and 0 for a control."""
        own = (np.arange(len(self.angles)) < len(self.zeros)) * np.where(self.angles, 0.5, 1)
        return np.asarray(np.r_[own, own[self.angles]] * np.isfinite(self.scale))

    @cached_property
    def _controls_first(self) -> Array:
        return np.argsort(self._dimensions > 0, kind="stable")


def _zeros_of_sizes(examples: Examples) -> Array:
    """Counts, and readings that are never negative and have a long upper tail, are noisier the larger they are."""
    space, readings = examples.observation_space, np.ma.masked_invalid(examples.rows.observations)
    zeros, gaps = -space.centre / space.scale, readings - readings.mean(0)
    is_size = (readings.min(0) > zeros - 1e-9) & ((gaps**3).mean(0) > SKEWED * gaps.var(0) ** 1.5) & ~space.angles
    return np.where(examples.counts | is_size.filled(False), zeros, np.nan)


def _columns(rows: Rows, angles: Array, zeros: Array) -> Array:
    values = np.concatenate([rows.observations, rows.controls], 1, dtype=float)
    if len(sizes := np.flatnonzero(np.isfinite(zeros))):
        values[:, sizes] = np.sqrt(np.maximum(values[:, sizes] - zeros[sizes], 0))
    return np.ascontiguousarray(lift(values.T, angles).T)


def _summary(column: Array) -> tuple[float, ...]:
    """The mean, standard deviation, least and greatest value, and the longest common gap."""
    seen = np.flatnonzero(np.isfinite(column))
    if len(seen) < 3 or np.ptp(values := column[seen]) == 0:
        return 0.0, np.inf, 0.0, 0.0, np.inf
    return values.mean(), values.std(), values.min(), values.max(), np.quantile(np.diff(seen), 0.995) - 1


@compiled
def _fill(
    values: Array, filled: Array, losses: Array, elapsed: Array, is_split: bool,
    patience: Array, flagged: Array, steps: Array, columns: Array, latest: Array, inputs: Array, averages: Array,
) -> None:  # fmt: skip
    """`columns` and `latest` are those of a `ChannelMemory`, and are brought up to date."""
    last, waits = columns[0], columns[1]
    coldness, unseen = latest[0], latest[1]
    for t in range(len(values)):
        step = min(elapsed[t], 1.0) if is_split else 1.0
        lost = 0.0
        for c in range(len(last)):
            if elapsed[t] == np.inf:
                last[c] = waits[c] = 0
            waits[c] = waits[c] + step if np.isnan(values[t, c]) else 0
            if not 0 < waits[c] <= patience[c]:
                last[c] = filled[t, c]
                lost += losses[t, c]
            inputs[t, c] = last[c]
        for k in range(len(flagged)):
            inputs[t, len(last) + k] = waits[flagged[k]] >= 1
        is_early = elapsed[t] < steps[0] and not is_split
        for k in range(len(SPANS)):
            if elapsed[t] > steps[1]:
                kept = np.exp((steps[1] - elapsed[t]) / SPANS[k])
                coldness[k] = 1 - (1 - coldness[k]) * kept
                unseen[k] *= kept
            coldness[k] += (is_early - coldness[k]) * step / SPANS[k]
            unseen[k] += (lost - unseen[k]) * step / SPANS[k]
            averages[0, t, k] = coldness[k]
            averages[1, t, k] = unseen[k]
