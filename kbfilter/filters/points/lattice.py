"""Fixed atoms on a lattice, also known as the point-mass filter.

In one or two dimensions a few hundred atoms resolve the posterior with no sampling noise. The sum rule is then one
product with the matrix of transition chances, at O(atoms²) a step, and the backward pass is its transpose.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.ndimage import binary_dilation, binary_fill_holes

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.memo import Memo
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief
from kbfilter.embeddings.kernels import GaussianKernel, Kernel
from kbfilter.embeddings.pooling import Resolution
from kbfilter.filters.points.particles import Particles
from kbfilter.models.motion import LearnedMotion

MOST_ATOMS = 900
SHARPNESS = 200.0  # its weights have no sampling noise, so an atom is worth many samples
MOST_LEAK = 0.02
MOST_ENTRIES = 3_000_000  # in all the matrices that the training controls call for
MOST_SETTINGS = 200
GUESSES = 512
USUAL_SHIFT, WORST_SHIFT = 0.08, 0.3  # spreads of the noise, by which half a quantum may move the state

Setting = tuple[int | None, ...]  # each control in quanta, or None where it is unknown


@dataclass(slots=True)
class Landed(Belief):
    """A prediction on the lattice that was made from particles."""

    particles: Belief = field(kw_only=True)


@stored("lattice")
@dataclass(frozen=True)
class Lattice:
    """The lattice covers the training states and a margin. A belief that heads beyond it is handed to
    particles, and comes back when it returns.

    Controls are quantised more finely than the noise can tell, and each setting has a matrix of its own.
    """

    motion: LearnedMotion
    beyond: Particles
    origin: Array  # (coordinate,)
    spacing: Array  # (coordinate,)
    cells: Array  # the atom at each lattice position, or −1
    atoms: Array  # (coordinate, atom)
    quanta: tuple[float, ...] = ()  # one size for each control
    extrapolates = is_flexible = True

    @classmethod
    def covering(cls, motion: LearnedMotion, beyond: Particles, spacing: Array, inputs: Array) -> "Lattice | None":
        """None where the lattice would need too many atoms or matrices to be the faster choice.

        `inputs` (input, move) are the motion's own training inputs.
        """
        states = beyond.usual_states.T
        steps_beyond = 4 if len(spacing) == 1 else 1.5  # on a line, atoms are cheap
        margin = int(np.ceil((steps_beyond * motion.step_spread / spacing).max()))
        origin = states.min(0) - margin * spacing
        shape = np.rint((states.max(0) - origin) / spacing).astype(int) + margin + 1
        if shape.prod(dtype=float) > 20 * MOST_ATOMS:
            return None
        used = np.zeros(shape, bool)
        used[tuple(np.rint((states - origin) / spacing).astype(int).T)] = True
        used = binary_fill_holes(binary_dilation(used, iterations=margin))
        if not 32 <= used.sum() <= MOST_ATOMS:
            return None
        quanta = tuple(_quantum(motion, inputs, control) for control in range(len(spacing), len(inputs)))
        settings = len(np.unique(np.rint(inputs[len(spacing) :].T / quanta), axis=0))
        if settings > min(MOST_SETTINGS, MOST_ENTRIES / used.sum() ** 2):
            return None
        cells = np.where(used, used.cumsum().reshape(shape) - 1, -1)
        atoms = np.ascontiguousarray((origin + spacing * np.argwhere(used)).T, np.float32)
        return cls(motion, replace(beyond, count=atoms.shape[1]), origin, spacing, cells, atoms, quanta)

    @property
    def resolution(self) -> Resolution:
        return Resolution(0.45 * self.spacing, 0 * self.spacing, SHARPNESS, MOST_ATOMS)

    @property
    def cost(self) -> float:
        return 6 + len(self.atoms.T) ** 2 / 20_000

    @cached_property
    def kernel(self) -> Kernel:
        return GaussianKernel(self.spacing)

    def start(self, prior: Belief | None = None) -> Belief:
        return Belief(self.atoms, self._usual, self.kernel) if prior is None else self._landed(self.beyond.start(prior))

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        if belief.points is not self.atoms:
            return self._landed(self.beyond.predict(belief, control, elapsed, row))
        weights = belief.weights.dot(self._matrix(control, elapsed))
        if weights[-1] < MOST_LEAK:
            return Belief(self.atoms, weights[:-1], self.kernel)
        return self.beyond.advance(belief, control, elapsed, row, RESTART)

    def backward(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        if before.points is self.atoms and predicted.points is self.atoms:
            ratios = later / (predicted.weights + 1e-30)
            return np.asarray(before.weights * (ratios @ self._matrix(control, elapsed)[:, :-1].T))
        if isinstance(predicted, Landed):
            predicted = predicted.particles
            later = self._taken_off(predicted, later)
        return self.beyond.backward(before, predicted, later, control, elapsed)

    def moves_into(self, chosen: Array, control: Array, elapsed: float) -> Array:
        return np.asarray(self._matrix(control, elapsed).T[chosen])

    def without(self, fold: int) -> "Lattice":
        return replace(self, motion=self.motion.without(fold), beyond=self.beyond.without(fold))

    def _matrix(self, control: Array, elapsed: float) -> Array:
        """The chance of each move (from, to). One more column holds the chance of leaving the lattice.

        The lattice cannot resolve a much shorter move than half a step, so other parts of a step are interpolated.
        """
        setting = self._setting(control.tolist()) if self.quanta else ()
        if elapsed >= 1:
            return self._matrices.get((setting, 1.0), self._built)
        half, share = self._matrices.get((setting, 0.5), self._built), float(abs(2 * elapsed - 1))
        end = self._matrix(control, 1) if elapsed > 0.5 else np.eye(*half.shape, dtype=np.float32)
        return np.asarray((1 - share) * half + share * end)

    def _setting(self, control: list[float]) -> Setting:
        pairs = zip(control, self.quanta, strict=True)
        return tuple([None if math.isnan(value) else round(value / quantum) for value, quantum in pairs])

    @cached_property
    def _matrices(self) -> Memo[tuple[Setting, float], Array]:
        return Memo(3 * MOST_ENTRIES // self.atoms.shape[1] ** 2)

    def _built(self, key: tuple[Setting, float]) -> Array:
        setting, part = key
        if None not in setting:
            return self._chances(np.multiply(np.array(setting, float), self.quanta), part)
        # An unknown control takes the values that it had in training.
        usual = self.motion.usual_controls.T
        counts = Counter(
            tuple(guess if given is None else given for given, guess in zip(setting, self._setting(row), strict=True))
            for row in usual[scattered(len(usual), GUESSES)].tolist()
        )
        total = sum(self._matrices.get((one, part), self._built) * count for one, count in counts.items())
        return np.asarray(total / counts.total())

    def _chances(self, control: Array, part: float) -> Array:
        atoms, noise = self.atoms, self.motion.noise.shape
        centre, spread = self.motion.trend(np.r_[atoms, control[:, None].repeat(atoms.shape[1], 1)])
        centre, spread = part * centre, math.sqrt(part) * spread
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
        weights = (weights[1:] + RESTART * self._usual).astype(np.float32)
        return Landed(self.atoms, weights, self.kernel, particles=belief)

    def _taken_off(self, particles: Belief, later: Array) -> Array:
        """Share each cell's weight among the particles that landed in it."""
        cells = self._cells_of(particles.points)
        totals = np.bincount(cells + 1, particles.weights)[cells + 1]
        return np.asarray(later[..., cells] * (cells >= 0) * particles.weights / totals + 1e-20)


def _quantum(motion: LearnedMotion, inputs: Array, control: int) -> float:
    """The coarsest rounding of one input that hardly moves the state, at its usual values and at its extremes."""
    inputs = inputs[:, np.r_[scattered(inputs.shape[1], 500), inputs[control].argmin(), inputs[control].argmax()]]
    inputs, signs = np.tile(inputs, 2), np.repeat([-1, 1], inputs.shape[1])
    (centre, spread), quantum = motion.trend(inputs), 4.0
    while quantum > 1e-3:
        moved, widened = motion.trend(inputs + np.outer(np.arange(len(inputs)) == control, signs * quantum / 2))
        shifts = ((moved - centre) / (spread * motion.noise.shape.detail.T)) ** 2 + 2 * np.log(widened / spread) ** 2
        if shifts.sum(0).mean() < USUAL_SHIFT**2 and shifts.sum(0).max() < WORST_SHIFT**2:
            break
        quantum *= 0.75
    return quantum
