"""The hidden Markov chain: the exact filter for a state that takes only a few values.

A belief is one weight for each class. The sum rule multiplies it by a matrix of counted transition chances, and
Bayes' rule by each class's likelihood (Rabiner 1989). A learned sensor sees one flag for each class, so nothing depends
on how the classes are numbered. A step costs O(classes²).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.cluster.vq import vq

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief, Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.filters.points.update import DensityUpdate, Evidence
from kbfilter.filters.recursive import Latest, Reversible
from kbfilter.models.switching import ClassMoves
from kbfilter.recovery.cloud import CLASS_BLUR, Gaussians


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
