"""The benchmark's problems. Each is a function (steps, rng) -> Track, with its System where that is exact."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal, special, stats

import kbfilter as kb
from kbfilter import simulators
from kbfilter.simulators import Sensor, System, Track, gaussian, poisson

Source = Callable[[int, np.random.Generator], Track]


def lagged(values: np.ndarray, kept: float, gain: float | None = None) -> np.ndarray:
    return signal.lfilter([1 - kept if gain is None else gain], [1, -kept], values, axis=0)


def wandering(sensor: Sensor) -> System:
    return System({"east": 0, "north": 0}, lambda x, u: x - 0.01 * x**3, 0.25, sensor)


def clutter() -> System:
    """A third of the readings have nothing to do with the target."""

    def sense(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.where(rng.random(x.shape) < 0.3, rng.uniform(-8, 8, x.shape), rng.normal(x, 0.3))

    return wandering(Sensor(sense, lambda x, y: np.log(0.7 * stats.norm.pdf(y, x, 0.3) + 0.3 / 16).sum(1)))


def drifting(steps: int, rng: np.random.Generator) -> Track:
    """The sensor's error persists from row to row."""
    track = simulators.oscillator(ripple=0.1).simulate(steps, rng)
    errors = lagged(rng.standard_normal(track.states.shape), 0.9, 0.2)
    return track._replace(observations=pd.DataFrame(track.states.to_numpy() + errors).add_prefix("sensor"))


def inertia(steps: int, rng: np.random.Generator) -> Track:
    """The velocity matters, and was not logged."""
    track = simulators.ranges().simulate(steps, rng)
    return track._replace(states=track.states.iloc[:, :2])


def feedthrough(steps: int, rng: np.random.Generator) -> Track:
    """The sensor feels the control as well as the state."""
    track = simulators.terrain(layout=3, channels=3).simulate(steps, rng)
    return track._replace(observations=track.observations + 2 * track.controls.to_numpy()[:, [0, 1, 0]])


def double_well() -> System:
    """Rare hops between two wells, seen with skewed errors."""
    sensor = Sensor(lambda x, rng: x + rng.gumbel(0, 0.8, x.shape), lambda x, y: stats.gumbel_r.logpdf(y, x, 0.8)[:, 0])
    return System({"place": 1}, lambda x, u: x + 0.2 * np.tanh(x - x**3), 0.25, sensor)


def population() -> System:
    """A chaotic Ricker population on the log scale, seen as counts."""
    return System({"log_size": 0}, lambda x, u: x + 3 - np.exp(x), 0.3, poisson(lambda x: 5 * np.exp(x) + 1e-9))


def proximity() -> System:
    """Sixteen yes-or-no detectors."""
    sites = np.random.default_rng(0).uniform(-2.5, 2.5, (16, 2))

    def chance(x: np.ndarray) -> np.ndarray:
        return 0.02 + 0.9 * special.expit(4 * (1.2 - np.linalg.norm(x[:, None] - sites, axis=2)))

    return wandering(
        Sensor(
            lambda x, rng: 1.0 * (rng.random((len(x), 16)) < chance(x)),
            lambda x, y: np.log(abs(1 - y - chance(x))).sum(1),
        )
    )


def correlated() -> System:
    """Ten channels that share most of their noise; half of them see nothing else."""
    rng = np.random.default_rng(0)
    gains, shared = rng.normal(size=(2, 10)) * (np.arange(10) < 5), rng.normal(size=(10, 3))
    noise = stats.multivariate_normal(np.zeros(10), shared @ shared.T + 0.3 * np.eye(10))
    return wandering(
        Sensor(
            lambda x, rng: 2 * np.tanh(x @ gains / 2) + noise.rvs(len(x), rng),
            lambda x, y: noise.logpdf(y - 2 * np.tanh(x @ gains / 2)),
        )
    )


