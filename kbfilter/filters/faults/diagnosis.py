"""From the probabilities of all the faults to two views of the rows: one believes the readings, and one doubts them."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, forward_filled
from kbfilter.core.compiled import plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.filters.faults import oversampled
from kbfilter.filters.faults.noisy import NoiseModel
from kbfilter.filters.faults.offsets import Estimated
from kbfilter.filters.faults.shifted import ShiftModel
from kbfilter.filters.faults.stuck import StuckModel
from kbfilter.models.examples import Examples
from kbfilter.models.sensor import twin_channels, useful_channels
from kbfilter.regression.ridge import equal_rows

MOST_ROWS = 50_000
NEGLIGIBLE = 0.05  # an explanation that is less probable is pruned, as it would hardly show in a 90% interval


@dataclass(frozen=True)
class View:
    """The rows under one explanation: without its useless readings, and with the noise that the others have gained.

    Each array is (row, channel), or None where there is nothing of the kind.
    """

    rows: Rows
    offsets: Array | None = None
    suspects: Array | None = None  # the channels that it takes as stuck, noisy or shifted
    growth: Array | None = None  # the factor by which a reading's noise variance has grown

    def __getitem__(self, steps: slice | Array) -> "View":
        parts = (None if part is None else part[steps] for part in (self.offsets, self.suspects, self.growth))
        return View(self.rows[steps], *parts)

    @cached_property
    def corrected(self) -> Rows:
        """Less the offsets, for a filter that has a model of the sensor. Another's hidden errors take them up."""
        if self.offsets is None:
            return self.rows
        return replace(self.rows, observations=self.rows.observations - self.offsets)


class Diagnosis(NamedTuple):
    believing: View  # discounts only the faults that are as good as certain
    doubting: View  # discounts every fault that is not negligible
    chances: Array | None = None  # (row, channel) of the faults that the two differ on; None if there is none


@stored("fault-state")
@dataclass(frozen=True)
class FaultState:
    stuck: Array
    noisy: Array
    shifted: Array | None
    oversampled: Array

    @property
    def last_readings(self) -> Array:
        return self.stuck[:, 0]


