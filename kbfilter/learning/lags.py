"""Motion for a series with no true states: the state is the series' own last few values."""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.learning.examples import Examples
from kbfilter.learning.motion import LearnedMotion


def with_lags(examples: Examples, lags: int) -> Examples:
    """The state as the latest value, then the moves that led to it, latest first."""
    moves = [np.roll(examples.velocities, lag, 0) for lag in range(lags - 1)]
    states = np.hstack([examples.states, *moves])
    states[np.isnan(states).any(1)] = np.nan
    return replace(examples, states=states, memory=(1.0,) * (lags - 1))


@dataclass(frozen=True)
class LagMotion:
    learned: LearnedMotion

    @property
    def step_spread(self) -> Array:
        return self.learned.step_spread

    def move(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        moved, importance = self.learned.move(points, control, elapsed, key)
        size = self.learned.noise.shape.size
        moved[2 * size :] = points[size:-size]
        return moved, importance

    def without(self, fold: int) -> "LagMotion":
        return LagMotion(self.learned.without(fold))
