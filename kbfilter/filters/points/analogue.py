"""Atoms on the training states, each followed by what followed its nearest neighbours.

This is the kernel sum rule with local, non-negative weights. It assumes nothing about the motion, and
never leaves the paths that were seen, so it suits routes that repeat and motion that branches.
Atoms that were reached by a control like the present one gain weight, which is right while the steering is as it was.
A step costs O(atoms · neighbours).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief
from kbfilter.embeddings.kernels import GaussianKernel, Kernel
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import lift
from kbfilter.models.examples import Examples
from kbfilter.recovery.cloud import CLASS_BLUR
from kbfilter.recovery.estimate import gaps_between_folds

MOST_ATOMS = 6000
CONTROL_WIDTH = 0.5
MEMORY_WEIGHT = 0.45
BLUR, NEARNESS = 0.004, 0.5  # the least standard deviation of a component: outright, and as a share of the gap
FEW_VALUES = 32
NEGLIGIBLE = 0.01  # of what a restart gives an atom


@stored("analogues")
@dataclass(frozen=True)
class Analogues:
    atoms: Array  # (coordinate, atom)
    before: Array  # (coordinate, atom), the state that led to each atom
    controls: Array  # (control, atom), the control that did
    angles: Array  # (coordinate,)
    metric: Array  # (coordinate,) what each coordinate is multiplied by when neighbours are sought
    neighbours: int
    folds: Array  # (atom,)
    hidden_fold: int = -1
    gap: float = 0.0  # the usual distance, in each coordinate, from an atom to the nearest of another fold
    extrapolates = False
    is_flexible = True

    @classmethod
    def fit(cls, examples: Examples, neighbours: int, most: int | None = None) -> "Analogues":
        examples.require_transitions(examples.arrivals)
        later, size = examples.arrivals[scattered(len(examples.arrivals), most or MOST_ATOMS)], examples.space.size
        states, controls = examples.states, examples.drives(later)
        metric = np.r_[np.ones(size), MEMORY_WEIGHT / (states[later, size:].std(0) + 1e-9)]
        atoms, before, drives = (
            np.ascontiguousarray(part.T, np.float32) for part in (states[later], states[later - 1], controls)
        )
        folds = examples.folds[later]
        gaps = gaps_between_folds(lift(atoms[:size], examples.space.angles).T, folds)
        gap = float(np.median(gaps) / np.sqrt(size))
        return cls(atoms, before, drives, examples.state_angles, metric, neighbours, folds, gap=gap)

    @cached_property
    def resolution(self) -> Resolution:
        """No finer than a new run comes to the atoms, which among many coordinates is not very near.

        On a coordinate with few values it is a chain's, so that neither wins by narrower spikes.
        """
        has_few = [len(np.unique(line)) <= FEW_VALUES for line in self.atoms]
        blur = np.where(has_few, CLASS_BLUR, max(BLUR, NEARNESS * self.gap))
        return Resolution(blur, 3 * blur, 1.0, 384)

    @property
    def cost(self) -> float:
        return 15 + len(self.folds) * (self.neighbours + 5) / 2000

    @property
    def assumes_steering(self) -> bool:
        return bool(len(self.controls))

    @cached_property
    def kernel(self) -> Kernel:
        """As wide as the neighbourhood that an atom hands its weight to, were the atoms spread along a path."""
        return GaussianKernel(max(BLUR, self.neighbours / self.atoms.shape[1]))

    def start(self, prior: Belief | None = None) -> Belief:
        weights = self._usual if prior is None else onto_nearest(prior, self.atoms, self.angles)
        return Belief(self.atoms, weights, self.kernel)

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        staying, weights = self._staying(control, elapsed), self._restarts.copy()
        _hand_on(belief.weights, *self._moves, staying, weights)
        if len(self.controls):
            drive = np.array([*control.tolist(), math.log(elapsed)], np.float32)
            nearness = _nearness(self.controls, drive)
            weights *= nearness ** (2 - 2 * staying) if staying else nearness * nearness
            weights /= weights.sum()
        return Belief(self.atoms, weights, self.kernel)

    def backward(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        staying, expected = self._staying(control, elapsed), self._restarts.copy()
        _hand_on(before.weights, *self._moves, staying, expected)
        ratio = later / (expected + 1e-30)
        handed = (1 - staying) * (self._matrix @ ratio.T).T + staying * ratio
        return np.asarray(before.weights * (handed + (ratio @ self._restarts)[..., None]))

    def _staying(self, control: Array, elapsed: float) -> float:
        """The chance that part of a step has not yet led to the next atom, where training had only whole steps."""
        return max(1 - float(elapsed), 0) if len(self.controls) == len(control) else 0.0

    def without(self, fold: int) -> "Analogues":
        return replace(self, hidden_fold=fold)

    @cached_property
    def _moves(self) -> tuple[Array, Array]:
        """Each atom's successors (atom, neighbour), and their chances."""
        allowed = np.flatnonzero(self.folds != self.hidden_fold)
        neighbours = min(self.neighbours, len(allowed))
        metric = np.r_[self.metric, self.metric[self.angles]]
        tree = KDTree(lift(self.before[:, allowed], self.angles).T * metric)
        distances, found = tree.query(lift(self.atoms, self.angles).T * metric, np.arange(1, neighbours + 1))
        chances = np.exp(-3 * distances / (distances[:, -1:] + 1e-9))
        chances *= (1 - RESTART) / chances.sum(1, keepdims=True)
        return allowed[found].astype(np.uint32), chances.astype(np.float32)

    @cached_property
    def _matrix(self) -> csr_array:
        """The chance of each move (from, to)."""
        successors, chances = self._moves
        starts = np.arange(0, chances.size + 1, chances.shape[1])
        return csr_array((chances.ravel(), successors.ravel(), starts), shape=(len(chances),) * 2)

    @cached_property
    def _restarts(self) -> Array:
        return RESTART * self._usual

    @cached_property
    def _usual(self) -> Array:
        allowed = self.folds != self.hidden_fold
        return np.asarray(allowed / allowed.sum(), np.float32)


