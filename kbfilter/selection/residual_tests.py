"""Signs, in the residuals of a filter with no memory, that it is missing something."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array, evenly
from kbfilter.models.examples import Examples
from kbfilter.models.motion import LearnedMotion, Motion
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.thresholds import WORTHWHILE

MOST_ROWS = 5000
MOST_COUNTED = 4  # coordinates


@dataclass(frozen=True)
class ResidualTests:
    velocity_matters: bool  # to the motion or to the sensor
    controls_reach_sensor: bool
    errors_persist: bool
    one_reading_persists: bool  # clearly and by itself, so that the recent states show in it

    @classmethod
    def run(cls, examples: Examples, motion: Motion, sensor: SensorBank) -> "ResidualTests":
        later = examples.arrivals[1:][np.diff(examples.arrivals) == 1]
        later = later[evenly(len(later), MOST_ROWS)]
        if len(later) < 30:
            return cls(False, False, False, False)
        errors, errors_before = (_sensor_errors(examples, sensor, rows) for rows in (later, later - 1))
        by_velocity = _explained(errors, examples.velocities[later]).sum()
        if isinstance(motion, LearnedMotion):
            surprises, surprises_before = (motion.residuals(examples, rows) for rows in (later, later - 1))
            gains = _explained(surprises, np.c_[surprises_before, examples.velocities[later - 1]])
            gains += _explained(abs(surprises), abs(surprises_before))
            # In a wide state, a trace of the regression's own error in every coordinate would add up to a pattern.
            by_velocity += gains.mean() * min(len(gains), MOST_COUNTED)
        own = [
            _explained(now[:, None], before[:, None])[0] for now, before in zip(errors.T, errors_before.T, strict=True)
        ]
        is_clear = (np.array(own) > WORTHWHILE) & ~examples.counts & ~examples.observation_angles
        by_controls = _explained(errors, examples.rows.controls[later]).sum()
        velocity, controls, persist = (bool(gain > WORTHWHILE) for gain in (by_velocity, by_controls, sum(own)))
        return cls(velocity, controls, persist, bool(is_clear.any()))

    @property
    def any(self) -> bool:
        return self.velocity_matters or self.controls_reach_sensor or self.errors_persist


def _sensor_errors(examples: Examples, sensor: SensorBank, rows: Array) -> Array:
    errors = np.full((len(rows), len(examples.counts)), np.nan)
    for part in sensor.parts:
        errors[:, part.channels] = part.residuals(examples.states[rows].T, examples.rows.observations[rows]).T
    return errors


def _ranked(values: Array) -> Array:
    """Standardised and clipped, so that outliers neither hide nor fake a pattern. NaN stays."""
    known = np.ma.masked_invalid(values)
    clipped = ((known - known.mean(0)) / (abs(known - known.mean(0)).mean(0) + 1e-12)).clip(-4, 4)
    return np.asarray(((clipped - clipped.mean(0)) / (clipped.std(0) + 1e-12)).filled(np.nan))


def _explained(targets: Array, inputs: Array) -> Array:
    """Nats a row (target,) that a linear fit gains, less twice what chance would."""
    rows = len(targets)
    a, b = np.nan_to_num(_ranked(inputs)), np.nan_to_num(_ranked(targets))
    left = b - a @ np.linalg.solve(a.T @ a + np.eye(a.shape[1]), a.T @ b)
    share = np.isfinite(targets).mean(0)
    gain = 0.5 * share * np.log(((b**2).sum(0) + 1e-9) / ((left**2).sum(0) + 1e-9))
    return np.asarray(gain - (share > 0) * a.shape[1] / rows)
