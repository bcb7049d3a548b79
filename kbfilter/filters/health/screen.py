"""The three checks together, which turn the user's rows into the rows that the filters see."""

from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.filters.health.frozen import FrozenCheck
from kbfilter.filters.health.noisy import NoiseCheck
from kbfilter.filters.health.shifted import ShiftCheck
from kbfilter.models.examples import Examples
from kbfilter.models.sensor import useful_channels
from kbfilter.regression.ridge import equal_rows

MOST_ROWS = 50_000


class Screened(NamedTuple):
    """Rows without their frozen and shifted readings, and with the noise that the others have gained."""

    rows: Rows
    suspects: Array | None = None  # (row, channel); None if there is none
    growth: Array | None = None  # (row, channel) the factor by which the noise's variance has grown; None if by none

    def diagnostics(self) -> dict[str, Array]:
        """How many channels are suspect at each row, and the position of the first, or −1."""
        if self.suspects is None:
            counts = np.zeros(len(self.rows), int)
            return {"suspect_channels": counts, "suspect_channel": counts - 1}
        counts = self.suspects.sum(1)
        return {"suspect_channels": counts, "suspect_channel": np.where(counts, self.suspects.argmax(1), -1)}


@stored("screen-state")
@dataclass(frozen=True)
class ScreenState:
    frozen: Array
    noisy: Array
    shifted: Array | None


@stored("screen")
@dataclass(frozen=True)
class Screen:
    frozen: FrozenCheck
    noisy: NoiseCheck
    shifted: ShiftCheck | None

    @classmethod
    def fit(cls, examples: Examples) -> "Screen | None":
        """None where no channel can be judged, as in a plain series, whose readings are the truth."""
        rows, angles = examples.rows[:MOST_ROWS], examples.observation_angles
        readings, elapsed = _plain(rows)
        signals, is_exact = _explained(readings, examples)
        is_watched = np.isin(np.arange(len(angles)), useful_channels(readings.T)) & ~is_exact
        if not is_watched.any():
            return None
        # The noise of a count grows with its rate. Large whole numbers that are steadier than counts are readings.
        level, jitter = (np.ma.masked_invalid(part).mean(0).filled(0) for part in (readings, (readings - signals) ** 2))
        is_reading = is_watched & ~(examples.counts & ((level < 10) | (jitter > level / 2)))
        return cls(
            FrozenCheck.fit(readings, is_watched),
            NoiseCheck.fit(readings, elapsed, signals, angles, is_reading),
            ShiftCheck.fit(readings, signals, is_reading & ~angles),
        )

    def start(self) -> ScreenState:
        return ScreenState(self.frozen.start(), self.noisy.start(), self.shifted.start() if self.shifted else None)

    def run(self, state: ScreenState, rows: Rows) -> tuple[Screened, ScreenState]:
        readings, elapsed = _plain(rows)
        state = ScreenState(state.frozen.copy(), state.noisy.copy(), copy(state.shifted))
        is_wrong = self.frozen(state.frozen, readings, elapsed)
        extra = self.noisy(state.noisy, readings, elapsed)
        if self.shifted and state.shifted is not None:
            # Noise alone moves a running average too, and such a channel is still worth reading.
            is_wrong |= self.shifted(state.shifted, readings, elapsed) & (extra == 0) & (readings == readings)
        if not (np.count_nonzero(is_wrong) or np.count_nonzero(extra)):
            return Screened(rows), state
        suspects, extra = is_wrong | (extra > 0), extra * ~is_wrong
        rows = replace(rows, observations=np.where(is_wrong, np.nan, rows.observations))
        if not extra.any():
            return Screened(rows, suspects), state
        return Screened(replace(rows, extra_noise=extra), suspects, 1 + extra / self.noisy.usual[:, 0]), state


def _plain(rows: Rows) -> tuple[Array, Array]:
    """One type and layout, so that each loop is compiled once."""
    return np.ascontiguousarray(rows.observations, float), np.ascontiguousarray(rows.elapsed, float)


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
