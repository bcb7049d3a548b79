"""Running averages, which are causal and can stop and resume."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift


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
