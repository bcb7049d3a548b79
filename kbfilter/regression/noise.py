"""The distribution of held-out residuals, in whatever shape they have."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from kbfilter.core.arrays import Array, blocks, scattered
from kbfilter.core.memo import Memo
from kbfilter.core.tags import stored
from kbfilter.embeddings.mixture import Mixture, blend, chain
from kbfilter.embeddings.pooling import Resolution, pool_atoms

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

    @classmethod
    def fit(cls, residuals: Array, least: Array) -> "ChannelNoise":
        """`residuals` is (channel, row), NaN where missing; `least` (channel,) bounds each shape's detail."""
        shapes = chain([fit_noise(r[None, np.isfinite(r)], floor) for r, floor in zip(residuals, least, strict=True)])
        independent = cls(shapes, None)
        channels = np.arange(len(residuals))
        scores = independent.normal_scores.take(independent.cells(np.nan_to_num(residuals), channels))
        return cls(shapes, _correlation(np.where(np.isfinite(residuals), scores, 0.0), np.isfinite(residuals)))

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

    def cells(self, residuals: Array, channels: Array) -> Array:
        """Where `residuals` (..., channel, point) fall in the flattened tables."""
        position = residuals * np.float32(CELLS_PER_SPREAD)
        position += REACH * CELLS_PER_SPREAD
        cells = position.clip(0, len(TICKS) - 1, out=position).astype(np.intp)
        if len(self.shapes) > 1:
            cells += channels[:, None] * len(TICKS)
        return np.asarray(cells)

    def log_density(self, residuals: Array, channels: Array) -> Array:
        """Joint log density (..., point) of `residuals` (..., channel, point) on the given channels."""
        cells = self.cells(residuals, channels)
        logs = self.log_densities.take(cells)
        if self.correlation is None or len(channels) < 2:
            return np.asarray(logs.sum(-2))
        coupling, height = self._copulas.get(channels.tobytes(), self._copula)
        scores = self.normal_scores.take(cells)
        logs += scores * (coupling @ scores)
        return np.asarray(logs.sum(-2) + height)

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


def _correlation(scores: Array, present: Array) -> Array | None:
    """Correlations shrunk by their sampling noise, or None if they are no more than that noise."""
    together = present.astype(float) @ present.T
    energy = scores**2 @ present.T
    raw = scores @ scores.T / np.sqrt(np.maximum(energy * energy.T, 1e-12))
    apart = ~np.eye(len(raw), dtype=bool) & (together > 2)
    strength, pairs = (raw**2 * together)[apart].sum() / 2, apart.sum() / 2
    if strength < 1.5 * pairs + 10:
        return None
    variances, axes = np.linalg.eigh(np.where(apart, raw * (1 - pairs / strength), np.eye(len(raw))))
    valid = (axes * variances.clip(0.01)) @ axes.T
    return np.asarray(valid / np.sqrt(np.outer(valid.diagonal(), valid.diagonal())))
