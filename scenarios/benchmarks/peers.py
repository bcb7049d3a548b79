"""Other filters on the oscillator, set up for timing. Each gives a function from readings (time, 2) to means."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from kbfilter import simulators

Peer = Callable[[np.ndarray], np.ndarray]
SYSTEM, NOISE = simulators.oscillator(), 0.04 * np.eye(2)


def drift_of_columns(states: np.ndarray) -> np.ndarray:
    return SYSTEM.drift(np.asarray(states, float).reshape(2, -1).T, np.zeros(0)).T.reshape(np.shape(states))


def dense_rule(train: simulators.Track, rule: Any) -> Peer:
    """The published recursion on n-by-n matrices, with the settings of a `PublishedRule`."""
    states, readings = train.states.to_numpy(), train.observations.to_numpy()

    def gram(a: np.ndarray, b: np.ndarray, widths: np.ndarray) -> np.ndarray:
        return np.exp(-cdist(a / widths, b / widths, "sqeuclidean"))

    widths, reading_widths = rule.state_bandwidth * states.std(0), rule.observation_bandwidth * readings.std(0)
    atoms, seen, eye = states[:-1], readings[:-1], np.eye(len(states) - 1)
    of_states, of_readings = gram(atoms, atoms, widths), gram(seen, seen, reading_widths)
    inverse = np.linalg.inv(of_states + len(atoms) * rule.state_ridge * eye)
    advance = inverse @ gram(atoms, states[1:], widths) @ inverse @ of_states

    def run(new: np.ndarray) -> np.ndarray:
        prior, means = np.full(len(atoms), 1 / len(atoms)), []
        for similar in gram(new, seen, reading_widths):
            if rule.name == "kbr":
                scaled = prior[:, None] * of_readings
                weights = scaled @ np.linalg.solve(scaled @ scaled + rule.observation_ridge**2 * eye, prior * similar)
            else:
                root = np.sqrt(prior.clip(0))
                weights = root * np.linalg.solve(
                    np.outer(root, root) * of_readings + rule.observation_ridge * eye, root * similar
                )
            means.append(weights @ atoms / weights.sum())
            prior = advance @ weights
            prior /= prior.sum()
        return np.array(means)

    return run


def jax_particles(count: int = 1000) -> Peer:
    import jax
    from jax import numpy as jnp

    def step(cloud: Any, given: Any) -> Any:
        reading, key = given
        for_noise, for_offset = jax.random.split(key)
        angle = jnp.arctan2(cloud[:, 1], cloud[:, 0]) + 0.4
        cloud = ((1 + 0.4 * jnp.sin(8 * angle)) * jnp.stack([jnp.cos(angle), jnp.sin(angle)])).T
        cloud += 0.2 * jax.random.normal(for_noise, cloud.shape)
        weights = jax.nn.softmax(-12.5 * ((reading - cloud) ** 2).sum(1))
        ticks = (jnp.arange(count) + jax.random.uniform(for_offset)) / count
        return cloud[jnp.searchsorted(weights.cumsum(), ticks)], weights @ cloud

    prior = jnp.asarray(SYSTEM.simulate(count, 0).states.to_numpy())
    scan = jax.jit(lambda new: jax.lax.scan(step, prior, (new, jax.random.split(jax.random.key(0), len(new))))[1])
    return lambda new: np.asarray(scan(new))


def unscented() -> Peer:
    from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

    def run(new: np.ndarray) -> np.ndarray:
        points = MerweScaledSigmaPoints(2, alpha=1, beta=2, kappa=1)
        ukf = UnscentedKalmanFilter(2, 2, 1.0, lambda x: x, lambda x, dt: drift_of_columns(x), points)
        ukf.Q, ukf.R, means = NOISE, NOISE, []
        for reading in new:
            ukf.predict()
            ukf.update(reading)
            means.append(ukf.x)
        return np.array(means)

    return run


def koopman_kalman(features: int = 100) -> Peer:
    import kkf
    from sklearn.gaussian_process.kernels import Matern

    prior, noise = (
        stats.multivariate_normal(np.zeros(2), 0.6 * np.eye(2), seed=0),
        stats.multivariate_normal(np.zeros(2), NOISE, seed=1),
    )
    system = kkf.DynamicalSystem(2, 2, drift_of_columns, lambda x: x, prior, noise, noise, True)

    def run(new: np.ndarray) -> np.ndarray:
        padded = np.vstack([new[:1], new])  # it ignores row 0
        return kkf.apply_koopman_kalman_filter(
            kkf.KoopmanOperator(Matern(1.0), system), padded, prior, features
        ).x_plus[1:]

    return run


def adaptive_kernel_kalman(count: int = 100) -> Peer:
    from stonesoup.kernel import GaussianKernel
    from stonesoup.models.measurement.linear import LinearGaussian
    from stonesoup.models.transition.base import TransitionModel
    from stonesoup.predictor.kernel import AdaptiveKernelKalmanPredictor
    from stonesoup.types.array import StateVectors
    from stonesoup.types.detection import Detection
    from stonesoup.types.hypothesis import SingleHypothesis
    from stonesoup.types.state import KernelParticleState
    from stonesoup.updater.kernel import AdaptiveKernelKalmanUpdater

    rng = np.random.default_rng(0)

    class Oscillation(TransitionModel):
        ndim_state, rvs, pdf = 2, None, None

        def function(self, state: Any, **_: Any) -> Any:
            return StateVectors(rng.normal(drift_of_columns(state.state_vector), 0.2))

    sensor, kernel = LinearGaussian(2, (0, 1), NOISE), GaussianKernel(variance=0.5)
    predictor, updater = (
        AdaptiveKernelKalmanPredictor(Oscillation(), kernel=kernel),
        AdaptiveKernelKalmanUpdater(sensor, kernel=kernel),
    )

    def run(new: np.ndarray) -> np.ndarray:
        now, means = datetime.datetime(2020, 1, 1), []
        state = KernelParticleState(
            StateVectors(SYSTEM.simulate(count, 0).states.to_numpy().T), now, np.full(count, 1 / count)
        )
        for reading in new:
            now += datetime.timedelta(seconds=1)
            predicted = predictor.predict(state, now, noise=True)
            state = updater.update(
                SingleHypothesis(predicted, Detection(reading, timestamp=now, measurement_model=sensor)), noise=True
            )
            means.append(np.ravel(state.mean))
        return np.array(means)

    return run
