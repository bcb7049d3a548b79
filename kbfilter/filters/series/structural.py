"""The filter for a series with a hidden level, trend, seasons and cycle.

Given its parameters, each channel is a linear Gaussian model that a Kalman filter solves exactly. A short series
says little about those parameters, so the filter runs a few dozen draws from their posterior and averages them.
That steadies the forecast, and puts the doubt about the parameters into its intervals.
Each channel has its own hidden state. What joins them is the correlation of their surprises.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from kbfilter.core.arrays import Array, blocks, log_sum_exp
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.mixture import sobol
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.filters.series.channel import Draws, Pass
from kbfilter.filters.series.kalman import FREEDOM, SCALE
from kbfilter.filters.series.structure import DIFFUSE, Moments, Structure
from kbfilter.recovery.cloud import Points

MOST_MEMBERS = 32  # a channel has this many, or fewer by a power of two
ATOMS = 16 * MOST_MEMBERS


@stored("structural-state")
@dataclass(frozen=True)
class Known:
    channels: tuple[Moments, ...]
    time: float | None = None  # steps since the run began; None before its first row
    lead: float = 0.0  # steps by which the local clock has gone forward since then


def steps_since_start(elapsed: Array, before: float = 0.0) -> Array:
    """(row,) for rows that go on from the time `before`, or start again where `elapsed` is infinite."""
    is_fresh = np.isinf(elapsed)
    totals = np.r_[before, np.where(is_fresh, 0, elapsed)].cumsum()[1:]
    return np.asarray(totals - np.maximum.accumulate(totals * is_fresh))


def clock_leads(rows: Rows, before: float = 0.0) -> Array:
    """(row,) the steps by which the local clock has gone forward since each run began, going on from `before`."""
    if rows.shifts is None and not before:
        return np.zeros(len(rows))
    totals = before + (np.zeros(len(rows)) if rows.shifts is None else rows.shifts.cumsum())
    is_fresh = np.isinf(rows.elapsed)
    return np.asarray(totals - np.r_[0, totals[is_fresh]][is_fresh.cumsum()])


@stored("structural-filter")
@dataclass(frozen=True)
class StructuralFilter(Filter[Known]):
    channels: tuple[Structure, ...]
    correlation: Array  # (channel, channel)
    space: Space
    observation_space: Space

    @property
    def cost(self) -> float:
        return sum(15 + 1e-3 * len(channel) * channel.size**2 for channel in self.channels)

    @property
    def extrapolates(self) -> bool:
        return True

    @property
    def periods(self) -> Array:
        """Of every channel's seasons, shortest first."""
        return np.unique(np.concatenate([channel.periods for channel in self.channels]))

    def start(self, prior: Belief | None) -> Known:
        if prior is None:
            return Known(tuple(channel.start() for channel in self.channels))
        prior = prior.as_points()
        pairs = zip(self.channels, prior.points, strict=True)
        return Known(tuple(_given(channel, points, prior.weights) for channel, points in pairs))

    def run(self, state: Known, rows: Rows) -> tuple[Trace, Known]:
        passes, after = self.passes(state, rows)
        return self._trace(passes, [one.filtered() for one in passes], rows), after

    def smooth(self, state: Known, rows: Rows, lag: int | None) -> Trace:
        runs = [self._trace(some, [one.smoothed(lag) for one in some], own) for own, some in self._runs(state, rows)]
        points = np.concatenate([np.asarray(run.cloud.atoms()[0]) for run in runs])
        return Trace(self._cloud(points), np.concatenate([run.log_likelihood for run in runs]))

    def sample_paths(self, state: Known, rows: Rows, count: int, rng: np.random.Generator) -> Array:
        runs = []
        for own, passes in self._runs(state, rows):
            paths = np.empty((len(own), count, self.space.size))
            for some in blocks(count, len(own) * self.space.size):
                draws = Draws.correlated(self._root, some.stop - some.start, len(own), rng)
                paths[:, some] = np.transpose([one.paths(tied, rng) for one, tied in zip(passes, draws, strict=True)])
            runs.append(paths)
        return np.asarray(np.concatenate(runs).clip(self.space.low, self.space.high))

    def most_probable_path(self, state: Known, rows: Rows) -> Array:
        runs = [
            np.transpose([one.structure.transform.undo(one.smoothed()[0]).mean(0) for one in passes])
            for _, passes in self._runs(state, rows)
        ]
        return np.asarray(np.concatenate(runs).clip(self.space.low, self.space.high))

    def observe(self, state: Known, rows: Rows, seed: int) -> Iterator[Belief]:
        for chunk in blocks(len(rows), ATOMS * self.space.size):
            passes, state = self.passes(state, rows[chunk])
            for points in self._atoms(passes, [one.predicted() for one in passes]):
                yield Belief.even(self.observation_space.standardise(self.space.restore(points.T)).T)

    def components(self, rows: Rows) -> dict[str, Array]:
        """(row, channel) each, given all the rows; see `Pass.components`. A channel that lacks one has zeros."""
        runs = [[one.components() for one in passes] for _, passes in self._runs(self.start(None), rows)]
        names = dict.fromkeys(name for channel in runs[0] for name in channel)
        return {
            name: np.hstack([[channel.get(name, 0 * channel["level"]) for channel in run] for run in runs]).T
            for name in names
        }

    def readings(self, rows: Rows) -> Array:
        """(row, channel) in the states' standard units."""
        return self.space.standardise(self.observation_space.restore(rows.observations))

    def passes(self, state: Known, rows: Rows) -> tuple[list[Pass], Known]:
        if state.time is None:
            rows = replace(rows, elapsed=np.r_[0, rows.elapsed[1:]])
        times = steps_since_start(rows.elapsed, state.time or 0.0)
        leads = clock_leads(rows, state.lead)
        passes = [
            Pass(channel, moments, channel.transform.apply(values)[0], channel.inputs(rows, times, leads))
            for channel, moments, values in zip(self.channels, state.channels, self.readings(rows).T, strict=True)
        ]
        return passes, Known(tuple(one.outcome[1] for one in passes), float(times[-1]), float(leads[-1]))

    def _runs(self, state: Known, rows: Rows) -> Iterator[tuple[Rows, list[Pass]]]:
        starts = np.flatnonzero(np.isinf(rows.elapsed[1:])) + 1
        for first, end in pairwise([0, *starts, len(rows)]):
            is_fresh = first or (state.time is not None and np.isinf(rows.elapsed[0]))
            yield rows[first:end], self.passes(self.start(None) if is_fresh else state, rows[first:end])[0]

    def _trace(self, passes: Sequence[Pass], beliefs: Sequence[Array], rows: Rows) -> Trace:
        total = np.zeros(len(rows))
        for one, values, rescaling in zip(passes, self.readings(rows).T, self._rescaling, strict=True):
            logs = log_sum_exp(one.log_likelihoods + one.structure.transform.apply(values)[1], 0)
            first = -np.log(np.pi * (1 + values**2))  # a Cauchy as wide as the training values
            total += np.nan_to_num(np.where(one.log_likelihoods[0], logs - np.log(len(one.images)), first) + rescaling)
        return Trace(self._cloud(self._atoms(passes, beliefs)), total)

    def _atoms(self, passes: Sequence[Pass], beliefs: Sequence[Array]) -> Array:
        """(row, channel, atom): evenly spread quantiles of each member's Student's t, in the series' own terms."""
        points = np.empty((beliefs[0].shape[2], self.space.size, ATOMS), np.float32)
        for k, (one, belief) in enumerate(zip(passes, beliefs, strict=True)):
            normals = self._normals[k].reshape(len(one.structure), 1, -1)
            for rows in blocks(len(points), ATOMS, 100_000):
                (mean, variance), records = belief[:, :, rows, None], one.records[:, rows, None]
                quantiles = normals + (normals**3 + normals) / (4 * records[..., FREEDOM].clip(4))  # Cornish-Fisher
                values = one.structure.transform.undo(mean + np.sqrt(abs(variance) * records[..., SCALE]) * quantiles)
                is_unplaced = (variance > DIFFUSE / 2) & (records[..., FREEDOM] == 0)  # so, as the training values
                points[rows, k] = np.where(is_unplaced, normals, values).transpose(1, 0, 2).reshape(-1, ATOMS)
        return points if self.space.is_flat else points.clip(self.space.low[:, None], self.space.high[:, None])

    def _cloud(self, points: Array) -> Points:
        finest = np.array([1e-3 * np.sqrt(channel.scales.min()) for channel in self.channels])
        weights = np.full((len(points), ATOMS), 1 / ATOMS, np.float32)
        return Points(points, weights, Resolution(finest, finest, 4.0, ATOMS, slight=0.002))

    @cached_property
    def _rescaling(self) -> Array:
        return np.asarray(np.log(self.observation_space.scale / self.space.scale))

    @cached_property
    def _root(self) -> Array:
        return np.linalg.cholesky(self.correlation)

    @cached_property
    def _normals(self) -> Array:
        """(channel, atom), with the channels' correlation. Each member's share has mean 0 and variance 1."""
        normals = ndtri(sobol(ATOMS, self.space.size)).T
        normals = self._root @ np.linalg.solve(np.linalg.cholesky(np.atleast_2d(np.cov(normals))), normals)
        shares = normals.reshape(self.space.size, MOST_MEMBERS, -1)
        shares = shares - shares.mean(2, keepdims=True)
        return np.asarray(shares / shares.std(2, keepdims=True)).reshape(normals.shape)


def _given(channel: Structure, points: Array, weights: Array) -> Moments:
    """The start, once the series at row 0 is known to have the mean and the variance of these atoms."""
    start, images = channel.start(), channel.transform.apply(points.astype(float))[0]
    mean = images @ weights
    variance = (images - mean[:, None]) ** 2 @ weights / channel.scales
    design = channel.inputs(Rows.empty(1, 1, channel.controls), np.zeros(1)).design[0]
    links = np.nan_to_num(design) @ start.gaussians
    own = links[:, :-1] @ np.nan_to_num(design)
    changes = np.c_[links[:, :-1] * (variance / own - 1)[:, None], mean - links[:, -1]]
    gaussians = start.gaussians + (links[:, :-1] / own[:, None])[..., None] * changes[:, None]
    return Moments(gaussians, start.scales + np.array([0, 0, 1, 0, 0]))  # this places the level, as a reading does
