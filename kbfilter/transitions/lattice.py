"""Fixed atoms on a lattice: in one or two dimensions, a prediction is one matrix product."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.ndimage import binary_dilation, binary_fill_holes

from kbfilter.core.arrays import Array
from kbfilter.core.belief import RESTART, Belief, Grain
from kbfilter.learning.motion import LearnedMotion
from kbfilter.transitions.moving import MovingAtoms

MOST_ATOMS = 900
MOST_LEAK = 0.02


@dataclass(frozen=True)
class Lattice:
    """The lattice covers the training states and a margin. A belief that heads beyond it is handed to
    moving atoms, and comes back when it returns."""

    motion: LearnedMotion
    beyond: MovingAtoms
    origin: Array  # (coordinate,)
    spacing: Array  # (coordinate,)
    cells: Array  # the atom at each lattice position, or −1
    atoms: Array  # (coordinate, atom)

    @classmethod
    def covering(cls, motion: LearnedMotion, beyond: MovingAtoms, spacing: Array) -> "Lattice | None":
        """None where the lattice would need too many atoms to be the faster choice."""
        states = beyond.usual_states.T
        margin = int(np.ceil((1.5 * motion.step_spread / spacing).max()))
        origin = states.min(0) - margin * spacing
        shape = np.rint((states.max(0) - origin) / spacing).astype(int) + margin + 1
        if shape.prod(dtype=float) > 20 * MOST_ATOMS:
            return None
        used = np.zeros(shape, bool)
        used[tuple(np.rint((states - origin) / spacing).astype(int).T)] = True
        used = binary_fill_holes(binary_dilation(used, iterations=margin))
        if not 32 <= used.sum() <= MOST_ATOMS:
            return None
        cells = np.where(used, used.cumsum().reshape(shape) - 1, -1)
        atoms = np.ascontiguousarray((origin + spacing * np.argwhere(used)).T, np.float32)
        return cls(motion, replace(beyond, count=atoms.shape[1]), origin, spacing, cells, atoms)

    @property
    def grain(self) -> Grain:
        return Grain(0.45 * self.spacing, 0 * self.spacing, 15.0, MOST_ATOMS)

    def start(self, prior: Belief | None = None) -> Belief:
        return Belief(self.atoms, self._usual) if prior is None else self._landed(self.beyond.start(prior))

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        if belief.points is not self.atoms:
            return self._landed(self.beyond.predict(belief, control, elapsed, row))
        weights = np.dot(belief.weights, self.matrix)
        if weights[-1] < MOST_LEAK:
            return Belief(self.atoms, weights[:-1])
        return self.beyond.advance(belief, control, elapsed, row, RESTART)

    def retrace(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        if before.points is self.atoms and predicted.points is self.atoms:
            return np.asarray(before.weights * ((later / predicted.weights) @ self.matrix[:, :-1].T))
        if predicted.points is self.atoms:
            predicted = Belief(predicted.latent[0], predicted.latent[1], predicted.latent[2])
            later = self._taken_off(predicted, later)
        return self.beyond.retrace(before, predicted, later, control, elapsed)

    def without(self, fold: int) -> "Lattice":
        return replace(self, motion=self.motion.without(fold), beyond=self.beyond.without(fold))

    @cached_property
    def matrix(self) -> Array:
        """The chance of each move (from, to). One more column holds the chance of leaving the lattice."""
        atoms, noise = self.atoms, self.motion.noise.shape
        centre, spread = self.motion.trend(atoms)
        residuals = ((atoms[:, None] - (atoms + centre)[..., None]) / spread[..., None]).astype(np.float32)
        chances = np.zeros(residuals.shape[1:], np.float32)
        for weight, mean, whitener in zip(noise.weights[0], noise.means[0], noise.whiteners[0], strict=True):
            white = np.tensordot(whitener.astype(np.float32), residuals - mean.astype(np.float32)[:, None, None], 1)
            chances += np.float32(weight * np.linalg.det(whitener)) * np.exp(-0.5 * (white**2).sum(0).clip(max=60))
        chances *= (self.spacing[:, None] / spread / np.sqrt(2 * np.pi)).prod(0)[:, None]
        kept = chances.sum(1, keepdims=True)
        chances = (1 - RESTART) * chances / kept + RESTART * self._usual
        return np.asarray(np.c_[chances, (1 - kept).clip(0)].astype(np.float32))

    @cached_property
    def _usual(self) -> Array:
        states = self.beyond.usual_states
        offsets = np.array(list(product((-0.4, 0.4), repeat=len(states)))) * self.spacing
        cells = self._cells_of(np.hstack([states + offset[:, None] for offset in offsets]))
        weights = np.bincount(cells[cells >= 0], minlength=self.atoms.shape[1]) + 0.05
        return np.asarray(weights / weights.sum(), np.float32)

    def _cells_of(self, points: Array) -> Array:
        position = np.rint((points.T - self.origin) / self.spacing).astype(int)
        inside = ((position >= 0) & (position < self.cells.shape)).all(1)
        return np.where(inside, self.cells[tuple((position * inside[:, None]).T)], -1)

    def _landed(self, belief: Belief) -> Belief:
        cells = self._cells_of(belief.points)
        weights = np.bincount(cells + 1, belief.weights, len(cells) + 1)
        if weights[0] > MOST_LEAK / 10:
            return belief
        airborne = () if belief.parents is None else (belief.points, belief.weights, belief.parents)
        return Belief(self.atoms, (weights[1:] + RESTART * self._usual).astype(np.float32), latent=airborne)

    def _taken_off(self, airborne: Belief, later: Array) -> Array:
        """Share each cell's weight among the moving atoms that landed in it."""
        cells = self._cells_of(airborne.points)
        totals = np.bincount(cells + 1, airborne.weights)[cells + 1]
        return np.asarray(later[..., cells] * (cells >= 0) * airborne.weights / totals + 1e-20)
