"""Other filters, set up for timing."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from kbfilter import simulators


def jax_particles(system: simulators.System, track: simulators.Track, count: int = 1000) -> Callable[[], np.ndarray]:
    """The means of a compiled bootstrap filter on the true model, whose own equations are traced with JAX's NumPy."""
    import jax
    from jax import numpy as jnp

    def step(cloud: Any, given: Any) -> Any:
        reading, control, key = given
        for_noise, for_offset = jax.random.split(key)
        with mock.patch.object(simulators, "np", jnp):
            cloud = system.drift(cloud, control) + np.asarray(system.noise) * jax.random.normal(for_noise, cloud.shape)
            weights = jax.nn.softmax(system.sensor.log_likelihood(cloud, reading))
        ticks = (jnp.arange(count) + jax.random.uniform(for_offset)) / count
        return cloud[jnp.searchsorted(weights.cumsum(), ticks)], weights @ cloud

    prior, readings = jnp.asarray(system.simulate(count, 0).states.to_numpy()), track.observations.to_numpy()
    controls = np.zeros((len(readings), 0)) if track.controls is None else track.controls.to_numpy()
    keys = jax.random.split(jax.random.key(0), len(readings))
    scan = jax.jit(lambda *rows: jax.lax.scan(step, prior, rows)[1])
    return lambda: np.asarray(scan(readings, controls, keys))


def unscented(size: int, channels: int, rows: int) -> Callable[[], None]:
    """filterpy's unscented filter, on a linear stand-in with so many states and channels."""
    from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

    rng = np.random.default_rng(0)
    sensor, readings = rng.normal(size=(channels, size)), rng.normal(size=(rows, channels))

    def run() -> None:
        points = MerweScaledSigmaPoints(size, alpha=1, beta=2, kappa=1)
        ukf = UnscentedKalmanFilter(size, channels, 1.0, sensor.dot, lambda x, dt: 0.9 * x, points)
        for reading in readings:
            ukf.predict()
            ukf.update(reading)

    return run
