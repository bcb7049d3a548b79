"""The posterior under a system's true equations, by a large particle filter that shares no code with the library."""

import numpy as np
from scipy.special import logsumexp

from kbfilter.simulators import System, Track


def exact_filter(system: System, track: Track, particles: int = 10_000) -> tuple[np.ndarray, np.ndarray]:
    """The posterior means, and the log posterior density at the true states."""
    rng = np.random.default_rng(0)
    truth, readings = track.states.to_numpy(), track.observations.to_numpy()
    controls = np.zeros((len(truth), 0)) if track.controls is None else track.controls.to_numpy()
    noise = np.broadcast_to(system.noise, truth.shape[1])
    cloud, means, logs = system.simulate(particles, rng).states.to_numpy(), [], []
    for state, reading, control in zip(truth, readings, controls, strict=True):
        centres = system.drift(cloud, control)
        cloud = rng.normal(centres, noise)
        fits = system.sensor.log_likelihood(np.vstack([cloud, state]), reading)
        evidence = logsumexp(fits[:-1])
        arrival = (
            logsumexp(-0.5 * (((state - centres) / noise) ** 2).sum(1))
            - np.log(noise * np.sqrt(2 * np.pi)).sum()
        )
        weights = np.exp(fits[:-1] - evidence)
        means.append(weights @ cloud)
        logs.append(arrival + fits[-1] - evidence)
        cloud = cloud[weights.cumsum()[:-1].searchsorted((np.arange(particles) + rng.random()) / particles)]
    return np.array(means), np.array(logs)
