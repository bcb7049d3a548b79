"""Two plain rivals that `evaluate` reports beside the filter: the training marginal and the Kalman decoder."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.pooling import Resolution, pool_atoms
from kbfilter.filters.gaussian.conditioning import conditioned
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
        motion, errors = _fit_motion(states[later - 1], states[later], rows[later])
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

    def filter(self, rows: Rows, prior: Belief | None = None) -> Mixture:
        """p(x_t | y_1..t). Of the `prior`, which sits at the first row, only the mean and covariance are used."""
        means, covariances = self._filtered(rows, prior)
        return _as_mixture(means, covariances)

    def smooth(self, rows: Rows, prior: Belief | None = None) -> Mixture:
        """p(x_t | y_1..T), by the backward pass of Rauch, Tung and Striebel (1965).

        With the filter's m and P, the next row's prediction m⁻ and P⁻, and the gain G = P Fᵀ (P⁻)⁻¹:
        mˢ = m + G (mˢ_next − m⁻) and Pˢ = (I − G F) P (I − G F)ᵀ + G (Q + Pˢ_next) Gᵀ.
        That form of Pˢ is a sum of squares, so it stays positive beside a known state.
        """
        means, covariances = self._filtered(rows, prior)
        for t in reversed(range(len(rows) - 1)):
            transition, offset, noise = self._transition(rows.controls[t + 1], rows.elapsed[t + 1])
            predicted_mean = transition @ means[t] + offset
            predicted_covariance = transition @ covariances[t] @ transition.T + noise
            gain = np.linalg.solve(predicted_covariance, transition @ covariances[t]).T
            kept = np.eye(len(gain)) - gain @ transition
            means[t] += gain @ (means[t + 1] - predicted_mean)
            covariances[t] = kept @ covariances[t] @ kept.T + gain @ (noise + covariances[t + 1]) @ gain.T
        return _as_mixture(means, covariances)

    def _filtered(self, rows: Rows, prior: Belief | None) -> tuple[Array, Array]:
        """Means (row, coordinate) and covariances (row, coordinate, coordinate) of the filter of Kalman (1960).

        The update is in information form, as the channels may be many: with Λ = Hᵀ R⁻¹ H,
        P = (I + P⁻ Λ)⁻¹ P⁻ and m = m⁻ + P (Hᵀ R⁻¹ y − Λ m⁻).
        """
        size = len(self.mean)
        means = np.empty((len(rows), size))
        covariances = np.empty((len(rows), size, size))
        information, evidence = self._evidence(rows.observations.astype(float))
        mean, covariance = (self.mean, self.covariance) if prior is None else _moments(prior)
        for t, is_known in enumerate(rows.is_known):
            if t:
                transition, offset, noise = self._transition(rows.controls[t], rows.elapsed[t])
                mean = transition @ mean + offset
                covariance = transition @ covariance @ transition.T + noise
            covariance = np.linalg.solve(np.eye(size) + covariance @ information[t], covariance)
            mean = mean + covariance @ (evidence[t] - information[t] @ mean)
            if is_known and rows.known is not None:
                mean, covariance = _given(rows.known[t], mean, covariance)
            means[t] = mean
            covariances[t] = covariance
        return means, covariances

    def _transition(self, control: Array, elapsed: float) -> tuple[Array, Array, Array]:
        """F, b and Q of x' = F x + b + N(0, Q), over `elapsed` steps. After infinitely many, the run starts afresh.

        A part τ of a step gets that part of the drift and of the noise's variance, as in the filters (Euler-Maruyama):
        F = I + τ (F₁ − I), b = τ b₁ and Q = τ Q₁. Whole steps follow it one at a time, as τ > 1 would overshoot.
        """
        size = len(self.mean)
        if elapsed == np.inf:
            return np.zeros((size, size)), self.mean, self.covariance
        step = self.motion[:size].T
        step_offset = np.where(np.isnan(control), 0, control) @ self.motion[size:-1] + self.motion[-1]
        whole_steps, part = divmod(elapsed, 1)
        transition = (1 - part) * np.eye(size) + part * step
        offset = part * step_offset
        noise = part * self.motion_noise
        for _ in range(int(whole_steps)):
            transition = step @ transition
            offset = step @ offset + step_offset
            noise = step @ noise @ step.T + self.motion_noise
        return transition, offset, noise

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


def _fit_motion(before: Array, after: Array, rows: Rows) -> tuple[Array, Array]:
    """The coefficients and errors of one whole step, from moves (row, coordinate) that each took τ steps.

    Under `KalmanDecoder._transition`, x + (x' − x) / τ = F₁ x + b₁ + N(0, Q₁ / τ), so a move has the weight τ.
    """
    elapsed = rows.elapsed[:, None]
    inputs = np.c_[before, np.nan_to_num(rows.controls)]
    return _affine(inputs, before + (after - before) / elapsed, elapsed)


def _moments(belief: Belief) -> tuple[Array, Array]:
    size, count = belief.points.shape
    covariances = np.zeros((count, size, size)) if belief.covariances is None else belief.covariances
    mixture = Mixture(belief.weights[None], belief.points.T[None].astype(float), covariances[None])
    return mixture.mean()[0], mixture.covariance()[0]


def _given(known: Array, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """One Gaussian, conditioned on the coordinates of `known` that are not NaN."""
    _, means, covariances = conditioned(np.ones(1), mean[None], covariance[None], known, np.zeros(len(mean), bool))
    return means[0], covariances[0]


def _as_mixture(means: Array, covariances: Array) -> Mixture:
    positive = (covariances + covariances.mT) / 2 + JITTER**1.5 * np.eye(means.shape[1])
    return Mixture(np.ones((len(means), 1)), means[:, None], positive[:, None])


def _affine(inputs: Array, targets: Array, weights: Array | float = 1.0) -> tuple[Array, Array]:
    """Least squares with an intercept. The errors are scaled by the roots of the `weights` (row, 1)."""
    design = np.sqrt(weights) * np.c_[inputs, np.ones(len(inputs))]
    targets = np.sqrt(weights) * targets
    coefficients = np.linalg.lstsq(design, targets)[0]
    return coefficients, targets - design @ coefficients


def _second_moment(errors: Array) -> Array:
    return np.asarray(errors.T @ errors / max(len(errors), 1) + JITTER * np.eye(errors.shape[1]))
