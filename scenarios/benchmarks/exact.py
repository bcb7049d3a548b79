"""The posterior under a system's true equations, by a large particle filter that shares no code with the library."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from kbfilter.simulators import System, Track


class Step(NamedTuple):
    cloud: np.ndarray
    weights: np.ndarray
    control: np.ndarray
    log_density: float  # at the true state


def resampled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return weights.cumsum()[:-1].searchsorted((np.arange(count) + rng.random()) / count)


def steps(system: System, track: Track, particles: int) -> Iterator[Step]:
    rng = np.random.default_rng(0)
    truth, readings = track.states.to_numpy(), track.observations.to_numpy()
    controls = np.zeros((len(truth), 0)) if track.controls is None else track.controls.to_numpy()
    noise, cloud = np.broadcast_to(system.noise, truth.shape[1]), system.simulate(particles, rng).states.to_numpy()
    for state, reading, control in zip(truth, readings, controls, strict=True):
        centres = system.drift(cloud, control)
        cloud = rng.normal(centres, noise)
        fits = system.sensor.log_likelihood(np.vstack([cloud, state]), reading)
        evidence = logsumexp(fits[:-1])
        arrival = logsumexp(-0.5 * (((state - centres) / noise) ** 2).sum(1)) - np.log(noise * np.sqrt(2 * np.pi)).sum()
        weights = np.exp(fits[:-1] - evidence)
        yield Step(cloud, weights, control, arrival + fits[-1] - evidence)
        cloud = cloud[resampled(weights, particles, rng)]


def exact_filter(system: System, track: Track, particles: int = 10_000) -> tuple[np.ndarray, np.ndarray]:
    """The posterior means, and the log posterior density at the true states."""
    means, logs = zip(
        *((step.weights @ step.cloud, step.log_density) for step in steps(system, track, particles)), strict=True
    )
    return np.array(means), np.array(logs)


def exact_smoother(system: System, track: Track, particles: int = 20_000, paths: int = 100) -> np.ndarray:
    """The smoothed means, by reweighting backwards with the true transition density."""
    forward, rng, noise = list(steps(system, track, particles)), np.random.default_rng(1), np.asarray(system.noise)
    weights, means = forward[-1].weights, [forward[-1].weights @ forward[-1].cloud]
    for before, after in zip(forward[-2::-1], forward[:0:-1], strict=True):
        later = after.cloud[resampled(weights, paths, rng)]
        squares = cdist(later / noise, system.drift(before.cloud, after.control) / noise, "sqeuclidean")
        links = np.exp(-0.5 * squares.clip(max=150).astype(np.float32))
        weights = before.weights * ((1 / (links @ before.weights)) @ links) / paths
        means.append(weights @ before.cloud)
    return np.array(means[::-1])


def grid_smoother(system: System, track: Track, points: int = 700) -> np.ndarray:
    """The smoothed means of a state of one coordinate. Unlike particles, a grid cannot lose an unlikely mode."""
    usual = system.simulate(5000, 0).states.to_numpy()
    grid = np.linspace(usual.min() - usual.std(), usual.max() + usual.std(), points)[:, None]
    controls = np.zeros((len(track.states), 0)) if track.controls is None else track.controls.to_numpy()

    def moves(t: int) -> np.ndarray:
        return np.exp(-0.5 * ((grid.T - system.drift(grid, controls[t])) / system.noise) ** 2)

    fits = [np.exp(system.sensor.log_likelihood(grid, reading)) for reading in track.observations.to_numpy()]
    forward = [np.exp(-0.5 * ((grid.T - usual) / system.noise) ** 2).mean(0) * fits[0]]
    for t in range(1, len(fits)):
        forward.append(forward[-1] / forward[-1].sum() @ moves(t) * fits[t])
    backward, means = np.ones(points), []
    for t in reversed(range(len(fits))):
        weights = forward[t] * backward
        means.append(weights @ grid / weights.sum())
        backward = moves(t) @ (fits[t] * backward / backward.max())
    return np.array(means[::-1])
