"""Example systems with known equations, for the demo, the tests, the scenarios and the notebooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from kbfilter.core.arrays import Array
from kbfilter.embeddings.space import TURN, wrap

SETTLING = 200

Drift = Callable[[Array, Array], Array]
Steering = Callable[[int, Array, Array | None, Generator], Array]


class Track(NamedTuple):
    """In the order that `fit` and `evaluate` take them."""

    states: pd.DataFrame
    observations: pd.DataFrame
    controls: pd.DataFrame | None

    def table(self) -> pd.DataFrame:
        """One table whose columns have the prefixes that the command line knows."""
        parts = [
            part.add_prefix(prefix) for part, prefix in zip(self, ("x_", "y_", "u_"), strict=True) if part is not None
        ]
        return pd.concat(parts, axis=1).rename_axis("time").reset_index()


class Sensor(NamedTuple):
    """Both functions take many states (n, d) at once."""

    sense: Callable[[Array, Generator], Array]
    log_likelihood: Callable[[Array, Array], Array]


@dataclass(frozen=True)
class System:
    """x_t = drift(x_{t−1}, u_t) + Gaussian noise of standard deviation `noise`, seen through a sensor."""

    start: dict[str, float]
    drift: Drift
    noise: ArrayLike
    sensor: Sensor
    steer: Steering | None = None
    control_noise: float = 0.0  # on the recorded controls

    def move(self, states: Array, control: Array, rng: Generator) -> Array:
        return np.asarray(self.drift(states, control) + np.asarray(self.noise) * rng.standard_normal(states.shape))

    def simulate(self, steps: int, rng: int | Generator | None = None) -> Track:
        generator = np.random.default_rng(rng)
        state, control, states, controls = np.array([list(self.start.values())], float), None, [], []
        for t in range(SETTLING + steps):
            control = self.steer(t, state[0], control, generator) if self.steer else np.zeros(0)
            state = self.move(state, control, generator)
            states.append(state[0])
            controls.append(generator.normal(control, self.control_noise) if self.control_noise else control)
        path = np.array(states)[SETTLING:]
        readings = pd.DataFrame(self.sensor.sense(path, generator)).add_prefix("sensor")
        drives = pd.DataFrame(np.array(controls)[SETTLING:]).add_prefix("drive") if self.steer else None
        return Track(pd.DataFrame(path, columns=list(self.start)), readings, drives)


def gaussian(signal: Callable[[Array], Array], spread: float, is_angle: bool = False) -> Sensor:
    def fold(values: Array) -> Array:
        return wrap(values) if is_angle else values

    return Sensor(
        lambda states, rng: fold(rng.normal(signal(states), spread)),
        lambda states, reading: -0.5 * np.nansum((fold(reading - signal(states)) / spread) ** 2, axis=1),
    )


def poisson(rates: Callable[[Array], Array]) -> Sensor:
    return Sensor(
        lambda states, rng: rng.poisson(rates(states)).astype(float),
        lambda states, counts: np.nansum(counts * np.log(rate := rates(states)) - rate, axis=1),
    )


def linear() -> System:
    """A damped oscillator whose position is seen. The Kalman filter is exact here."""
    turn = 0.97 * np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]])
    return System({"position": 0, "velocity": 0}, lambda x, u: x @ turn, 0.3, gaussian(lambda x: x[:, :1], 0.7))


def growth() -> System:
    """The growth model of Gordon, Salmond and Smith (1993). The sensor sees x², so the posterior has two modes."""
    return System(
        {"level": 0},
        lambda x, u: x / 2 + 25 * x / (1 + x**2) + u,
        np.sqrt(10),
        gaussian(lambda x: x**2 / 20, 1.0),
        lambda t, x, last, rng: np.array([8 * np.cos(1.2 * t)]),
    )


def volatility() -> System:
    """Stochastic volatility: the state sets the spread of the returns, and not their mean."""
    sensor = Sensor(lambda x, rng: rng.normal(0, np.exp(x / 2)), lambda x, y: -0.5 * (x + y**2 / np.exp(x))[:, 0])
    return System({"log_variance": 0}, lambda x, u: 0.95 * x, 0.4, sensor)


def oscillator(turn: float = 0.4, ripple: float = 0.4) -> System:
    """The oscillatory benchmark of Fukumizu, Song and Gretton (2013)."""

    def drift(states: Array, control: Array) -> Array:
        angle = np.arctan2(states[:, 1:], states[:, :1]) + turn
        return np.asarray((1 + ripple * np.sin(8 * angle)) * np.hstack([np.cos(angle), np.sin(angle)]))

    return System({"east": 1, "north": 0}, drift, 0.2, gaussian(lambda x: x, 0.2))


def rotation() -> System:
    """The rotation benchmark of Fukumizu, Song and Gretton (2013)."""
    return oscillator(turn=0.3, ripple=0.0)


def terrain(layout: int = 0, channels: int = 2) -> System:
    """A robot with odometry, over bumpy fields whose values repeat. With many channels, they are fingerprints."""
    rng = np.random.default_rng(layout)
    waves, phases, heights = (
        rng.normal(0, 0.8, (2, 24)),
        rng.uniform(0, TURN, 24),
        rng.normal(0, 0.29, (24, channels)),
    )
    return System(
        {"east": 0, "north": 0},
        lambda x, u: x + u,
        0.15,
        gaussian(lambda x: np.cos(x @ waves + phases) @ heights, 0.3),
        lambda t, x, last, rng: rng.normal((0 if last is None else 0.8 * last) - 0.002 * x**3, 0.15),
    )


def _coasting(sensor: Sensor) -> System:
    def drift(states: Array, control: Array) -> Array:
        position, velocity = states[:, :2], states[:, 2:]
        return np.hstack([position + velocity, 0.88 * velocity - 0.03 * position])

    return System(
        dict.fromkeys(("east", "north", "east_speed", "north_speed"), 0), drift, [0.1, 0.1, 0.25, 0.25], sensor
    )


def ranges() -> System:
    """Position and velocity from the distances to three beacons, with heavy-tailed errors."""
    beacons = np.array([[-6, 0], [6, 0], [0, 1.5]])

    def distances(states: Array) -> Array:
        return np.asarray(np.linalg.norm(states[:, None, :2] - beacons, axis=2))

    return _coasting(
        Sensor(
            lambda x, rng: distances(x) + 0.4 * rng.standard_t(3, (len(x), 3)),
            lambda x, y: -2 * np.log1p((y - distances(x)) ** 2 / 0.48).sum(1),
        )
    )


def bearings() -> System:
    """Position and velocity from two stations' bearings, in radians. One of them crosses the seam."""
    stations = np.array([[14, 0], [0, -14]])
    return _coasting(gaussian(lambda x: np.arctan2(x[:, 1:2] - stations[:, 1], x[:, :1] - stations[:, 0]), 0.06, True))


