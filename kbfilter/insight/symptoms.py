"""How a stretch of readings can differ from the training rows, with no truth to compare with.

Each symptom is a number for every row and channel, averaged over a window. What is usual for it is read off the
training rows, with every regression held out, so it allows for errors that last and for runs that differ.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array, blocks
from kbfilter.embeddings.space import lift
from kbfilter.insight.relations import MOST_FEATURES, Relations

WILD = 30.0  # standard deviations, at which a reading is capped
CROWDING, FEW_COLUMNS = 0.2, 4  # among more columns, one is likelier to stray by chance, so the limits grow
ENOUGH_WINDOWS = 12  # a channel that training read in fewer gets wider limits
SLIGHT = 0.1  # a change this small, in typical changes, counts for little
RARE = 0.02  # the share of the training windows that is left out at each end
CHANCE = 2.0  # standard errors that the averages of independent rows reach
CHANCE_MARGIN, MARGIN = 2.0, 4.0  # see `Limits.of`


class Symptom(NamedTuple):
    low: str  # what it means when it is too low; empty if that is no fault
    high: str
    least: float  # the nearest that its limit may be to its usual value
    margin: float = MARGIN


SYMPTOMS = (
    Symptom("reads lower than the others call for", "reads higher than the others call for", 0.1),
    Symptom("", "strays from what the others call for", 0.2),
    Symptom("no longer moves with the others", "", 0.15, margin=2.5),  # it is bounded, so it has no long tail
    Symptom("is below its training range", "is above its training range", 0.1),
    Symptom("is smoother than in training, or stuck", "is rougher than in training", 0.2),
    Symptom("", "has a sign that it never had in training", 0.4),
    Symptom("", "is missing more than in training", 0.5, margin=CHANCE_MARGIN),
)


class Readings(NamedTuple):
    """Standardised columns, with each angle as a cosine and a sine."""

    values: Array  # (row, column), with the last reading held through a gap
    changes: Array  # (row, column) since the row before
    ages: Array  # (row, column) rows since the last reading
    starts: Array  # the first row of each run

    @classmethod
    def of(cls, standard: Array, elapsed: Array) -> "Readings":
        is_start = np.isinf(elapsed) | (np.arange(len(elapsed)) == 0)
        runs = is_start.cumsum()
        table = pd.DataFrame(standard.clip(-WILD, WILD))
        values = table.groupby(runs).ffill().groupby(runs).bfill().fillna(0.0).to_numpy()
        changes = np.where(is_start[:, None], 0, np.diff(values, axis=0, prepend=values[:1]))
        rows = np.arange(len(values))[:, None]
        starts = np.flatnonzero(is_start)
        last_read = np.where(np.isnan(standard), starts[runs - 1, None] - 1, rows)
        return cls(values, changes, rows - np.maximum.accumulate(last_read), starts)


@dataclass(frozen=True)
class Yardstick:
    """All that turns rows into symptoms, and the symptoms of the training rows."""

    angles: Array  # (channel,)
    centre: Array  # (column,)
    scale: Array  # (column,)
    zeros: Array  # (column,) the user's 0, once standardised
    signs: Array  # (column,) 1 if training was never below it, −1 if never above, and otherwise 0
    step: Array  # (column,) the typical size of a change
    error: Array  # (column,) the typical size of a held-out error
    patience: Array  # (column,) the longest gap that was common
    levels: Relations
    changes: Relations

    @classmethod
    def fit(cls, cells: Array, angles: Array, zeros: Array, elapsed: Array, folds: Array) -> tuple["Yardstick", Array]:
        """From training `cells` (row, channel), in which the user's 0 is at `zeros` (channel,).

        Also returns their held-out symptoms (symptom, row, column).
        """
        lifted = np.ma.masked_invalid(lift(cells.T.astype(float), angles).T)
        centre = lifted.mean(0).filled(0.0)
        deviations = lifted.std(0).filled(0.0)
        scale = np.where(deviations > 1e-6, deviations, 1.0)
        readings = Readings.of(((lifted - centre) / scale).filled(np.nan), elapsed)
        step = np.maximum(abs(readings.changes).mean(0), 1e-4)
        patience = 2 * np.quantile(readings.ages, 0.99, axis=0) + 3
        channels = channels_of(angles)
        levels, expected = Relations.fit(readings.values, readings.starts, folds, channels)
        changes, expected_changes = Relations.fit(_tamed(readings.changes / step), readings.starts, folds, channels)
        error = np.maximum(abs(readings.values - expected).mean(0), 1e-3)
        zeros = (zeros[channels] - centre) / scale
        above, below = (
            (side * (lifted - centre) / scale > side * zeros + 1e-3).filled(False).any(0) for side in (1, -1)
        )
        signs = (above.astype(int) - below) * ~angles[channels]
        yardstick = cls(angles, centre, scale, zeros, signs, step, error, patience, levels, changes)
        return yardstick, yardstick._symptoms(readings, expected, expected_changes)

    def __call__(self, cells: Array, elapsed: Array) -> Array:
        """The symptoms (symptom, row, column) of `cells` (row, channel); NaN where a row cannot show one."""
        parts = blocks(len(cells), MOST_FEATURES + cells.shape[1], cells=10_000_000)
        return np.concatenate([self._of_part(cells[part], elapsed[part]) for part in parts], 1)

    def _of_part(self, cells: Array, elapsed: Array) -> Array:
        readings = Readings.of((lift(cells.T.astype(float), self.angles).T - self.centre) / self.scale, elapsed)
        expected = self.levels(readings.values, readings.starts)
        expected_changes = self.changes(_tamed(readings.changes / self.step), readings.starts)
        return self._symptoms(readings, expected, expected_changes)

    def _symptoms(self, readings: Readings, expected: Array, expected_changes: Array) -> Array:
        """In the order of `SYMPTOMS`. Logs keep a few wild rows from deciding a window."""
        is_read = readings.ages == 0
        # While one channel is out for long, its held value would mislead the regressions of the others.
        is_comparable = is_read & (readings.ages <= self.patience).all(1, keepdims=True)
        errors = (readings.values - expected) / self.error
        changes = _tamed(readings.changes / self.step)
        agreement = 2 * changes * expected_changes / (changes**2 + expected_changes**2 + SLIGHT**2)
        symptoms = [
            np.where(is_comparable, np.arcsinh(errors), np.nan),
            np.where(is_comparable, np.log(1 + abs(errors)), np.nan),
            np.where(is_comparable, agreement, np.nan),
            np.where(is_read, readings.values, np.nan),
            np.where(is_read, np.log(2 * SLIGHT + abs(readings.changes / self.step)), np.nan),
            np.where(is_read, self.signs * (readings.values - self.zeros) < -1e-3, np.nan),
            ~is_read,
        ]
        return np.array(symptoms, np.float32)


def channels_of(angles: Array) -> Array:
    """(column,) the channel that each column comes from."""
    return np.concatenate([np.arange(len(angles)), np.flatnonzero(angles)])


def _tamed(changes: Array) -> Array:
    return np.asarray(np.arcsinh(changes))


def window_means(symptoms: Array, window: int) -> Array:
    """(symptom, row, column) over the `window` known values around each row, or all if there are fewer.

    So a channel that is read only now and then has longer windows. It is NaN where none is known.
    """
    means = np.full(symptoms.shape, np.nan, np.float32)
    for kind, column in np.argwhere(np.isfinite(symptoms).any(1)):
        is_known = np.isfinite(symptoms[kind, :, column])
        values = symptoms[kind, is_known, column]
        length = min(window, len(values))
        sums = np.r_[0, values.cumsum(dtype=float)]
        firsts = (is_known.cumsum() - 1 - length // 2).clip(0, len(values) - length)
        means[kind, :, column] = (sums[firsts + length] - sums[firsts]) / length
    return means


class Limits(NamedTuple):
    """Of the windows' averages, each (symptom, 1, column). A column that training never showed has NaN."""

    usual: Array
    below: Array  # how far below the usual one may be
    above: Array

    @classmethod
    def of(cls, training: Array, window: int) -> "Limits":
        """From the symptoms (symptom, row, column) of the training rows.

        Of the distance that the training windows stray, the part that chance explains gets a small margin. The rest
        is how much one spell of work differs from another. Training shows few of those, so it gets a large one.
        """
        means = window_means(training, window)[:, :: max(window // 8, 1)]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of columns that are all NaN
            lowest, usual, highest = np.nanquantile(means, [RARE, 0.5, 1 - RARE], axis=1, keepdims=True)
        known = np.ma.masked_invalid(training)
        chance = CHANCE * known.std(1, keepdims=True).filled(np.nan) / np.sqrt(window)
        scarcity = np.sqrt(np.maximum(ENOUGH_WINDOWS * window / known.count(1, keepdims=True).clip(1), 1))
        crowding = 1 + CROWDING * np.log(max(training.shape[2] / FEW_COLUMNS, 1))
        margins = np.reshape([symptom.margin for symptom in SYMPTOMS], (-1, 1, 1))

        def reach(furthest: Array, meanings: list[str]) -> Array:
            least = np.where([bool(text) for text in meanings], [symptom.least for symptom in SYMPTOMS], np.inf)
            found = CHANCE_MARGIN * chance + margins * np.maximum(furthest - chance, 0)
            return np.asarray(np.maximum(crowding * scarcity * found, least[:, None, None]))

        below = reach(usual - lowest, [symptom.low for symptom in SYMPTOMS])
        above = reach(highest - usual, [symptom.high for symptom in SYMPTOMS])
        return cls(usual, below, above)

    def distances(self, symptoms: Array, window: int) -> Array:
        """Of a run's windows (symptom, row, column): signed, and in units of the limit on that side.

        A mean of n values, fewer than a window, has its distance shrunk by √(n / window).
        """
        gaps = window_means(symptoms, window) - self.usual
        gaps *= np.sqrt(np.minimum(np.isfinite(symptoms).sum(1, keepdims=True) / window, 1))
        return np.asarray(np.nan_to_num(gaps / np.where(gaps < 0, self.below, self.above)))
