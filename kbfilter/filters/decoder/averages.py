"""The decoder that files of format 1 hold: a kernel regression of the state on running averages of the readings."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.history import RunningAverages
from kbfilter.recovery.cloud import Gaussians
from kbfilter.regression.trend import Trend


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
