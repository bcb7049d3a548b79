"""The hidden Markov chain: the exact filter for a state that takes only a few values.

A belief is one weight for each class. The sum rule multiplies it by a matrix of counted transition chances, and
Bayes' rule by each class's likelihood (Rabiner 1989). A learned sensor sees one flag for each class, so nothing depends
on how the classes are numbered. A step costs O(classes²).
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief, Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import lift
from kbfilter.filters.points.update import DensityUpdate, Evidence
from kbfilter.filters.recursive import Latest, Reversible
from kbfilter.models.examples import Examples
from kbfilter.recovery.cloud import CLASS_BLUR, Gaussians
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


@stored("chain")
@dataclass(frozen=True)
class Chain(Reversible[Belief]):
    """Its beliefs lie on the fixed atoms of its `rule`, which are the classes as the sensor sees them."""

    classes: Array  # (class, coordinate)
    moves: ClassMoves
    rule: DensityUpdate
    heeds_extra_noise = heeds_known_states = splits_steps = True

    @property
    def cost(self) -> float:
        return 5.0

    def without(self, fold: int) -> Self:
        return replace(self, moves=self.moves.without(fold), rule=self.rule.without(fold))

    def first(self, prior: Belief | None) -> Belief:
        if prior is None:
            return self._belief(self.moves.usual)
        points = prior.as_points()
        nearest = vq(points.points.T.astype(float), self.classes)[0]
        return self._belief(np.bincount(nearest, points.weights, len(self.classes)) + RESTART * self.moves.usual)

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        return Belief(belief.points, belief.weights.dot(self.moves.matrix(control, elapsed)))

    def prepare(self, rows: Rows) -> Sequence[Evidence]:
        if rows.extra_noise is None:
            return self.rule.prepare(rows.observations)
        return self.rule.prepare_noisy(rows.observations, rows.extra_noise)

    def update(self, belief: Belief, evidence: Evidence) -> tuple[Belief, float]:
        return self.rule.apply(belief, evidence)

    def condition(self, belief: Belief, known: Array) -> Belief:
        distances = np.nansum((self.classes - known) ** 2, 1)
        return self._belief((belief.weights + 1e-30) * (distances <= distances.min() + 1e-12))

    def expect(self, belief: Belief, control: Array, rng: np.random.Generator) -> Belief:
        return self.rule.observe(belief, rng)

    def backward(self, before: Belief, predicted: Belief, later: Belief, control: Array, elapsed: float) -> Belief:
        return self._belief(before.weights * self.moves.matrix(control, elapsed).dot(later.weights / predicted.weights))

    def gather(self, beliefs: Iterable[Belief], count: int) -> Gaussians:
        weights, size = np.array([belief.weights for belief in beliefs]), self.classes.shape[1]
        blur = min([CLASS_BLUR, *(np.diff(np.unique(column)).min(initial=1) / 50 for column in self.classes.T)])
        covariances = np.tile(blur**2 * np.eye(size), (*weights.shape, 1, 1))
        return Gaussians(Mixture(weights, np.tile(self.classes, (count, 1, 1)), covariances))

    def sample_paths(self, state: Latest[Belief], rows: Rows, count: int, rng: np.random.Generator) -> Array:
        """Forward filtering, backward sampling."""
        last, origins = self._origins(state, rows)
        path = [rng.choice(len(last), count, p=last / last.sum())]
        for chances in reversed(origins):
            path.append((chances[path[-1]].cumsum(1)[:, :-1] < rng.random((count, 1))).sum(1))
        return np.asarray(self.classes[path[::-1]])

    def most_probable_path(self, state: Latest[Belief], rows: Rows) -> Array:
        """The Viterbi algorithm, run backwards."""
        last, origins = self._origins(state, rows)
        scores, links = np.log(last + 1e-300), []
        for chances in reversed(origins):
            options = scores[:, None] + np.log(chances + 1e-300)
            links.append(options.argmax(0))
            scores = options.max(0)
        path = [scores.argmax()]
        for link in reversed(links):
            path.append(link[path[-1]])
        return np.asarray(self.classes[path])

    def _origins(self, state: Latest[Belief], rows: Rows) -> tuple[Array, list[Array]]:
        """The last belief, and for each later row the chances (class, class before) given the rows before it."""
        steps, origins = list(self.steps(state, rows)), []
        for t in range(1, len(rows)):
            is_fresh, count = steps[t].is_fresh, len(self.classes)
            matrix = np.ones((count, count)) if is_fresh else self.moves.matrix(rows.controls[t], rows.elapsed[t])
            joint = matrix.T * steps[t - 1].filtered.weights
            origins.append(joint / joint.sum(1, keepdims=True))
        return steps[-1].filtered.weights, origins

    def _belief(self, weights: Array) -> Belief:
        assert self.rule.atoms is not None
        return Belief(self.rule.atoms, weights / weights.sum())
