"""The history decoder: a kernel regression of the state on running averages of the readings."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import lift
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.recovery.cloud import Gaussians
from kbfilter.regression.trend import Trend


def running_average(values: Array, rate: float, start: Array) -> Array:
    """a_t = a_{t−1} + rate · (value_t − a_{t−1}) down the first axis, from a_{−1} = `start`."""
    if len(values) == 1:
        return np.asarray(start + rate * (values - start))
    # As one banded triangular solve. scipy.signal has the same recursion, but takes a third of a second to import.
    pushes = rate * values.reshape(len(values), -1).astype(float)
    pushes[0] += (1 - rate) * start.ravel()
    bands = np.tile([1, rate - 1], (len(values), 1)).T
    return np.asarray(lapack.dtbtrs(bands, pushes, uplo="L", diag="U")[0].reshape(values.shape))


@stored("running-averages")
@dataclass(frozen=True)
class RunningAverages:
    """Exponential averages of the observations and controls, over the cells that are present."""

    rates: tuple[float, ...]
    angles: Array  # (channel,)
    counts: Array  # (channel,) averaged as roots, which steadies their noise
    limits: Array  # (2, channel + control); a reading beyond them counts as missing

    def __call__(self, rows: Rows, carried: Array | None) -> tuple[Array, Array, Array]:
        """Averages (row, rate × column), how much data each rate has seen (row, rate), and what to carry on."""
        values = np.c_[rows.observations, rows.controls].astype(float)
        values[(values < self.limits[0]) | (values > self.limits[1])] = np.nan
        counted = np.flatnonzero(self.counts)
        values[:, counted] = np.sqrt(abs(values[:, counted]))
        values = lift(values.T, np.r_[self.angles, np.zeros(rows.controls.shape[1], bool)]).T
        cells = np.stack([np.nan_to_num(values), np.isfinite(values)], 1)
        sums = np.empty((len(rows), len(self.rates), *cells.shape[1:]))
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.isinf(rows.elapsed[1:])) + 1):
            start = np.zeros(sums.shape[1:]) if carried is None or np.isinf(rows.elapsed[run[0]]) else carried
            for k, rate in enumerate(self.rates):
                sums[run, k] = running_average(cells[run], rate, start[k])
        averages = sums[:, :, 0] / (sums[:, :, 1] + 1e-30)
        return averages.reshape(len(rows), -1), sums[:, :, 1].mean(2), sums[-1]


@stored("history-decoder-state")
@dataclass(frozen=True)
class AveragesState:
    sums: Array | None
    has_prior: bool


@stored("history-decoder")
@dataclass(frozen=True)
class AveragesDecoder(Filter[AveragesState]):
    history: RunningAverages
    trend: Trend
    noise: Mixture
    usual: Array  # the mean summary
    whitener: Array  # scaled so that nearly every training summary is within 1 of the mean

    def start(self, prior: Belief | None) -> AveragesState:
        return AveragesState(None, prior is not None)

    def run(self, state: AveragesState, rows: Rows) -> tuple[Trace, AveragesState]:
        """Trust falls where the summary is unlike any in training, as it is after a gap or a jump."""
        averages, seen, sums = self.history(rows, state.sums)
        centre, spread = (part.T.astype(float) for part in self.trend(averages.T))
        spread = np.broadcast_to(spread, centre.shape)[:, None]
        mixture = Mixture(
            np.repeat(self.noise.weights, len(rows), 0),
            centre[:, None] + spread * self.noise.means,
            self.noise.covariances * spread[..., None] * spread[..., None, :],
        )
        novelty = (((np.c_[averages, seen] - self.usual) @ self.whitener) ** 2).sum(1)
        trust = np.exp(3 * (1 - novelty).clip(-20, 0))
        if state.has_prior:  # it cannot use one, so it stays out until the averages have outlived it
            trust *= (rows.numbers * min(self.history.rates)).clip(1e-20, 1) ** 8
        return Trace(Gaussians(mixture), np.full(len(rows), np.nan), trust), AveragesState(sums, state.has_prior)