def lorenz() -> System:
    """Lorenz-63 with noise, sampled every 0.1 time units, of which one coordinate is seen."""

    def flow(states: Array) -> Array:
        x, y, z = states.T
        return np.column_stack([10 * (y - x), x * (28 - z) - y, x * y - 8 * z / 3])

    def drift(states: Array, control: Array) -> Array:
        for _ in range(4):
            states = states + flow(states + flow(states) / 80) / 40
        return states

    return System({"x": 1, "y": 1, "z": 25}, drift, 0.5, gaussian(lambda x: x[:, :1], 2.0))


def odometry() -> System:
    """A vehicle with noisy wheel speed and turn rate, and a position fix in one row out of five. It roams freely."""

    def drift(states: Array, control: Array) -> Array:
        speed, turn = control
        heading = states[:, 2] + turn
        return np.column_stack(
            [states[:, 0] + speed * np.cos(heading), states[:, 1] + speed * np.sin(heading), wrap(heading)]
        )

    def steer(t: int, state: Array, last: Array | None, rng: Generator) -> Array:
        usual = np.array([1.0, 0.0])
        return rng.normal(usual if last is None else usual + 0.95 * (last - usual), [0.1, 0.03])

    fixes = gaussian(lambda x: x[:, :2], 3.0)
    sensor = fixes._replace(sense=lambda x, rng: np.where(rng.random((len(x), 1)) < 0.2, fixes.sense(x, rng), np.nan))
    return System({"east": 0, "north": 0, "heading": 0}, drift, [0.05, 0.05, 0.01], sensor, steer)


def orientation() -> System:
    """Up and north as unit vectors in a tumbling sensor's frame, from gravity, the magnetic field and a gyroscope."""

    def drift(states: Array, control: Array) -> Array:
        return np.asarray(Rotation.from_rotvec(-control).apply(states.reshape(-1, 3)).reshape(states.shape))

    sensor = gaussian(lambda x: np.hstack([x[:, :3], 0.4 * x[:, 3:] - 0.9 * x[:, :3]]), 0.1)
    names = [f"{vector}_{axis}" for vector in ("up", "north") for axis in "xyz"]
    return System(
        dict(zip(names, [0, 0, 1, 0, 1, 0], strict=True)),
        drift,
        0.0,
        sensor,
        lambda t, x, last, rng: rng.normal(0 if last is None else 0.9 * last, 0.04, 3),
        control_noise=0.01,
    )


def spikes(layout: int = 0) -> System:
    """Position from the sparse counts of 30 place cells."""
    fields = np.random.default_rng(layout).uniform(-3, 3, (30, 2))
    sensor = poisson(lambda x: 0.03 + 1.5 * np.exp(-1.25 * ((x[:, None] - fields) ** 2).sum(2)))
    return System({"east": 0, "north": 0}, lambda x, u: x - 0.004 * x**3, 0.25, sensor)


def pendulum_images(side: int = 20) -> System:
    """A pendulum, seen as noisy pictures of `side` by `side` pixels."""
    pixels = np.stack(np.meshgrid(*[np.linspace(-1.2, 1.2, side)] * 2), -1).reshape(-1, 2)

    def picture(states: Array) -> Array:
        bob = np.column_stack([np.sin(states[:, 0]), -np.cos(states[:, 0])])
        return np.asarray(np.exp(-((bob[:, None] - pixels) ** 2).sum(2) / 0.02))

    def drift(states: Array, control: Array) -> Array:
        speed = 0.96 * states[:, 1] - 0.1 * np.sin(states[:, 0]) - 0.02 * states[:, 0]
        return np.column_stack([states[:, 0] + speed, speed])

    return System({"angle": 1, "speed": 0}, drift, [0.01, 0.05], gaussian(picture, 0.3))
