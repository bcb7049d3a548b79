"""Particles: point atoms that travel with the motion model.

Each step resamples the atoms and draws a successor for each, so the sum rule is done by simulation (Gordon, Salmond
and Smith 1993). It needs only draws of the motion, and keeps any shape of posterior, but the number of atoms that
it needs grows exponentially with the state's width. A step costs one evaluation of the model for each atom.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, blocks, pad_to, resample, row_key, scattered, systematic_indices
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief
from kbfilter.embeddings.kernels import Kernel, standard_kernel
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space, lift
from kbfilter.filters.known import Pinned
from kbfilter.models.given import GivenMotion
from kbfilter.models.motion import TETHER, LearnedMotion, Motion
from kbfilter.models.switching import Switches
from kbfilter.recovery.cloud import CLASS_BLUR

RESTARTED_SHARE = 16
MOST_RESTART = 0.3
RESTART_MEMORY = 0.8
PARTICLE_COST = 0.1  # microseconds, apart from the models
FAR = 1e6
BACKWARD_ATOMS = 160
BACKWARD_WIDTH = 0.6


@dataclass(slots=True)
class Offspring(Belief):
    """A prediction, which knows the atom that each of its atoms came from."""

    parents: Array = field(kw_only=True)


@stored("particles")
@dataclass(frozen=True)
class Particles:
    """The last sixteenth of the atoms are restarts, drawn afresh from the training states at every step.

    Their weight is tiny while the belief explains the observations better than they do. When it does not,
    their weight compounds from step to step until they take over, so a lost target is found again.
    """

    motion: Motion
    space: Space
    usual_states: Array  # (coordinate, example), in random order
    count: int
    seed: int
    restart: float = RESTART
    folds: Array | None = None  # (example,)
    switches: Switches | None = None  # in place of the motion, on the discrete coordinates
    extrapolates = True

    @classmethod
    def around(
        cls, states: Array, motion: Motion, space: Space, count: int, seed: int, folds: Array | None = None
    ) -> "Particles":
        rows = np.random.default_rng(seed).permutation(scattered(len(states), 4096))
        usual = np.ascontiguousarray(states[rows].T, np.float32)
        return cls(motion, space, usual, count, seed, folds=None if folds is None else folds[rows])

    @property
    def resolution(self) -> Resolution:
        spread = self._step_spread[: self.space.size]
        return Resolution(0.03 * spread, spread, 1.0, 2048)

    @property
    def cost(self) -> float:
        return 60 + self.count * (PARTICLE_COST + self.motion.cost)

    @property
    def is_flexible(self) -> bool:
        return isinstance(self.motion, LearnedMotion | GivenMotion)

    @cached_property
    def kernel(self) -> Kernel:
        """The one that the backward pass uses."""
        return standard_kernel(np.sqrt(2) * BACKWARD_WIDTH * self.resolution.fallback, self.space.angles)

    def start(self, prior: Belief | None = None) -> Belief:
        points = self._restarts[:, : self.count].copy()
        if prior is not None:
            # The user's prior says nothing about memory, which comes from the training states.
            chosen = systematic_indices(prior.weights, self._settled)
            points[: len(prior.points), : self._settled] = prior.points[:, chosen]
        return Belief(points, _shared(np.ones(self._settled), self.restart, self.count), self.kernel)

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        doubt = 0.0 if isinstance(belief, Pinned) else float(belief.weights[self._settled :].sum())
        restart = self.restart + RESTART_MEMORY * doubt
        return self.advance(belief, control, elapsed, row, min(restart, MOST_RESTART))

    def advance(self, belief: Belief, control: Array, elapsed: float, row: int, restart: float) -> Offspring:
        key, settled, size = row_key(self.seed, row), self._settled, self.space.size
        offset = (key >> 16 & 0xFFFF) / 0x10000
        parents, chosen, weights = _parents(plain(belief.points, np.float32), belief.weights, settled, offset)
        moved, importance = self.motion.move(chosen, control, elapsed, key) if elapsed else (chosen, np.ones(1))
        if self.switches:
            moved[self.switches.coordinates], switch_importance = self.switches.draw(chosen, control, elapsed, key)
            importance = importance * switch_importance
        first = row * (self.count - settled) % self.usual_states.shape[1]
        points = _with_others(plain(moved, np.float32), self._limits, self._restarts, first, self.count)
        if not self.space.is_flat:
            points[:size] = self.space.fold(points[:size].T, self._stops).T
        return Offspring(points, _shared(weights * importance, restart, self.count), self.kernel, parents=parents)

    def backward(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        """Kernel Bayes' rule backwards: an atom hands its weight to the parents of the atoms around it.

        It needs no transition density, so it serves simulators and states with memory too.
        """
        assert isinstance(predicted, Offspring)
        shares = np.atleast_2d(later)
        if later.ndim == 1 and np.count_nonzero(later) > BACKWARD_ATOMS:
            shares = np.bincount(systematic_indices(later, BACKWARD_ATOMS), minlength=self.count)[None]
        handed = np.zeros(shares.shape, np.float32)
        for chosen, near in self._nearness(predicted.points, np.flatnonzero(shares.any(0))):
            _add_sparse(
                plain(shares[:, chosen] / near.dot(predicted.weights), np.float32), plain(near, np.float32), handed
            )
        return _inherited(handed, predicted.weights, predicted.parents, before.weights).reshape(later.shape)

    def _nearness(self, points: Array, chosen: Array) -> Iterator[tuple[Array, Array]]:
        """A kernel (chosen, atom) a little narrower than one step's noise, in pieces that fit the cache."""
        angles, widths = self._backward_kernel
        scaled = lift(points, angles) / widths
        scaled -= scaled[:, chosen[len(chosen) // 2], None]
        precision = np.float32 if abs(scaled[:, chosen]).max() < 200 else np.float64  # the squares below cancel
        table: Array = np.concatenate([scaled, np.ones((2, self.count))], dtype=precision)
        table[-1] = -0.5 * np.einsum("dn,dn->n", table[:-2], table[:-2])
        partners = np.ascontiguousarray(table[:, chosen][[*range(len(scaled)), -1, -2]].T)
        for some in blocks(len(chosen), self.count, cells=100_000):
            exponents = partners[some] @ table
            yield chosen[some], np.exp(np.clip(exponents, -40, 0, out=exponents), out=exponents)

    @cached_property
    def _backward_kernel(self) -> tuple[Array, Array]:
        spread = pad_to(self._step_spread, len(self.usual_states), 0, 1.0)
        angles = pad_to(self.space.angles, len(spread), 0, False)
        return angles, (BACKWARD_WIDTH * np.r_[spread, spread[angles]][:, None]).astype(np.float32)

    def without(self, fold: int) -> "Particles":
        """A state that hardly moves would be given away by its own copy among the usual states."""
        is_kept = self.folds != fold if self.folds is not None and np.ptp(self.folds) else slice(None)
        motion, switches = self.motion.without(fold), self.switches and self.switches.without(fold)
        return replace(self, motion=motion, usual_states=self.usual_states[:, is_kept], folds=None, switches=switches)

    @cached_property
    def _step_spread(self) -> Array:
        spread = self.motion.step_spread.copy()
        if self.switches:
            spread[self.switches.coordinates] = CLASS_BLUR
        return spread

    @cached_property
    def _stops(self) -> tuple[Array, Array]:
        return self.space.stops(self.usual_states[: self.space.size].T)

    @cached_property
    def _limits(self) -> Array:
        """(2, coordinate). Even a free coordinate has them, lest motion that diverges through a long gap overflow."""
        usual, reach = self.usual_states, np.full(len(self.usual_states), FAR)
        if isinstance(self.motion, LearnedMotion):
            tethered = np.flatnonzero(self.motion.is_tethered)
            reach[tethered] = TETHER * usual[tethered].std(1)
        return plain([usual.mean(1) - reach, usual.mean(1) + reach], np.float32)

    @cached_property
    def _settled(self) -> int:
        return self.count - self.count // RESTARTED_SHARE

    @cached_property
    def _restarts(self) -> Array:
        examples = self.usual_states.shape[1]
        return plain(self.usual_states.take(np.arange(examples + self.count) % examples, 1), np.float32)


@compiled
def _parents(points: Array, weights: Array, count: int, offset: float) -> tuple[Array, Array, Array]:
    """`count` atoms to go on from: their indices, points and weights.

    Resampling by the root of the weight keeps unlikely ideas alive. A counting sort along the first coordinate
    spreads the draws evenly.
    """
    atoms, mean, variance = len(weights), 0.0, 1e-30
    for n in range(atoms):
        mean += weights[n] * points[0, n]
    for n in range(atoms):
        variance += weights[n] * (points[0, n] - mean) ** 2
    bins, ends, density = np.empty(atoms, np.uint32), np.zeros(atoms + 1, np.uint32), atoms / (8 * math.sqrt(variance))
    for n in range(atoms):
        place = (points[0, n] - mean) * density + atoms / 2
        bins[n] = np.int32(min(place, atoms - 1) if place > 0 else 0)
    for n in range(atoms):
        ends[bins[n] + 1] += 1
    for n in range(atoms):
        ends[n + 1] += ends[n]
    order, roots = np.empty(atoms, np.uint32), np.empty(atoms)
    for n in range(atoms):
        order[ends[bins[n]]], roots[ends[bins[n]]] = n, math.sqrt(weights[n])
        ends[bins[n]] += 1
    parents, chosen, left = np.zeros(count + 1, np.intp), np.empty((len(points), count), np.float32), np.empty(count)
    resample(roots, offset, parents)
    for n in range(count):
        parents[n], left[n] = order[parents[n]], roots[parents[n]]
    for i in range(len(points)):
        for n in range(count):
            chosen[i, n] = points[i, parents[n]]
    return parents[:count], chosen, left


@compiled
def _with_others(moved: Array, limits: Array, restarts: Array, first: int, count: int) -> Array:
    """Within the `limits`, and filled up to `count` atoms, with the `restarts` from `first` on."""
    points = np.empty((len(moved), count), np.float32)
    for i in range(len(moved)):
        low, high = limits[0, i], limits[1, i]
        for n in range(moved.shape[1]):
            points[i, n] = min(max(moved[i, n], low), high)
        for n in range(count - moved.shape[1]):
            points[i, moved.shape[1] + n] = restarts[i, first + n]
    return points


@compiled
def _shared(settled: Array, restart: float, count: int) -> Array:
    """The weights of `count` atoms, of which the restarts come last and share so much."""
    weights, total = np.full(count, restart / (count - len(settled)), np.float32), 0.0
    for n in range(len(settled)):
        total += settled[n]
    for n in range(len(settled)):
        weights[n] = settled[n] * (1 - restart) / total
    return weights


@compiled
def _add_sparse(shares: Array, near: Array, handed: Array) -> None:
    """`handed` += `shares` @ `near`, where most shares are 0."""
    for k in range(len(shares)):
        for j in range(len(near)):
            share = shares[k, j]
            for n in range(near.shape[1] if share else 0):
                handed[k, n] += share * near[j, n]


@compiled
def _inherited(handed: Array, weights: Array, parents: Array, before: Array) -> Array:
    """Pass what each atom was `handed` (path, atom) to its parent. A restart has none, and passes it to all."""
    earlier = np.empty((len(handed), len(before)), np.float32)
    for k in range(len(handed)):
        restarted = np.float32(0)
        for n in range(len(parents), len(weights)):
            restarted += handed[k, n] * weights[n]
        for n in range(len(before)):
            earlier[k, n] = restarted * before[n]
        for n in range(len(parents)):
            earlier[k, np.uint32(parents[n])] += handed[k, n] * weights[n]
    return earlier
