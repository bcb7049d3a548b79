"""Motion for a series with no true states: the state is the series' own last few values."""

from dataclasses import dataclass, fields, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.models.examples import Examples
from kbfilter.models.motion import LearnedMotion
from kbfilter.regression.ridge import FOLDS


class Lagged(Examples):
    """Examples whose state holds the last few values."""

    @property
    def folds(self) -> Array:
        """Blocks dealt in turn. Length scales tuned on whole quarters of the time miss a series' rare turns."""
        return np.asarray(self.blocks % FOLDS)


def with_lags(examples: Examples, lags: int) -> Examples:
    """The state as the latest value, then the moves that led to it, latest first."""
    moves = [np.roll(examples.velocities, lag, 0) for lag in range(lags - 1)]
    states = np.hstack([examples.states, *moves])
    states[np.isnan(states).any(1)] = np.nan
    own = {field.name: getattr(examples, field.name) for field in fields(examples)}
    return replace(Lagged(**own), states=states, memory=(1.0,) * (lags - 1))


@stored("lag-motion")
@dataclass(frozen=True)
class LagMotion:
    """After the lags, an atom holds the noise that it last drew, until an observation replaces its value.

    Part of that noise is error of measurement, which the series never feels. So where a row goes unseen,
    as in a forecast, only a share of its noise is carried over to the next.
    """

    learned: LearnedMotion
    carry_over: float = 1.0

    @property
    def step_spread(self) -> Array:
        return np.asarray(np.r_[self.learned.step_spread, np.full(self.learned.noise.shape.size, np.inf)])

    @property
    def cost(self) -> float:
        return self.learned.cost

    def move(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        size = self.learned.noise.shape.size
        lagged = points[:-size].copy()
        lagged.reshape(-1, size, points.shape[1])[:2] -= (1 - self.carry_over) * points[-size:]
        velocity, spread = self.learned.tiled(self.learned.inputs(lagged, control, elapsed, key))
        noise, importance = self.learned.noise.draws(points.shape[1], key)
        noise = noise * spread
        velocity += noise
        moves = np.concatenate([velocity, lagged[size:]])[:-size]
        return np.concatenate([lagged[:size] + elapsed * velocity, moves, elapsed * noise]), importance

    def without(self, fold: int) -> "LagMotion":
        return replace(self, learned=self.learned.without(fold))
