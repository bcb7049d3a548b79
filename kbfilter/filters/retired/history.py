"""The history decoder: a kernel regression of the state on running averages of the readings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from scipy.linalg import lapack

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.models.decoder.regression import Regressed
from kbfilter.models.decoder.targets import Targets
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


@stored("averages-regression")
@dataclass(frozen=True)
class AveragesRegression:
    """What a `Decoder` needs of a regression. Its memory is the running sums."""

    history: RunningAverages
    trend: Trend
    usual: Array  # the mean summary
    whitener: Array  # scaled so that nearly every training summary is within 1 of the mean
    targets: Targets
    bias: Array  # (coordinate,) the mean error, in the trend's standard deviations
    cost = 50.0

    def start(self) -> None:
        return None

    def run(self, memory: Array | None, rows: Rows) -> tuple[Regressed, Array]:
        """It knows less where the summary is unlike any in training, as it is after a gap or a jump."""
        averages, seen, sums = self.history(rows, memory)
        centres, deviations = (part.T.astype(float) for part in self.trend(averages.T))
        deviations = np.broadcast_to(deviations, centres.shape)
        novelty = (((np.c_[averages, seen] - self.usual) @ self.whitener) ** 2).sum(1, keepdims=True)
        ignorance = np.broadcast_to(1 - np.exp(3 * (1 - novelty).clip(-20, 0)), centres.shape)
        estimates, is_whole = centres + deviations * self.bias, np.ones(len(rows), bool)
        return Regressed(estimates, deviations, ignorance, estimates, averages, is_whole, np.nan * is_whole), sums

    def observe(self, memory: Array | None, rows: Rows, seed: int) -> Iterator[Array]:
        return repeat(np.full((rows.observations.shape[1], 1), np.nan), len(rows))

    def without(self, fold: int) -> "AveragesRegression":
        return self
