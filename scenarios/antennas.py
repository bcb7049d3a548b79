"""Track a bearing from the raw snapshots of eight antennas. Every channel has mean 0, so a Kalman filter is blind."""

import numpy as np
from common import parse, study, tracks

import kbfilter as kb
from kbfilter.simulators import Sensor, System

ANTENNAS = 8  # in a line, half a wavelength apart
NOISE = 0.7


def steering(states):
    return np.exp(1j * np.pi * np.sin(np.radians(states)) * np.arange(ANTENNAS))


def snapshots(states, rng):
    """Real parts, then imaginary ones. The source's phase and strength are new in every snapshot."""
    signal = steering(states) * (rng.standard_normal((len(states), 2)) @ [[1], [1j]])
    return rng.normal(np.c_[signal.real, signal.imag], NOISE)


def log_likelihood(states, snapshot):
    """The power of the beam towards each state, which is what an expert would write down."""
    beam = steering(states).conj() @ (snapshot[:ANTENNAS] + 1j * snapshot[ANTENNAS:])
    return abs(beam) ** 2 / (2 * NOISE**2 * (NOISE**2 + ANTENNAS))


options = parse(__doc__)
system = System({"bearing": 0}, lambda x, u: 0.97 * x, 5.0, Sensor(snapshots, log_likelihood))
train, test = tracks(system, options)
study("antennas", kb.KernelBayesFilter(rng=options.seed).fit(*train), test, options.out)

expert = kb.KernelBayesFilter(sensor=kb.Likelihood(log_likelihood), rng=options.seed).fit(*train)
error = expert.evaluate(*test)["scores"].to_pandas()["rmse"].iloc[0]
print(f"RMSE with the array's true likelihood: {error:.4g}")
