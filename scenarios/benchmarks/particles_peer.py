"""Seconds per step of the `particles` library on the true models. It runs in an environment of its own."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import particles
from particles.collectors import Moments

sys.path.insert(0, str(Path(__file__).parents[2]))
from kbfilter import simulators

COUNT = 1000


class Bootstrap(particles.FeynmanKac):
    def __init__(self, system: simulators.System, steps: int) -> None:
        super().__init__(steps)
        track = system.simulate(steps, 1)
        self.system, self.rng, self.readings = system, np.random.default_rng(0), track.observations.to_numpy()
        self.controls = np.zeros((steps, 0)) if track.controls is None else track.controls.to_numpy()
        self.prior = system.simulate(COUNT, 0).states.to_numpy()

    def M0(self, count: int) -> np.ndarray:
        return self.prior

    def M(self, t: int, states: np.ndarray) -> np.ndarray:
        return self.system.move(states, self.controls[t], self.rng)

    def logG(self, t: int, before: np.ndarray, states: np.ndarray) -> np.ndarray:
        return self.system.sensor.log_likelihood(states, self.readings[t])


def step_time(name: str) -> float:
    model, times = Bootstrap(getattr(simulators, name)(), 1000), []
    for _ in range(4):  # the first run compiles
        start = time.perf_counter()
        particles.SMC(fk=model, N=COUNT, collect=[Moments(mom_func=lambda weights, states: weights @ states)]).run()
        times.append(time.perf_counter() - start)
    return min(times) / model.T


if __name__ == "__main__":
    print(json.dumps({name: step_time(name) for name in sys.argv[1:]}))
