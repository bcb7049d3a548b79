"""Two plain rivals that `evaluate` reports beside the filter: the training marginal and the Kalman decoder."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.pooling import Resolution, pool_atoms
from kbfilter.models.examples import Examples
from kbfilter.regression.ridge import equal_rows
from kbfilter.regression.trend import MOST_ROWS

JITTER = 1e-8
MOST_CORRELATED_CHANNELS = 128


def training_marginal(states: Array) -> Mixture:
    count, size = states.shape
    resolution = Resolution(np.full(size, 0.02), np.ones(size), 0.1, count, slight=0)
    return pool_atoms(states.T[None], np.full((1, count), 1 / count), resolution, most=12)


@stored("kalman-decoder")
@dataclass(frozen=True)
class KalmanDecoder:
    """A Kalman filter whose linear motion and sensor are fitted by least squares. It knows nothing of angles."""

    mean: Array
    covariance: Array
    motion: Array  # (coordinate + control + 1, coordinate)
    motion_noise: Array
    sensor: Array  # (coordinate + 1, channel)
    sensor_noise: Array  # (channel, channel), or (channel,) where it is taken to be diagonal

    @classmethod
    def fit(cls, examples: Examples) -> "KalmanDecoder":
        states, rows = examples.states, examples.rows
        known, later = (chosen[scattered(len(chosen), MOST_ROWS)] for chosen in (examples.known, examples.arrivals))
        prior = _second_moment(states[known] - states[known].mean(0))
        motion, errors = _affine(np.c_[states[later - 1], np.nan_to_num(rows.controls[later])], states[later])
        readings = rows.observations[known].astype(float)
        sensor, misses = np.zeros((len(prior) + 1, readings.shape[1])), np.zeros(readings.shape)
        for channels in equal_rows(np.isfinite(readings.T)):
            seen = np.flatnonzero(np.isfinite(readings[:, channels[0]]))
            sensor[:, channels], misses[np.ix_(seen, channels)] = _affine(
                states[known[seen]], readings[np.ix_(seen, channels)]
            )
        noise = (misses**2).sum(0) / np.isfinite(readings).sum(0).clip(1) + JITTER
        if np.isfinite(readings).all() and len(noise) <= min(MOST_CORRELATED_CHANNELS, len(known) / 5):
            noise = _second_moment(misses)
        return cls(
            states[known].mean(0), prior, motion, _second_moment(errors) if len(later) > 1 else prior, sensor, noise
        )

    def __call__(self, rows: Rows) -> Mixture:
        size = len(self.mean)
        means, covariances = np.empty((len(rows), 1, size)), np.empty((len(rows), 1, size, size))
        information, evidence = self._evidence(rows.observations.astype(float))
        advance, pushes = (
            self.motion[:size].T,
            np.c_[np.nan_to_num(rows.controls), np.ones(len(rows))] @ self.motion[size:],
        )
        mean, covariance = self.mean, self.covariance
        for t, elapsed in enumerate(rows.elapsed):
            if elapsed == np.inf:
                mean, covariance = self.mean, self.covariance
            else:
                mean, covariance = advance @ mean + pushes[t], advance @ covariance @ advance.T + self.motion_noise
            covariance = np.linalg.solve(np.eye(size) + covariance @ information[t], covariance)
            mean = mean + covariance @ (evidence[t] - information[t] @ mean)
            means[t, 0], covariances[t, 0] = mean, covariance
        return Mixture(np.ones((len(rows), 1)), means, (covariances + covariances.mT) / 2 + JITTER**1.5 * np.eye(size))

    def _evidence(self, readings: Array) -> tuple[Array, Array]:
        """Each row's Hᵀ R⁻¹ H and Hᵀ R⁻¹ y, on the channels present."""
        size, noise = len(self.mean), self.sensor_noise
        information, evidence = np.zeros((len(readings), size, size)), np.zeros((len(readings), size))
        for rows in equal_rows(np.isfinite(readings)):
            seen = np.isfinite(readings[rows[0]])
            slopes = self.sensor[:size, seen].T
            gains = (
                slopes / noise[seen, None] if noise.ndim == 1 else np.linalg.solve(noise[np.ix_(seen, seen)], slopes)
            )
            information[rows], evidence[rows] = (
                slopes.T @ gains,
                (readings[rows][:, seen] - self.sensor[size, seen]) @ gains,
            )
        return information, evidence


def _affine(inputs: Array, targets: Array) -> tuple[Array, Array]:
    design = np.c_[inputs, np.ones(len(inputs))]
    coefficients = np.linalg.lstsq(design, targets)[0]
    return coefficients, targets - design @ coefficients


def _second_moment(errors: Array) -> Array:
    return np.asarray(errors.T @ errors / max(len(errors), 1) + JITTER * np.eye(errors.shape[1]))
