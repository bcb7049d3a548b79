"""The distribution of held-out residuals, in whatever shape they have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from kbfilter.core.arrays import Array, blocks, scattered
from kbfilter.core.compiled import compiled
from kbfilter.core.memo import Memo
from kbfilter.core.tags import stored
from kbfilter.embeddings.mixture import Mixture, blend, chain
from kbfilter.embeddings.pooling import Resolution, pool_atoms
from kbfilter.embeddings.space import TURN
from kbfilter.regression.correlation import correlations
from kbfilter.regression.ridge import equal_rows

TABLES = 16
REACH = 64
CELLS_PER_SPREAD = 64
TICKS = (np.arange(2 * REACH * CELLS_PER_SPREAD) + 0.5) / CELLS_PER_SPREAD - REACH
COPULA_CELLS = 20_000_000  # kept for the patterns of missing channels met so far
CAUTION = 0.6  # residuals of a time series are worth less than independent samples


def fit_noise(residuals: Array, least: float = 0.02) -> Mixture:
    """A one-step mixture for `residuals` (coordinate, row) of unit spread, with a thin, wide tail."""
    residuals = residuals[:, scattered(residuals.shape[1], 6000)]
    size, count = residuals.shape
    resolution = Resolution(np.full(size, least), np.full(size, 2.0), CAUTION, count, slight=0)
    body = pool_atoms(residuals[None], np.full((1, count), 1 / count), resolution, most=6)
    tail = Mixture(np.ones((1, 1)), body.mean()[:, None], 9 * body.covariance()[:, None])
    return blend([body, tail], np.array([[count, 1]]) / (count + 1))


@stored("noise-draws")
@dataclass(frozen=True)
class NoiseDraws:
    """Quasi-random draws of a noise, from a few ready tables.

    Copies of one atom are neighbours, and neighbours in a Sobol sequence are spread evenly. The draws are
    a little too wide, and weighted to make up for it, so that the tails are never empty.
    """

    shape: Mixture

    def draws(self, count: int, key: int) -> tuple[Array, Array]:
        """Noise (coordinate, count) and its importance weights (count,)."""
        return self._tables.get((count, key % TABLES), self._table)

    def _table(self, which: tuple[int, int]) -> tuple[Array, Array]:
        wide = self.shape.widened(1 + 0.3 / self.shape.size)
        noise = wide.quadrature(*which)
        importance = np.exp(self.shape.log_density(noise) - wide.log_density(noise))[0]
        return np.ascontiguousarray(noise[0].T, np.float32), importance.astype(np.float32)

    @cached_property
    def _tables(self) -> Memo[tuple[int, int], tuple[Array, Array]]:
        return Memo(8 * TABLES)


@stored("channel-noise")
@dataclass(frozen=True)
class ChannelNoise:
    """Each channel's own distribution, joined by a Gaussian copula, so any subset of channels has a density."""

    shapes: Mixture  # one step per channel
    correlation: Array | None  # None where the channels are independent
    fold_correlations: Array | None = None  # (fold, channel, channel), each without that fold's rows

    @classmethod
    def fit(cls, residuals: Array, folds: Array, least: Array) -> "ChannelNoise":
        """`residuals` is (channel, row), NaN where missing; `least` (channel,) bounds each shape's detail."""
        shapes = chain([fit_noise(r[None, np.isfinite(r)], floor) for r, floor in zip(residuals, least, strict=True)])
        tables = cls(shapes, None).normal_scores
        scores = np.array([np.interp(own, TICKS, table) for own, table in zip(residuals, tables, strict=True)])
        found = correlations(scores, folds)
        return cls(shapes, None) if found is None else cls(shapes, found[-1], found[:-1].astype(np.float32))

    def without(self, fold: int) -> "ChannelNoise":
        if self.fold_correlations is None:
            return self
        noise = ChannelNoise(self.shapes, self.fold_correlations[fold].astype(float))
        vars(noise).update(log_densities=self.log_densities, normal_scores=self.normal_scores)  # dear, and unchanged
        return noise

    @cached_property
    def log_densities(self) -> Array:
        """(channel, tick). A Cauchy-like floor keeps any one reading from deciding everything."""
        floor = np.log(1e-4 / (1 + (TICKS.clip(-REACH / 2, REACH / 2) / 8) ** 2) / 25)
        return self._tabulated(lambda shapes: np.logaddexp(shapes.log_density(TICKS[None, :, None]), floor))

    @cached_property
    def normal_scores(self) -> Array:
        def scores(shapes: Mixture) -> Array:
            below = np.einsum("ck,ckt->ct", shapes.weights, ndtr((TICKS - shapes.means) / shapes.spreads))
            return np.asarray(ndtri(below.clip(1e-4, 1 - 1e-4)))

        return self._tabulated(scores)

    @cached_property
    def variances(self) -> Array:
        """(channel, 1)."""
        return np.asarray(self.shapes.covariance()[:, 0], np.float32)

    @property
    def detail(self) -> Array:
        """(channel,) how narrow each channel's noise gets, given the others."""
        alone = self.shapes.detail[:, 0]
        return alone if self.correlation is None else alone / np.sqrt(np.linalg.inv(self.correlation).diagonal())

    def log_density(self, readings: Array, response: Array, angles: Array) -> Array:
        """(row, point) of `readings` (row, channel), NaN where missing. All are in single precision.

        `response` (3, channel, point) holds the centres, the inverses of the spreads, and the logs of the spreads.
        """
        is_coupled = self.correlation is not None
        logs, scores = _looked_up(readings, response, angles, self.log_densities, self.normal_scores, is_coupled)
        for rows in equal_rows(present := readings == readings) if is_coupled else ():
            channels = np.flatnonzero(present[rows[0]])
            coupling, height = self._copulas.get(channels.tobytes(), self._copula)
            own = scores if len(rows) * len(channels) == present.size else scores[rows[:, None], channels]
            logs[rows] += np.einsum("rcn,rcn->rn", own, coupling @ own) + height
        return logs

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """(channel, count)."""
        scores = rng.standard_normal((len(self.shapes), count))
        if self.correlation is not None:
            scores = np.linalg.cholesky(self.correlation) @ scores
        inside = [(table > table[0]) & (table < table[-1]) for table in self.normal_scores]
        columns = zip(scores, self.normal_scores, inside, strict=True)
        return np.stack([np.interp(score, table[rising], TICKS[rising]) for score, table, rising in columns])

    def _tabulated(self, function: Callable[[Mixture], Array]) -> Array:
        """(channel, tick), a few channels at a time, as each needs a row of ticks for every component."""
        table = np.empty((len(self.shapes), len(TICKS)), np.float32)
        for channels in blocks(len(table), self.shapes.components * len(TICKS)):
            table[channels] = function(self.shapes[channels])
        return table

    def _copula(self, packed_channels: bytes) -> tuple[Array, float]:
        assert self.correlation is not None
        channels = np.frombuffer(packed_channels, np.intp)
        block = self.correlation[np.ix_(channels, channels)]
        coupling = 0.5 * (np.eye(len(block)) - np.linalg.inv(block))
        return coupling.astype(np.float32), -0.5 * float(np.linalg.slogdet(block)[1])

    @cached_property
    def _copulas(self) -> Memo[bytes, tuple[Array, float]]:
        return Memo(min(256, 1 + COPULA_CELLS // len(self.shapes) ** 2))


@compiled
def _looked_up(
    readings: Array, response: Array, angles: Array, log_densities: Array, normal_scores: Array, with_scores: bool
) -> tuple[Array, Array]:
    """The sums (row, point) of the channels' own log densities, and their normal scores (row, channel, point)."""
    (rows, channels), count = readings.shape, response.shape[2]
    logs, scores = np.zeros((rows, count), np.float32), np.zeros((rows * with_scores, channels, count), np.float32)
    errors, cells = np.empty(count, np.float32), np.empty(count, np.uint32)
    density, middle, last = np.float32(CELLS_PER_SPREAD), np.float32(len(TICKS) / 2), np.float32(len(TICKS) - 1)
    for c in range(channels):
        for row in range(rows):
            reading = readings[row, c]
            if np.isnan(reading):
                continue
            for n in range(count):
                errors[n] = reading - response[0, c, n]
            for n in range(count if angles[c] else 0):
                errors[n] -= TURN * np.rint(errors[n] / TURN)
            for n in range(count):
                place = errors[n] * response[1, c, n] * density + middle
                cells[n] = np.int32(min(place, last) if place > 0 else np.float32(0))
                logs[row, n] -= response[2, c, n]
            for n in range(count):
                logs[row, n] += log_densities[c, cells[n]]
            for n in range(count * with_scores):
                scores[row, c, n] = normal_scores[c, cells[n]]
    return logs, scores