@compiled
def _hand_on(weights: Array, successors: Array, chances: Array, staying: float, received: Array) -> None:
    """Add to `received`. Most atoms hold far less than a restart gives each, and are passed over."""
    least = NEGLIGIBLE * RESTART / len(weights)
    for atom in range(len(weights)):
        if weights[atom] > least:
            received[atom] += staying * weights[atom]
            leaving = np.float32((1 - staying) * weights[atom])
            for k in range(successors.shape[1]):
                received[successors[atom, k]] += leaving * chances[atom, k]


@compiled
def _nearness(controls: Array, drive: Array) -> Array:
    """(atom,) a Cauchy kernel between each atom's control and this one. An unknown control fits all."""
    totals, sharpness = np.ones(controls.shape[1], np.float32), np.float32(1 / CONTROL_WIDTH)
    for i in range(len(controls)):
        for atom in range(len(totals)):
            gap = (controls[i, atom] - drive[i]) * sharpness
            totals[atom] += gap * gap if gap == gap else np.float32(0)
    for atom in range(len(totals)):
        totals[atom] = np.float32(1) / totals[atom]
    return totals


def onto_nearest(prior: Belief, atoms: Array, angles: Array) -> Array:
    """Weights on `atoms` that stand for `prior`, each of whose points is shared among a few near atoms."""
    size, count = len(prior.points), atoms.shape[1]
    tree = KDTree(lift(atoms[:size], angles[:size]).T)
    nearest = tree.query(lift(prior.points, angles[:size]).T, np.arange(1, min(4, count) + 1))[1]
    weights = np.bincount(nearest.ravel(), np.repeat(prior.weights, nearest.shape[1]), count)
    return np.asarray(weights / weights.sum(), np.float32)
