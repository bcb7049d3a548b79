"""Atoms on the training states, each followed by what followed its nearest neighbours.

This is the kernel sum rule with local, non-negative weights. It assumes nothing about the motion, and
never leaves the paths that were seen, so it suits routes that repeat and motion that branches.
A step costs O(atoms · neighbours).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief
from kbfilter.embeddings.kernels import GaussianKernel, Kernel
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import lift
from kbfilter.filters.chain import CLASS_BLUR
from kbfilter.models.examples import Examples

MOST_ATOMS = 6000
CONTROL_WIDTH = 0.5
MEMORY_WEIGHT = 0.45
BLUR = 0.004
FEW_VALUES = 32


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
        return cls(atoms, before, drives, examples.state_angles, metric, neighbours, examples.folds[later])

    @cached_property
    def resolution(self) -> Resolution:
        """On a coordinate with few values it is a chain's, so that neither wins by narrower spikes."""
        blur = np.array([CLASS_BLUR if len(np.unique(line)) <= FEW_VALUES else BLUR for line in self.atoms])
        return Resolution(blur, 3 * blur, 1.0, 384)

    @property
    def cost(self) -> float:
        return 15 + len(self.folds) * (self.neighbours + 15) / 1500

    @cached_property
    def kernel(self) -> Kernel:
        """As wide as the neighbourhood that an atom hands its weight to, were the atoms spread along a path."""
        return GaussianKernel(max(BLUR, self.neighbours / self.atoms.shape[1]))

    def start(self, prior: Belief | None = None) -> Belief:
        weights = self._usual if prior is None else onto_nearest(prior, self.atoms, self.angles)
        return Belief(self.atoms, weights, self.kernel)

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        weights = self.matrix @ belief.weights
        if staying := self._staying(control, elapsed):
            weights += staying * (belief.weights - weights)
        weights += RESTART * self._usual
        if len(self.controls):
            drive = np.append(control, np.log(elapsed))[: len(self.controls), None].astype(np.float32)
            gaps = np.fmax(abs(self.controls - drive), 0) / CONTROL_WIDTH  # an unknown control fits all
            weights *= 1 / (1 + (gaps * gaps).sum(0)) ** (2 - 2 * staying)
            weights /= weights.sum()
        return Belief(self.atoms, weights, self.kernel)

    def backward(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        restarts = RESTART * self._usual
        staying = self._staying(control, elapsed)
        ratio = later / ((1 - staying) * (self.matrix @ before.weights) + staying * before.weights + restarts + 1e-30)
        handed = (1 - staying) * (self._reversed @ ratio.T).T + staying * ratio
        return np.asarray(before.weights * (handed + (ratio @ restarts)[..., None]))

    def _staying(self, control: Array, elapsed: float) -> float:
        """The chance that part of a step has not yet led to the next atom, where training had only whole steps."""
        return max(1 - float(elapsed), 0) if len(self.controls) == len(control) else 0.0

    def without(self, fold: int) -> "Analogues":
        return replace(self, hidden_fold=fold)

    @cached_property
    def matrix(self) -> csr_array:
        """The chance of each move (to, from)."""
        allowed, count = np.flatnonzero(self.folds != self.hidden_fold), len(self.folds)
        neighbours = min(self.neighbours, len(allowed))
        metric = np.r_[self.metric, self.metric[self.angles]]
        tree = KDTree(lift(self.before[:, allowed], self.angles).T * metric)
        distances, found = tree.query(lift(self.atoms, self.angles).T * metric, np.arange(1, neighbours + 1))
        chances = np.exp(-3 * distances / (distances[:, -1:] + 1e-9))
        chances *= (1 - RESTART) / chances.sum(1, keepdims=True)
        sources = np.repeat(np.arange(count), neighbours)
        return csr_array((chances.ravel().astype(np.float32), (allowed[found.ravel()], sources)), shape=(count, count))

    @cached_property
    def _reversed(self) -> csr_array:
        return self.matrix.T.tocsr()

    @cached_property
    def _usual(self) -> Array:
        allowed = self.folds != self.hidden_fold
        return np.asarray(allowed / allowed.sum(), np.float32)


def onto_nearest(prior: Belief, atoms: Array, angles: Array) -> Array:
    """Weights on `atoms` that stand for `prior`, each of whose points is shared among a few near atoms."""
    size, count = len(prior.points), atoms.shape[1]
    tree = KDTree(lift(atoms[:size], angles[:size]).T)
    nearest = tree.query(lift(prior.points, angles[:size]).T, np.arange(1, min(4, count) + 1))[1]
    weights = np.bincount(nearest.ravel(), np.repeat(prior.weights, nearest.shape[1]), count)
    return np.asarray(weights / weights.sum(), np.float32)
