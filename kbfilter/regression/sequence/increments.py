"""Learn what pushes a slow target, and add the pushes up.

A level that something fills depends on all that went before, but its increment x_t − ρ x_{t−1} depends on the last few
rows alone, which is a far smaller regression. This is a Hammerstein model: a static curve, then a linear lag.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.banks import Bank, Filtered
from kbfilter.regression.sequence.learner import Fit, Runs, with_ones

MOST_PERSISTENCE = 0.97  # a pure sum would never forget its errors


@stored("summed-increments")
@dataclass(frozen=True)
class Summed:
    """Its inputs end with a guess at the targets, times `guess_scale`, from which each run's sum starts."""

    increments: Filtered
    persistence: Array  # (output,) ρ
    guess_scale: float

    def __call__(self, inputs: Array, fresh: Array, memory: Array | None) -> tuple[Array, Array]:
        """The memory is the bank's, flattened, and then the last sums."""
        outputs = len(self.persistence)
        filters = None if memory is None else memory[:-outputs].reshape(len(self.increments.bank), -1)
        increments, filters = self.increments(np.ascontiguousarray(inputs[:, :-outputs]), fresh, filters)
        last = np.zeros(outputs) if memory is None else memory[-outputs:].copy()
        sums = _summed(plain(increments), plain(inputs[:, -outputs:] / self.guess_scale), fresh, self.persistence, last)
        return sums, np.concatenate([filters.ravel(), last])

    def without(self, fold: int) -> "Summed":
        return replace(self, increments=self.increments.without(fold))

    @property
    def products(self) -> int:
        return self.increments.products


def fit_summed(runs: Runs, guess_scale: float, bank: Bank, fit: Callable[[Runs, Bank], Fit[Filtered]]) -> Fit[Summed]:
    """`fit` regresses the increments on the outputs of the `bank`."""
    outputs = runs.targets.shape[1]
    inputs = np.ascontiguousarray(runs.inputs[:, :-outputs])
    has_before = np.roll(runs.weights > 0, 1) & ~runs.fresh
    moves = replace(runs, inputs=inputs, weights=runs.weights * has_before, stakes=runs.stakes * has_before + 1e-12)
    before, rows = np.roll(runs.targets, 1, 0), moves.sample(4000)
    persistence = _persistence(bank(inputs, runs.fresh)[0][rows], before[rows], runs.targets[rows])
    learner, increments = fit(replace(moves, targets=(runs.targets - persistence * before).astype(np.float32)), bank)
    guesses = plain(runs.inputs[:, -outputs:] / guess_scale)
    held_out = _summed(plain(increments), guesses, runs.fresh, persistence, np.zeros(outputs))
    return Fit(Summed(learner, persistence, guess_scale), held_out)


def _persistence(features: Array, before: Array, now: Array) -> Array:
    """Each target's slope on its last value, with the `features` partialled out (Frisch and Waugh 1933)."""
    design = with_ones(features).astype(float)
    gram = design.T @ design + 1e-3 * (len(design) + 1) * np.eye(design.shape[1])
    rest = before - design @ solve_positive(gram, design.T @ before)
    return np.asarray(((rest * now).sum(0) / ((rest * before).sum(0) + 1e-12)).clip(0, MOST_PERSISTENCE))


@compiled
def _summed(increments: Array, guesses: Array, fresh: Array, persistence: Array, last: Array) -> Array:
    sums = np.empty(increments.shape, np.float32)
    for t in range(len(sums)):
        for j in range(len(last)):
            last[j] = guesses[t, j] if fresh[t] else persistence[j] * last[j] + increments[t, j]
            sums[t, j] = last[j]
    return sums
