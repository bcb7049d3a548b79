"""Training runs drawn from the user's own transition and sensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.sequences import Run, Table
from kbfilter.models.given import GaussianModel, Simulator


def with_simulated_readings(runs: Sequence[Run], sensor: Any, rng: np.random.Generator) -> list[Run]:
    """One reading for each training state."""
    simulated = []
    for run in runs:
        states = run.tables["states"].values
        known = np.isfinite(states).all(1)
        drawn = _draw_readings(sensor, states[known], rng)
        readings = np.full((len(states), drawn.shape[1]), np.nan)
        readings[known] = drawn
        simulated.append(replace(run, tables={**run.tables, "observations": Table(readings)}))
    return simulated


def _draw_readings(sensor: Any, states: Array, rng: np.random.Generator) -> Array:
    if not isinstance(sensor, Simulator | GaussianModel):
        raise InputError("without example observations, the sensor must be a Simulator or a GaussianModel")
    return sensor.draw((states.copy(),), rng, (len(states), -1), "sensor")


def simulate_states(
    transition: Any, start: Any, steps: int, controls: Any, rng: np.random.Generator
) -> tuple[Array, Array]:
    """One run of a given transition, and its controls."""
    if not isinstance(transition, Simulator | GaussianModel):
        raise InputError("fitting from a simulator needs a transition")
    state, states, used = np.array(start, float).reshape(1, -1), [], []
    if not callable(controls) and controls is not None and len(controls) != steps:
        raise InputError(f"expected {steps} rows of controls, one per step, got {len(controls)}")
    planned = np.zeros((steps, 0)) if controls is None or callable(controls) else np.asarray(controls)
    for row in planned:
        control = np.ravel(controls(state[0], rng) if callable(controls) else row)
        state = transition.draw((state.copy(), control, *[1.0] * transition.timed), rng, state.shape, "transition")
        states.append(state[0])
        used.append(control)
    return np.array(states), np.array(used)
