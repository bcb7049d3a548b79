"""The conditional embedding of the state given a summary of all the observations so far.

It needs no motion model, and wins where the sensor has a slow life of its own, as a battery's voltage does.
"""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.examples import Examples
from kbfilter.models.history import RunningAverages
from kbfilter.recovery.cloud import Gaussians
from kbfilter.regression.noise import fit_noise
from kbfilter.regression.trend import MOST_ROWS, Trend, fit_trend


@stored("history-decoder-state")
@dataclass(frozen=True)
class DecoderState:
    sums: Array | None
    has_prior: bool


@stored("history-decoder")
@dataclass(frozen=True)
class Decoder(Filter[DecoderState]):
    history: RunningAverages
    trend: Trend
    noise: Mixture
    usual: Array  # the mean summary
    whitener: Array  # scaled so that nearly every training summary is within 1 of the mean

    @classmethod
    def fit(cls, examples: Examples, rates: tuple[float, ...]) -> "Decoder":
        rows, known = examples.rows, examples.known[evenly(len(examples.known), MOST_ROWS)]
        columns = np.nan_to_num(np.c_[rows.observations, rows.controls])
        low, high = columns.min(0), columns.max(0)
        limits = np.array([4 * low - 3 * high, 4 * high - 3 * low])
        history = RunningAverages(rates, examples.observation_angles, examples.counts, limits)
        averages, seen, _ = history(rows, None)
        inputs, flat = averages[known].T, np.zeros(averages.shape[1], bool)
        targets = examples.states[known, : examples.space.size].T
        trend, residuals = fit_trend(
            inputs, flat, examples.folds[known], targets, examples.space.angles, kinds=len(rates)
        )
        summaries = np.c_[averages, seen][known]
        whitener = np.linalg.inv(np.linalg.cholesky(np.cov(summaries.T) + 1e-3 * np.eye(summaries.shape[1]))).T
        distances = np.linalg.norm((summaries - summaries.mean(0)) @ whitener, axis=1)
        whitener /= 1.25 * np.quantile(distances, 0.999) + 1e-9
        return cls(history, trend, fit_noise(residuals), summaries.mean(0), whitener)

    @property
    def warm_up(self) -> int:
        return 600

    def start(self, prior: Belief | None) -> DecoderState:
        return DecoderState(None, prior is not None)

    def run(self, state: DecoderState, rows: Rows) -> tuple[Trace, DecoderState]:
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
        return Trace(Gaussians(mixture), np.full(len(rows), np.nan), trust), DecoderState(sums, state.has_prior)

    def without(self, fold: int) -> "Decoder":
        return replace(self, trend=self.trend.without(fold))
