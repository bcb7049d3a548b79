"""A small gated recurrent network, for memory that no linear filter has: latches, friction, a stiffening spring.

With s(a) = a / √(1 + a²), each row computes a gate g = (1 + s(·)) / 2 and a proposal p = s(·), both from an affine
map of the inputs and the hidden state h, and sets h ← h + g (p − h). The estimate is an affine map of h and of one
layer of rectifiers on h. The gates start with a range of time scales. Training is Adam on Huber's loss, by truncated
backpropagation through time, and keeps the running average of the weights that did best on the held-out fold.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.learner import Fit, Runs, by_fold, with_ones

HIDDEN = 32
LONGEST_SPAN = 60  # rows, of the slowest gate before training
STREAMS, WINDOW = 16, 32  # a batch is so many stretches of so many rows
LIFE = 300  # the mean rows for which a stream is followed
STEPS, CHECK, PATIENCE = 400, 25, 125
RATE, DECAY = 0.02, 0.1
CHECKED_ROWS = 2500


class Pass(NamedTuple):
    """What a forward pass leaves for the backward one. Each is (row, stream, ...)."""

    squashed: Array
    before: Array
    hidden: Array
    top: Array
    estimates: Array


@stored("recurrent-network")
@dataclass(frozen=True)
class Network:
    entry: Array  # (fold, channel + 1, 2 hidden)
    loop: Array  # (fold, hidden, 2 hidden)
    layer: Array  # (fold, hidden + 1, hidden)
    exit: Array  # (fold, 2 hidden + 1, output)

    def __call__(self, inputs: Array, fresh: Array, memory: Array | None) -> tuple[Array, Array]:
        folds = len(self.loop)
        memory = np.zeros((folds, HIDDEN), np.float32) if memory is None else memory
        done = self.forward(with_ones(inputs)[:, None], fresh[:, None].repeat(folds, 1), memory)
        return done.estimates.sum(1) / folds, done.hidden[-1].copy()

    def forward(self, inputs: Array, fresh: Array, memory: Array) -> Pass:
        """The streams are either the folds, or a batch for a network of one fold."""
        is_batch = len(memory) > len(self.loop)
        times = _batch_times if is_batch else by_fold
        squashed = times(inputs, self.entry)
        before, hidden = np.empty((2, len(fresh), *memory.shape), np.float32)
        _forward(squashed, self.loop, fresh, memory, before, hidden)
        extended = with_ones(hidden)
        top = np.concatenate([np.maximum(times(extended, self.layer), 0), extended], 2)
        return Pass(squashed, before, hidden, top, times(top, self.exit))

    def gradient(self, inputs: Array, fresh: Array, done: Pass, slopes: Array) -> Array:
        """Of a loss whose `slopes` in the estimates are given, for a network of one fold; flat, in field order."""
        at_top = _batch_times(slopes, self.exit.mT)
        at_layer = at_top[..., :HIDDEN] * (done.top[..., :HIDDEN] > 0)
        at_hidden = at_top[..., HIDDEN:-1] + _batch_times(at_layer, self.layer[:, :-1].mT)
        at_entry = np.empty_like(done.squashed)
        _backward(done.squashed, self.loop[0].T.copy(), fresh, done.before, at_hidden, at_entry)
        pairs = (inputs, at_entry), (done.before, at_entry), (done.top[..., HIDDEN:], at_layer), (done.top, slopes)
        return np.concatenate([(_flat(source).T @ _flat(slope)).ravel() for source, slope in pairs])

    def without(self, fold: int) -> "Network":
        return Network(self.entry[[fold]], self.loop[[fold]], self.layer[[fold]], self.exit[[fold]])

    @property
    def products(self) -> int:
        return 2 * (self.entry.size + self.loop.size + self.layer.size + self.exit.size)


def fit_network(runs: Runs, jitter: float) -> Fit[Network]:
    """Noise of spread `jitter` is added to the inputs in training, against overfitting. The cost is nearly fixed."""
    weights = np.array([_trained(runs, fold, jitter) for fold in range(len(runs.members))])
    network = Network(*(part.copy() for part in _unpacked(weights, runs)))
    held_out = np.empty_like(runs.targets)
    for fold, own in enumerate(runs.members):
        held_out[own] = network.without(fold)(runs.inputs, runs.fresh, None)[0][own]
    return Fit(network, held_out)


def _shapes(runs: Runs) -> list[tuple[int, int]]:
    channels, outputs = runs.inputs.shape[1], runs.targets.shape[1]
    return [(channels + 1, 2 * HIDDEN), (HIDDEN, 2 * HIDDEN), (HIDDEN + 1, HIDDEN), (2 * HIDDEN + 1, outputs)]


def _unpacked(weights: Array, runs: Runs) -> list[Array]:
    """Views of flat `weights` (fold, weight) as the fields of a network."""
    parts = np.split(weights, np.cumsum(np.prod(_shapes(runs), 1))[:-1], 1)
    return [part.reshape(len(weights), *shape) for part, shape in zip(parts, _shapes(runs), strict=True)]


def _initial(runs: Runs, rng: np.random.Generator) -> Array:
    pairs = zip(_shapes(runs), (0.3, 0.4, 1.0, 0.1), strict=True)
    parts = [rng.normal(0, gain / np.sqrt(shape[0]), shape) for shape, gain in pairs]
    gates = 2 / np.geomspace(1.3, LONGEST_SPAN, HIDDEN) - 1
    parts[0][-1] = np.r_[gates / np.sqrt(1 - gates**2), np.zeros(HIDDEN)]
    return np.concatenate([part.ravel() for part in parts], dtype=np.float32)[None]


def _trained(runs: Runs, fold: int, jitter: float) -> Array:
    rng, inputs, total = np.random.default_rng(fold), with_ones(runs.inputs), len(runs.inputs)
    weights = _initial(runs, rng)
    average, first, second = weights.copy(), np.zeros_like(weights), np.zeros_like(weights)
    network, smooth = Network(*_unpacked(weights, runs)), Network(*_unpacked(average, runs))
    counted = (runs.weights * (runs.folds != fold)).astype(np.float32)
    noise = np.pad(rng.normal(0, jitter, (8 * WINDOW, STREAMS, inputs.shape[1] - 1)), [(0, 0), (0, 0), (0, 1)])
    noise, starts = noise.astype(np.float32), rng.choice(total, (STEPS, STREAMS), p=counted / counted.sum(dtype=float))
    checks, is_checked = _checks(runs, fold)
    place, memory = starts[-1], np.zeros((STREAMS, HIDDEN), np.float32)
    best, best_step, kept = np.inf, 0, average
    for step in range(1, STEPS + 1):
        moved = (rng.random(STREAMS) < WINDOW / LIFE) | (counted[place] == 0)
        rows = (np.where(moved, starts[step - 1], place) + np.arange(WINDOW + 1)[:, None]) % total
        rows, place = rows[:-1], rows[-1]
        batch, fresh = inputs[rows] + noise[rng.integers(7 * WINDOW) :][:WINDOW], runs.fresh[rows]
        fresh[0] |= moved
        done = network.forward(batch, fresh, memory)
        memory, slopes = done.hidden[-1], (done.estimates - runs.targets[rows]).clip(-1, 1) * counted[rows, None]
        gradient = network.gradient(batch, fresh, done, slopes)
        first += 0.1 * (gradient - first)
        second += 0.01 * (gradient**2 - second)
        rate = RATE * min(1, 2 * (1.02 - step / STEPS))
        unbiased = rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        weights -= rate * DECAY * weights + unbiased * first / (np.sqrt(second) + 1e-8)
        average += max(0.04, 4 / (step + 4)) * (weights - average)
        if step % CHECK == 0:
            cold = np.zeros((checks.shape[1], HIDDEN), np.float32)
            errors = smooth.forward(inputs[checks], runs.fresh[checks], cold).estimates - runs.targets[checks]
            if (loss := ((errors**2).sum(2) * is_checked).sum()) <= best:
                best, best_step, kept = loss, step, average.copy()
            elif step - best_step >= PATIENCE:
                break
    return np.asarray(kept[0])


def _checks(runs: Runs, fold: int) -> tuple[Array, Array]:
    """Streams (row, stream) that end in the fold's own rows, and the weight of each row in the check."""
    stakes = runs.stakes * (runs.folds == fold)
    own = np.flatnonzero(stakes) if stakes.any() else np.zeros(1, int)
    ends = own[(np.arange(1, STREAMS + 1) * len(own) - 1) // STREAMS]
    rows = (ends + np.arange(-CHECKED_ROWS // STREAMS, 1)[:, None]) % len(runs.folds)
    return rows, stakes[rows] * (np.arange(len(rows)) >= len(rows) // 2)[:, None]


def _flat(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


def _batch_times(values: Array, matrices: Array) -> Array:
    return np.asarray(_flat(values) @ matrices[0]).reshape(*values.shape[:2], -1)


@compiled
def _forward(drives: Array, loops: Array, fresh: Array, memory: Array, before: Array, hidden: Array) -> None:
    """`drives` (row, stream, 2 hidden) come in as the inputs' part, and leave squashed."""
    one, half, group = np.float32(1), np.float32(0.5), len(memory) // len(loops)
    fed = np.empty_like(drives[0])
    for t in range(len(drives)):
        last = hidden[t - 1] if t else memory
        for s in range(len(memory)):
            for j in range(HIDDEN):
                before[t, s, j] = 0 if fresh[t, s] else last[s, j]
        for k in range(len(loops)):
            np.dot(before[t, k * group : (k + 1) * group], loops[k], fed[k * group : (k + 1) * group])
        for s in range(len(memory)):
            drive, old, new = drives[t, s], before[t, s], hidden[t, s]
            for j in range(len(drive)):
                total = drive[j] + fed[s, j]
                drive[j] = total / np.sqrt(one + total * total)
            for j in range(len(old)):
                new[j] = old[j] + (half + half * drive[j]) * (drive[HIDDEN + j] - old[j])


@compiled
def _backward(squashed: Array, loop: Array, fresh: Array, before: Array, at_hidden: Array, at_entry: Array) -> None:
    """Fills `at_entry`, and adds to each row of `at_hidden` what it owes to the later rows."""
    one, half = np.float32(1), np.float32(0.5)
    for t in range(len(squashed) - 1, -1, -1):
        for s in range(fresh.shape[1]):
            value, old, slope, out = squashed[t, s], before[t, s], at_hidden[t, s], at_entry[t, s]
            for j in range(len(old)):
                out[j] = slope[j] * half * (value[HIDDEN + j] - old[j])
            for j in range(len(old)):
                out[HIDDEN + j] = slope[j] * (half + half * value[j])
            for j in range(len(value)):
                room = abs(one - value[j] * value[j])
                out[j] *= room * np.sqrt(room)
        fed = np.dot(at_entry[t], loop)
        for s in range(fresh.shape[1]):
            if t and not fresh[t, s]:
                for j in range(fed.shape[1]):
                    at_hidden[t - 1, s, j] += fed[s, j] + at_hidden[t, s, j] * (half - half * squashed[t, s, j])
