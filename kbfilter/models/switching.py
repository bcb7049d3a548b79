"""How discrete states move: by counted chances, in which the classes' numbers play no part."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from kbfilter.core.arrays import GOLDEN, Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART
from kbfilter.embeddings.space import lift
from kbfilter.models.examples import Examples
from kbfilter.regression.ridge import FOLDS

UNSEEN_MOVES = 0.5  # imagined moves out of each class, spread over all classes
BORROWED_MOVES = 3.0  # moves that each setting of the controls borrows from all the others


@stored("class-moves")
@dataclass(frozen=True)
class ClassMoves:
    """How often each class followed each, for a few typical settings of the controls."""

    counts: Array  # (fold, setting, from, to)
    settings: Array  # (setting, control), with angles lifted
    control_angles: Array

    @classmethod
    def count(cls, examples: Examples, labels: Array, most_settings: int) -> "ClassMoves":
        """`labels` (row,) numbers each example's class."""
        later = examples.arrivals if most_settings == 1 else examples.driven_arrivals()
        angles = np.resize(examples.control_angles, examples.rows.controls.shape[1])
        settings, cells = np.zeros((1, 0)), np.zeros(len(later), int)
        if most_settings > 1:
            controls = lift(examples.rows.controls[later].T, angles).T
            if len(settings := np.unique(controls, axis=0)) > most_settings:
                with warnings.catch_warnings(action="ignore"):  # of empty clusters
                    settings = kmeans2(controls, most_settings, minit="++", rng=0)[0]
            cells = vq(controls, settings)[0]
        counts = np.zeros((FOLDS, len(settings), labels.max() + 1, labels.max() + 1))
        np.add.at(counts, (examples.folds[later], cells, labels[later - 1], labels[later]), 1)
        return cls(counts, settings, angles)

    def without(self, fold: int) -> "ClassMoves":
        return replace(self, counts=self.counts * (np.arange(FOLDS) != fold)[:, None, None, None])

    def matrix(self, control: Array, elapsed: float) -> Array:
        """The chance of each move (from, to). Part of a step gets its share of the chance to move."""
        chances = self._chances[-1]
        if self.settings.size and not math.isnan(control.sum()):
            gaps = self.settings - lift(control[:, None], self.control_angles).T
            chances = self._chances[(gaps * gaps).sum(1).argmin()]
        if elapsed == 1:
            return np.asarray(chances)
        steps, stay = math.ceil(elapsed), np.eye(len(chances))
        return np.linalg.matrix_power(stay + elapsed / steps * (chances - stay), steps)

    @cached_property
    def usual(self) -> Array:
        """Each class's share of the rows."""
        visits = self.counts.sum((0, 1, 2)) + 1
        return np.asarray(visits / visits.sum())

    @cached_property
    def _chances(self) -> Array:
        """For each setting, and last for an unknown one."""
        counts = self.counts.sum(0)
        overall = counts.sum(0) + UNSEEN_MOVES / counts.shape[1]
        overall /= overall.sum(1, keepdims=True)
        chances = np.r_[counts + BORROWED_MOVES * overall, overall[None]]
        return np.asarray((1 - RESTART) * chances / chances.sum(2, keepdims=True) + RESTART * self.usual)


@stored("switches")
@dataclass(frozen=True)
class Switches:
    """The moves of the discrete coordinates of a state that has continuous ones too, for point atoms."""

    coordinates: Array
    classes: Array  # (class, discrete coordinate)
    moves: ClassMoves

    @classmethod
    def count(cls, examples: Examples, most_settings: int) -> "Switches":
        coordinates = np.flatnonzero(examples.space.is_discrete)
        classes, labels = labelled(examples, coordinates)
        return cls(coordinates, classes, ClassMoves.count(examples, labels, most_settings))

    def without(self, fold: int) -> "Switches":
        return replace(self, moves=self.moves.without(fold))

    def draw(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        """The next classes (discrete coordinate, atom) of `points`, and their importance weights.

        They are drawn by the root of their chances, so that some atoms try each rare move.
        """
        chances = self.moves.matrix(control, elapsed)
        proposal = np.sqrt(chances) / np.sqrt(chances).sum(1, keepdims=True)
        before = vq(points[self.coordinates].T.astype(float), self.classes, check_finite=False)[0]
        levels = (key % 0x10000 / 0x10000 + GOLDEN * np.arange(len(before))) % 1
        after = (levels[:, None] > proposal.cumsum(1)[before, :-1]).sum(1)
        return self.classes[after].T, (chances / proposal)[before, after]


def labelled(examples: Examples, coordinates: Array) -> tuple[Array, Array]:
    """The distinct values of some `coordinates` in the order that they first come, and each row's place, or −1."""
    known, labels = examples.known, np.full(len(examples.states), -1)
    classes, firsts, places = np.unique(examples.states[np.ix_(known, coordinates)], True, True, axis=0)
    labels[known] = firsts.argsort().argsort()[places.ravel()]
    return classes[firsts.argsort()], labels