def van_der_pol() -> System:
    """A limit cycle, seen with noise that grows with the signal."""

    def drift(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        speed = x[:, 1] + 0.2 * (1.5 * (1 - np.minimum(x[:, 0] ** 2, 6)) * x[:, 1] - x[:, 0])
        return np.column_stack([x[:, 0] + 0.2 * speed, speed])

    sensor = Sensor(
        lambda x, rng: rng.normal(x[:, :1], 0.15 + 0.4 * abs(x[:, :1])),
        lambda x, y: stats.norm.logpdf(y, x[:, 0], 0.15 + 0.4 * abs(x[:, 0])),
    )
    return System({"position": 1, "speed": 0}, drift, [0.08, 0.2], sensor)


def jumps(steps: int, rng: np.random.Generator) -> Track:
    """A level that mostly creeps and now and then leaps, seen through a sensor that saturates."""
    moves = rng.normal(0, np.where(rng.random(steps) < 0.05, 1.5, 0.05))
    level = lagged(moves, 0.97, 1)
    return Track(pd.DataFrame({"level": level}), pd.DataFrame({"sensor0": rng.normal(level, 0.5).clip(-2, 2)}), None)


def delayed(steps: int, rng: np.random.Generator) -> Track:
    """Readings arrive two rows late, and a third of them not at all."""
    track = replace(simulators.linear(), sensor=gaussian(lambda x: x, 0.4)).simulate(steps, rng)
    return track._replace(observations=track.observations.shift(2).mask(rng.random((steps, 2)) < 0.3))


def track_of(states: np.ndarray, readings: np.ndarray) -> Track:
    return Track(pd.DataFrame(states).add_prefix("state"), pd.DataFrame(readings).add_prefix("sensor"), None)


def muscles(steps: int, rng: np.random.Generator) -> Track:
    """Twelve joint angles, from ten muscles whose signals lead them, and whose gains drift."""
    hand = np.random.default_rng(0)
    joints, electrodes = hand.normal(size=(5, 12)), hand.gamma(0.6, 1, (10, 10))
    postures = hand.uniform(size=(9, 5)) * (hand.random((9, 5)) < 0.6)
    wishes = postures[rng.integers(9, size=steps // 75 + 1)] * rng.uniform(0.7, 1.2, (steps // 75 + 1, 1))
    effort = lagged(wishes.repeat(75, 0)[:steps] * (np.arange(steps)[:, None] % 75 < 45), 0.85)
    angles = 30 * np.tanh(lagged(effort, 0.8) @ joints) + lagged(rng.normal(size=(steps, 12)), 0.99, 0.3)
    activity = np.c_[effort, 4 * abs(np.diff(effort, axis=0, prepend=0))] @ electrodes
    gains = np.exp(lagged(rng.normal(size=(steps, 10)), 0.998, 0.01))
    return track_of(angles, (0.03 + gains * activity) * rng.gamma(8, 1 / 8, (steps, 10)))


def spring(steps: int, rng: np.random.Generator) -> Track:
    """A stiffening spring, of which only the driving force is read."""
    force, x = 1.5 * signal.lfilter(*signal.butter(4, 0.4), rng.normal(size=steps)), np.zeros(steps)
    for t in range(2, steps):
        x[t] = 1.48 * x[t - 1] - 0.94 * x[t - 2] - 1.6 * x[t - 1] ** 3 / (20 + x[t - 1] ** 2) + 0.3 * force[t - 1]
    return track_of(rng.normal(x, 0.003), rng.normal(force, 0.003))


def gases(steps: int, rng: np.random.Generator) -> Track:
    """Two concentrations that step, from sixteen slow and curved sensors that drift together."""
    rig, count = np.random.default_rng(0), steps // 40 + 1
    levels = (rng.uniform(size=(count, 2)) * (rng.random((count, 2)) < 0.55)).repeat(40, 0)[:steps]
    responses = (0.05 + levels @ rig.gamma(2, 0.5, (2, 16))) ** rig.uniform(0.3, 0.7, 16)
    slow = np.column_stack(list(map(lagged, responses.T, rig.uniform(0.8, 0.97, 16))))
    drift = rng.normal(0, 0.0012, (steps, 3)).cumsum(0) @ rig.normal(size=(3, 16))
    return track_of(levels, rng.normal(slow * np.exp(drift), 0.01))


def crowded(steps: int, rng: np.random.Generator) -> Track:
    """Two hundred weak channels that lag the state, share slow noise, and drift."""
    rig, states = np.random.default_rng(0), signal.lfilter([0.3], [1, -1.3, 0.4], rng.normal(size=(steps, 2)), axis=0)
    signals = 0.6 * np.tanh(0.5 * lagged(states, 0.7) @ rig.normal(size=(2, 200)))
    shared = lagged(rng.normal(size=(steps, 12)), 0.85, 0.25) @ rig.normal(size=(12, 200))
    drift = rng.normal(0, 0.02, (steps, 200)).cumsum(0)
    return track_of(states, signals + shared + drift + rng.standard_t(5, (steps, 200)))


STANDARD = {
    name: getattr(simulators, name)()
    for name in ("linear", "growth", "volatility", "oscillator", "lorenz", "terrain", "spikes", "ranges")
}
DEVELOPMENT = {
    "clutter": clutter(),
    "drifting": drifting,
    "inertia": inertia,
    "feedthrough": feedthrough,
    "jumps": jumps,
    "muscles": muscles,
    "spring": spring,
    "gases": gases,
    "crowded": crowded,
}
# No design choice was made on these.
CONFIRMATION = {
    "double_well": double_well(),
    "population": population(),
    "proximity": proximity(),
    "correlated": correlated(),
    "van_der_pol": van_der_pol(),
    "delayed": delayed,
}
SIMULATED: dict[str, System | Source] = STANDARD | DEVELOPMENT | CONFIRMATION


def draw(name: str, rows: int, seed: int) -> tuple[list[Track], list[Track]]:
    """One training run of `rows`, and four test runs of 1,000 that do not depend on it."""
    source = SIMULATED[name]
    simulate = source.simulate if isinstance(source, System) else source
    train, test = (np.random.default_rng([seed, part, *name.encode()]) for part in (0, 1))
    return [simulate(rows, train)], [simulate(1000, test) for _ in range(4)]


def read(path: Path) -> list[Track]:
    """The runs of a table with the columns sequence, time, x_*, y_* and u_*."""
    runs = (rows.set_index("time") for _, rows in kb.read_table(path).groupby("sequence", sort=False))
    parts = ([rows.filter(regex=f"^{prefix}_") for prefix in "xyu"] for rows in runs)
    return [Track(x, y, u if u.shape[1] else None) for x, y, u in parts]


def folders(parent: Path | None) -> dict[str, Path]:
    """The problems in a folder that have true states, by name."""
    tables = sorted(parent.glob("*/train.csv")) if parent else []
    return {path.parent.name: path.parent for path in tables if pd.read_csv(path, nrows=0).filter(regex="^x_").shape[1]}


def read_folder(folder: Path) -> tuple[list[Track], list[Track], dict]:
    """The training runs, the test runs, and the angles and classes that a settings.json declares by position."""
    declared = json.loads(path.read_text()) if (path := folder / "settings.json").exists() else {}
    settings = {
        name: {int(k): v for k, v in given.items()} if isinstance(given, dict) else given
        for name, given in declared.items()
    }
    return read(folder / "train.csv"), read(folder / "test.csv"), settings


def by_role(tracks: list[Track]) -> list[list[pd.DataFrame] | None]:
    return [None if parts[0] is None else list(parts) for parts in zip(*tracks, strict=True)]
