"""Motion learned from examples: the expected velocity at each state, plus the embedded residuals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from kbfilter.core.arrays import Array, evenly, pad_to, scattered, systematic_indices
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.models.examples import Examples
from kbfilter.regression.committee import Committee
from kbfilter.regression.noise import NoiseDraws, fit_noise
from kbfilter.regression.products import Units
from kbfilter.regression.tiles import Exact
from kbfilter.regression.trend import MOST_ROWS, Trend, fit_trend

GUESSES = 32
COAST = 50  # steps
TETHER = 10.0  # training spreads


class Motion(Protocol):
    @property
    def step_spread(self) -> Array:
        """A typical size of one step's noise, for each coordinate of the state and its memory."""

    @property
    def cost(self) -> float:
        """Roughly the microseconds that it takes to move one atom."""

    def move(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        """Draw each atom's successor (coordinate, atom), with its importance weight. `key` seeds the noise."""

    def without(self, fold: int) -> Self: ...


class Moves(NamedTuple):
    """The training transitions whose controls are known."""

    rows: Array  # where each one ends
    inputs: Array  # (input, move): the state and its memory, then the drives
    angles: Array  # (input,)
    velocities: Array  # (coordinate, move)
    folds: Array

    @classmethod
    def of(cls, examples: Examples) -> "Moves":
        later = examples.driven_arrivals()
        later, width = later[scattered(len(later), MOST_ROWS)], examples.space.size * (1 + len(examples.memory))
        drives = examples.drives(later)
        inputs = np.c_[examples.states[later - 1, :width], drives].T
        angles = np.r_[examples.state_angles[:width], pad_to(examples.control_angles, drives.shape[1], 0, False)]
        return cls(later, inputs, angles, examples.velocities[later].T, examples.folds[later])


@stored("learned-motion")
@dataclass(frozen=True)
class LearnedMotion:
    trend: Trend | Committee
    noise: NoiseDraws
    memory: tuple[float, ...]
    usual_controls: Array  # (control, example), drawn from where a control is unknown
    is_timed: bool  # whether the elapsed time is an input
    step_spread: Array
    score: float  # the mean log density of held-out moves

    @classmethod
    def fit(cls, examples: Examples, rank: int | None = None) -> "LearnedMotion":
        """With a `rank` of its own, the trend is a line and that many bumps, and has no products."""
        moves, angles = Moves.of(examples), np.zeros(examples.space.size, bool)
        units = None if rank else Units.unknown(len(angles), len(moves.inputs))._replace(is_motion=True)
        fitted = fit_trend(
            moves.inputs, moves.angles, moves.folds, moves.velocities, angles, rank or examples.rank, 0, units
        )
        return cls._around(*fitted, moves, examples)

    @classmethod
    def averaging(cls, trends: Mapping[int, Trend], examples: Examples) -> "LearnedMotion":
        """From trends that were fitted on these examples, each with only so many of their state's coordinates."""
        moves = Moves.of(examples)
        drives = np.arange(max(trends), len(moves.inputs))
        committee = Committee(tuple(trends.values()), tuple(np.r_[:width, drives] for width in trends))
        residuals = np.empty(moves.velocities.shape)
        for fold in np.unique(moves.folds):
            held = moves.folds == fold
            centre, spread = committee.without(fold)(moves.inputs[:, held])
            residuals[:, held] = (moves.velocities[:, held] - centre) / spread
        return cls._around(committee, residuals, moves, examples)

    @classmethod
    def _around(cls, trend: Trend | Committee, residuals: Array, moves: Moves, examples: Examples) -> "LearnedMotion":
        noise, spreads = fit_noise(residuals), trend(moves.inputs)[1]
        score = float(noise.log_density(residuals.T[None]).mean() - np.log(spreads).sum(0).mean())
        usual = examples.rows.controls[moves.rows[scattered(len(moves.rows), 4096)]].T.astype(np.float32)
        remembered = np.outer([1, *examples.memory], np.median(spreads, axis=1)).ravel()
        is_timed = len(moves.inputs) > len(remembered) + len(usual)
        return cls(trend, NoiseDraws(noise), examples.memory, usual, is_timed, remembered, score)

    @property
    def cost(self) -> float:
        return self.trend.cost

    @property
    def is_tethered(self) -> Array:
        """(coordinate,) The memory, and whatever a law multiplies by the state. These could feed their own growth, so
        filters keep them within `TETHER` of the training states."""
        size, width = self.noise.shape.size, len(self.step_spread)
        products = self.trend.products if isinstance(self.trend, Trend) else None
        return np.asarray((np.arange(width) >= size) | (products.entangled(width) if products else False))

    def move(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        width = self.noise.shape.size * (1 + len(self.memory))
        inputs = self.inputs(points[:width], control, elapsed, key)
        (velocity, spread), (noise, importance) = self.tiled(inputs), self.noise.draws(points.shape[1], key)
        part = 1.0 if self.is_timed else float(elapsed)
        moved = _moved(
            plain(points, np.float32), plain(velocity), plain(spread), noise, self._rates, float(elapsed), part
        )
        moved[width:] = inputs[width : len(points)]  # the controls, where the sensor feels them
        return moved, importance

    @cached_property
    def _rates(self) -> Array:
        return plain(self.memory)

    def __call__(self, points: Array, control: Array, elapsed: float) -> tuple[Array, Array]:
        """The velocity's centre and spread. An unknown control is averaged over, and widens the spread."""
        if not math.isnan(sum(control.tolist())):
            return self.trend(self.inputs(points, control, elapsed))
        usual, weights = self._guesses
        guesses = np.where(np.isnan(control), usual, control)
        inputs = np.hstack([self.inputs(points, guess, elapsed) for guess in guesses])
        centres, spreads = (part.reshape(len(part), len(guesses), -1) for part in self.trend(inputs))
        centre = weights @ centres
        return centre, np.sqrt(weights @ (spreads**2 + (centres - centre[:, None]) ** 2))

    @cached_property
    def _guesses(self) -> tuple[Array, Array]:
        """A few usual controls and their weights. Large ones are favoured, so that rare pulses are among them."""
        usual = self.usual_controls[:, self.usual_controls[0].argsort()].astype(float)
        sizes = 1 + (usual**2).mean(0)
        chosen = systematic_indices(sizes, GUESSES)
        return usual.T[chosen], 1 / sizes[chosen] / (1 / sizes[chosen]).sum()

    def residuals(self, examples: Examples, rows: Array) -> Array:
        """Held out, of the moves into `rows` (row, coordinate), in units of the local spread."""
        inputs = np.c_[examples.states[rows - 1], examples.drives(rows)].T
        centre, spread = np.empty((2, examples.space.size, len(rows)))
        for fold in np.unique(folds := examples.folds[rows]):
            held = folds == fold
            centre[:, held], spread[:, held] = self.trend.without(fold)(np.nan_to_num(inputs[:, held]))
        return np.where(np.isfinite(inputs).all(0), (examples.velocities[rows].T - centre) / spread, np.nan).T

    def coasting_error(self, examples: Examples) -> float:
        """The squared error after many steps with the true controls and no readings."""
        later, size = examples.driven_arrivals(), examples.space.size
        origins = later[:-COAST][later[COAST:] - later[:-COAST] == COAST]
        origins = origins[evenly(len(origins), 100)]
        points, rates = examples.states[origins].T.copy(), np.repeat(self.memory, size)[:, None]
        for rows in origins + np.arange(1, 1 + COAST * bool(len(origins)))[:, None]:
            velocity = self.trend(np.r_[points, examples.drives(rows).T])[0]
            points[:size] += velocity * examples.rows.elapsed[rows]
            points[size:] += rates * (np.tile(velocity, (len(self.memory), 1)) - points[size:])
        return float((examples.space.difference(points[:size].T, examples.states[origins + COAST, :size]) ** 2).sum())

    def finest_spread(self, inputs: Array) -> Array:
        """The narrowest that the noise commonly gets in each coordinate, given the others."""
        return np.asarray(self.noise.shape.detail[0] * np.quantile(self.trend(inputs)[1], 0.15, axis=1))

    def without(self, fold: int) -> "LearnedMotion":
        return replace(self, trend=self.trend.without(fold))

    @cached_property
    def tiled(self) -> Exact:
        """The trend, for many points at a time."""
        return self.trend.tiled(self.noise.shape.detail[0]) if isinstance(self.trend, Trend) else self.trend

    def inputs(self, points: Array, control: Array, elapsed: float, key: int | None = None) -> Array:
        """What the trend takes: the state and its memory, then the controls and the log of an uneven step.

        With a `key`, an unknown control is drawn.
        """
        if not (len(control) or self.is_timed):
            return points
        width, count = points.shape
        inputs = np.empty((width + len(control) + self.is_timed, count), points.dtype)
        inputs[:width], inputs[width : width + len(control)] = points, control[:, None]
        if self.is_timed:
            inputs[-1] = np.log(elapsed)
        if key is not None and math.isnan(sum(control.tolist())):
            guesses = np.random.default_rng(key).choice(self.usual_controls, count, axis=1)
            inputs[width : width + len(control)] = np.where(np.isnan(control)[:, None], guesses, control[:, None])
        return inputs


@compiled
def _moved(
    points: Array, centre: Array, spread: Array, noise: Array, rates: Array, elapsed: float, part: float
) -> Array:
    """The state and its memory after a `part` of a step, which gets that share of the noise's variance."""
    (size, count), moved, velocity = centre.shape, np.empty_like(points), np.empty(centre.shape[1])
    for i in range(size):
        for n in range(count):
            velocity[n] = centre[i, n] + spread[i, n] * noise[i, n] / math.sqrt(part)
            moved[i, n] = points[i, n] + elapsed * velocity[n]
        for k in range(len(rates)):
            row, rate = (k + 1) * size + i, 1 - (1 - rates[k]) ** part
            for n in range(count):
                moved[row, n] = points[row, n] + rate * (velocity[n] - points[row, n])
    return moved
