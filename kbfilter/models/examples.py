"""Training rows in standard units, joined end to end and dealt into folds of whole blocks."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, pad_to, scattered
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space
from kbfilter.regression.products import Units
from kbfilter.regression.ridge import FOLDS
from kbfilter.regression.trend import MOST_ROWS

BLOCKS = 5 * FOLDS
SHORTEST_BLOCK = 45  # rows; its neighbours give away too much of a shorter one
LARGEST_RUN = 0.6  # of the rows; without a larger one, too little would be left to learn from
LEAST_TRANSITIONS = 5


class Pairs(NamedTuple):
    """States beside their observations, sorted by fold."""

    states: Array  # (coordinate, row)
    state_angles: Array
    folds: Array
    observations: Array  # (channel, row)
    rank: int
    units: Units | None = None  # of every channel


@dataclass(frozen=True)
class Examples:
    states: Array  # (row, coordinate); a row is complete or all NaN. Memory follows the user's coordinates.
    rows: Rows
    space: Space
    observation_space: Space
    counts: Array  # (channel,) which channels hold counts, and so were left unscaled
    memory: tuple[float, ...] = ()
    rank: int = 256  # the most bumps that a regression may have
    control_angles: Array = field(default_factory=lambda: np.zeros(0, bool))  # (control,)
    held_controls: int = 0  # how many controls follow the memory in the state

    @cached_property
    def known(self) -> Array:
        """The rows with a state."""
        return np.flatnonzero(np.isfinite(self.states).all(1))

    @cached_property
    def arrivals(self) -> Array:
        """The rows that end a transition: this state and the one before are known, in the same run."""
        later = self.known[1:][np.diff(self.known) == 1]
        return np.asarray(later[np.isfinite(self.rows.elapsed[later])])

    @cached_property
    def blocks(self) -> Array:
        """Each row's block of time. Where there are many runs, a block is one or more whole runs."""
        total = len(self.states)
        count = FOLDS * int(np.clip(len(self.known) // (FOLDS * SHORTEST_BLOCK), 1, BLOCKS // FOLDS))
        starts = np.flatnonzero(np.isinf(self.rows.elapsed))
        cuts = self.known[np.arange(1, count) * len(self.known) // count]
        nearest = starts[((starts[:-1] + starts[1:]) / 2).searchsorted(cuts)]
        cuts = np.unique(np.where(abs(nearest - cuts) < 0.7 * total / count, nearest, cuts))
        return np.asarray(cuts[cuts > 0].searchsorted(np.arange(total), side="right"))

    @cached_property
    def folds(self) -> Array:
        """Each row's fold. Runs stay whole unless one dominates, as the next run will differ as they do. Otherwise a
        fold is a quarter of the time, as a slow error would give a shorter stretch away to its neighbours."""
        count, runs = self.blocks.max() + 1, np.isinf(self.rows.elapsed).cumsum() - 1
        sizes = np.bincount(runs[self.known], minlength=runs[-1] + 1)
        if len(sizes) >= BLOCKS or count < FOLDS:
            return np.asarray(self.blocks % FOLDS)
        if sizes.max() > LARGEST_RUN * sizes.sum():
            return np.asarray(self.blocks * FOLDS // count)
        loads, dealt = np.zeros(FOLDS), np.zeros(len(sizes), int)
        for run, size in enumerate(sizes):
            dealt[run] = loads.argmin()
            loads[dealt[run]] += size
        return np.asarray(dealt[runs])

    @property
    def observation_angles(self) -> Array:
        return self.observation_space.angles

    @property
    def state_angles(self) -> Array:
        angles = np.r_[self.space.angles, np.zeros(self.space.size * len(self.memory), bool)]
        return pad_to(np.r_[angles, self.control_angles[: self.held_controls]], self.states.shape[1], 0, False)

    @cached_property
    def velocities(self) -> Array:
        """The move into each row per training step (row, coordinate); NaN where it is unknown."""
        size, later = self.space.size, self.arrivals
        velocities = np.full((len(self.states), size), np.nan)
        moves = self.space.difference(self.states[later, :size], self.states[later - 1, :size])
        velocities[later] = moves / self.rows.elapsed[later, None]
        return velocities

    def pairs(self, observations: Array) -> Pairs:
        rows = self.known[scattered(len(self.known), MOST_ROWS)]
        rows = rows[np.argsort(self.folds[rows], kind="stable")]
        return Pairs(
            self.states[rows].T,
            self.state_angles,
            self.folds[rows],
            observations[rows].T.astype(float),
            self.rank,
            self._units(observations.shape[1]),
        )

    def _units(self, channels: int) -> Units:
        units, space, own = Units.unknown(channels, self.states.shape[1]), self.observation_space, self.space
        units.slopes[: space.size, : own.size] = np.where(own.angles, np.nan, own.scale) / space.scale[:, None]
        units.zeros[: space.size] = -space.centre / space.scale
        return units

    def require_transitions(self, usable: Array) -> None:
        if len(usable) < LEAST_TRANSITIONS:
            raise InputError(
                f"learning motion needs at least {LEAST_TRANSITIONS} transitions between consecutive rows "
                f"with known states and controls, and there are {len(usable)}"
            )

    def driven_arrivals(self) -> Array:
        """The arrivals whose controls are known too. There must be enough of them to learn motion from."""
        later = self.arrivals[np.isfinite(self.rows.controls[self.arrivals]).all(1)]
        self.require_transitions(later)
        return np.asarray(later)

    def drives(self, rows: Array) -> Array:
        """The controls of some rows, and the log of their elapsed times if any step is uneven."""
        controls, elapsed = self.rows.controls[rows], self.rows.elapsed
        return np.c_[controls, np.log(elapsed[rows])] if (elapsed[self.arrivals] != 1).any() else controls

    def remembering(self, rates: tuple[float, ...], controls: bool = False, ahead: bool = False) -> "Examples":
        """Widen the state by one running average of its velocity per rate; rate 1 is the last velocity.

        Then come the row's `controls`, for a sensor that feels them, or the velocity `ahead`, for one that
        leads the state. That is hidden like the rest, so filtering stays causal.
        """
        extras = [_running_average(self.velocities, rate) for rate in rates]
        extras += [self.rows.controls] * controls + [np.roll(self.velocities, -1, 0)] * ahead
        states = np.hstack([self.states[:, : self.space.size], *extras])
        states[np.isnan(states).any(1)] = np.nan
        # With memory, a high rank gains little. Only fixed atoms, which a leading sensor needs, can afford it.
        rank, held = 128 if rates and not ahead else self.rank, self.rows.controls.shape[1] * controls
        return replace(self, states=states, memory=rates, rank=rank, held_controls=held)


def _running_average(values: Array, rate: float) -> Array:
    """An exponential average that starts again after each unknown row."""
    averages = values.copy()
    for row in np.flatnonzero(np.isfinite(values[1:, 0] + values[:-1, 0]) & (rate < 1)) + 1:
        averages[row] += (1 - rate) * (averages[row - 1] - values[row])
    return averages
