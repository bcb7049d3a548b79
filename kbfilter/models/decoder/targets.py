"""What the learners regress on, and what their outputs say about the state."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift, wrap_where
from kbfilter.regression.processes import Moments

FEW_VALUES, MOST_CLASSES = 6, 24
FLOORS, POWERS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3), (0.8, 1.0, 1.3, 1.7, 2.2, 3.0)
SAME_CLASS = 1e-6
LEAST_VARIANCE = 1e-10


@stored("decoder-targets")
@dataclass(frozen=True)
class Targets:
    """The *outputs* are each continuous coordinate (an angle as its cosine and sine), then a flag for each class.

    A class is a combination of values of the coordinates that take only a few. An *estimate* has the continuous
    coordinates themselves, then a vote from about 0 to 1 for each class, if there is more than one.
    """

    is_continuous: Array  # (coordinate,)
    angles: Array  # (continuous coordinate,)
    classes: Array  # (class, coordinate), 0 in the continuous ones; there is a single class if all are continuous
    floor: float = 1.0  # the chance of a class goes as (vote + floor)^power
    power: float = 1.0

    @classmethod
    def fit(cls, states: Array, angles: Array, is_discrete: Array) -> "Targets":
        is_few = np.array([len(np.unique(column)) <= FEW_VALUES for column in states.T])
        is_few &= len(np.unique(states * is_few, axis=0)) <= MOST_CLASSES
        is_few |= is_discrete
        return cls(~is_few, angles[~is_few], np.unique(states * is_few, axis=0))

    @property
    def size(self) -> int:
        """How many coordinates are continuous."""
        return len(self.angles)

    @property
    def votes(self) -> int:
        return len(self.classes) * (len(self.classes) > 1 or not self.size)

    def encode(self, states: Array) -> Array:
        """The outputs (row, output) that stand for `states` (row, coordinate)."""
        flags = self.allowed(states)[:, : self.votes]
        return np.hstack([lift(states[:, self.is_continuous].T, self.angles).T, 2 * flags - 2 / len(self.classes)])

    def decode(self, outputs: Array) -> Array:
        """The estimates (..., entry) that `outputs` (..., output) stand for."""
        end = self.size + int(self.angles.sum())
        values = outputs[..., : self.size].astype(float)
        if end > self.size:
            values[..., self.angles] = np.arctan2(outputs[..., self.size : end], values[..., self.angles])
        return np.concatenate([values, outputs[..., end:] / 2 + 1 / len(self.classes)], -1) if self.votes else values

    def errors(self, states: Array, estimates: Array) -> Array:
        """(row, entry) the truth less the estimate; NaN where `states` leave it open."""
        allowed = self.allowed(states)
        flags = np.where(allowed.sum(1, keepdims=True) == 1, allowed, np.nan)[:, : self.votes]
        return self.difference(np.c_[states[:, self.is_continuous], flags], estimates)

    def moments(self, states: Array, weights: Array) -> Moments:
        """Of the true entries, over `states` (atom, coordinate) with `weights`. Each takes its nearest class."""
        nearest = (((states[:, None] - self.classes) * ~self.is_continuous) ** 2).sum(2).argmin(1)
        entries = np.c_[states[:, self.is_continuous], np.eye(len(self.classes))[nearest, : self.votes]]
        mean = np.where(self.entry_angles, np.angle(weights @ np.exp(1j * entries)), weights @ entries)
        gaps = self.difference(entries, mean)
        return Moments(mean, (gaps.T * weights) @ gaps + LEAST_VARIANCE * np.eye(len(mean)))

    def difference(self, a: Array, b: Array) -> Array:
        """Of two estimates, the short way round."""
        return wrap_where(self.entry_angles, a - b) if self.angles.any() else a - b

    def allowed(self, states: Array) -> Array:
        """(row, class) whether it agrees with all that is not NaN in `states`."""
        gaps = abs(states[:, None] - self.classes) * ~self.is_continuous
        return np.asarray(~(gaps > SAME_CLASS).any(2))

    def chances(self, estimates: Array) -> Array:
        """(row, class)."""
        if not self.votes:
            return np.ones((len(estimates), 1))
        odds = (estimates[:, self.size :].clip(0, 1) + self.floor) ** self.power
        return np.asarray(odds / odds.sum(1, keepdims=True))

    def calibrated(self, states: Array, estimates: Array) -> "Targets":
        """With the floor and power of the best log score, as if one more row in 500 had been of any class."""
        counts = self.allowed(states) + 0.002 / len(self.classes)
        options = [replace(self, floor=floor, power=power) for floor in FLOORS for power in POWERS]
        return max(options, key=lambda option: (counts * np.log(option.chances(estimates))).sum())

    @cached_property
    def entry_angles(self) -> Array:
        return np.asarray(np.r_[self.angles, np.zeros(self.votes, bool)])