@stored("fault-model")
@dataclass(frozen=True)
class FaultModel:
    stuck: StuckModel
    noisy: NoiseModel
    shifted: ShiftModel | None
    noises: Array  # (channel,) the variance of a sound reading's error, or 0 where it is not known
    twins: tuple[Array, ...] = ()  # groups of channels that were equal in training

    @classmethod
    def fit(cls, examples: Examples) -> "FaultModel":
        rows, angles = examples.rows[:MOST_ROWS], examples.observation_angles
        readings, elapsed = plain(rows.observations), plain(rows.elapsed)
        signals, is_exact = _explained(readings, examples)
        twins = twin_channels(readings.T)
        is_useful = np.isin(np.arange(len(angles)), useful_channels(readings.T)) & ~is_exact
        is_watched = is_useful.copy()
        for group in twins:
            is_watched[group] = is_useful[group[0]]
        # The noise of a count grows with its rate. Large whole numbers that are steadier than counts are readings.
        level, jitter = (np.ma.masked_invalid(part).mean(0).filled(0) for part in (readings, (readings - signals) ** 2))
        is_reading = is_watched & ~(examples.counts & ((level < 10) | (jitter > level / 2)))
        noisy = NoiseModel.fit(readings, elapsed, signals, angles, is_reading)
        return cls(
            StuckModel.fit(readings, is_watched),
            noisy,
            ShiftModel.fit(readings, signals, is_reading & is_useful & ~angles),
            np.minimum(jitter, noisy.white) * (noisy.gaps > 0),
            twins,
        )

    def start(self) -> FaultState:
        shifted = self.shifted.start() if self.shifted else None
        return FaultState(
            self.stuck.start(), self.noisy.start(), shifted, np.zeros((len(self.noises), oversampled.WIDTH))
        )

    def jumps(self, state: FaultState, rows: Rows) -> tuple[Array, Array]:
        """Each reading's step from the row before (row, channel), and their usual size (channel,); NaN if unknown."""
        before = forward_filled(np.r_[state.last_readings[None], rows.observations[:-1]])
        usual = np.where(self.noisy.gaps > 0, np.sqrt(self.noisy.covariances[:, 0, 0]), np.nan)
        return rows.observations - before, usual

    def run(self, state: FaultState, rows: Rows, offsets: Estimated | None = None) -> tuple[Diagnosis, FaultState]:
        readings, elapsed = plain(rows.observations), plain(rows.elapsed)
        state = FaultState(state.stuck.copy(), state.noisy.copy(), copy(state.shifted), state.oversampled.copy())
        useless = self.stuck(state.stuck, readings, elapsed)
        noisy, variances = self.noisy(state.noisy, readings, elapsed)
        if self.shifted and state.shifted is not None:
            corrected = readings - offsets.sizes * offsets.chances.round() if offsets else readings
            corrected = np.where(useless > NEGLIGIBLE, np.nan, corrected)  # one that may be stuck accuses no other
            # Noise alone moves a running average too, and such a channel is still worth reading.
            useless += (1 - useless) * (1 - noisy) * self.shifted(state.shifted, corrected, elapsed)
        shared = None
        if rows.is_split:
            shared = np.zeros(readings.shape)
            oversampled.follow_oversampling(readings, elapsed, self.noises, state.oversampled, shared)

        chances = np.array([useless, noisy, offsets.chances if offsets else np.zeros(readings.shape)])
        if chances.max(initial=0) <= NEGLIGIBLE:
            view = self._view(rows, shared)
            return Diagnosis(view, view), state

        def discounting(is_faulty: Array) -> View:
            is_useless, is_noisy, has_offset = is_faulty
            left = replace(rows, observations=np.where(is_useless, np.nan, readings))
            extra = variances * is_noisy + (0 if shared is None else shared)
            sizes = offsets.sizes * has_offset if offsets else None
            return replace(self._view(left, extra * ~is_useless), offsets=sizes, suspects=is_useless | is_noisy)

        is_certain, is_possible = chances > 1 - NEGLIGIBLE, chances > NEGLIGIBLE
        disputed = (chances * (is_possible & ~is_certain)).max(0)
        return Diagnosis(discounting(is_certain), discounting(is_possible), disputed if disputed.any() else None), state

    def _view(self, rows: Rows, extra_noise: Array | None) -> View:
        """A twin stands in for a reading that is missing."""
        if self.twins:
            rows = replace(rows, observations=rows.observations.copy())
        for group in self.twins:
            copies = rows.observations[:, group]
            first = np.take_along_axis(copies, np.isfinite(copies).argmax(1, keepdims=True), 1)
            rows.observations[:, group] = np.where(np.isnan(copies), first, copies)
        if extra_noise is None or not extra_noise.any():
            return View(rows)
        return View(replace(rows, extra_noise=extra_noise), growth=1 + extra_noise / self.noisy.white)


def _explained(readings: Array, examples: Examples) -> tuple[Array, Array]:
    """A linear fit (row, channel) to the states and controls, and which channels it leaves no error in."""
    states, controls = examples.states[: len(readings)], examples.rows.controls[: len(readings)]
    inputs = np.c_[np.ones(len(states)), states, lift(states.T, examples.state_angles).T, np.nan_to_num(controls)]
    signals, is_exact = np.full(readings.shape, np.nan), np.zeros(readings.shape[1], bool)
    usable = np.isfinite(readings.T) & np.isfinite(inputs).all(1)
    for channels in equal_rows(usable):
        if (rows := usable[channels[0]]).any():
            targets = readings[np.ix_(rows, channels)]
            signals[:, channels] = inputs @ np.linalg.lstsq(inputs[rows], targets, rcond=1e-8)[0]
            is_exact[channels] = abs(signals[np.ix_(rows, channels)] - targets).max(0) < 1e-5
    return signals, is_exact
