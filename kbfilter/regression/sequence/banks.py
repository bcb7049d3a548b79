"""Banks of linear filters, which turn a channel's whole past into a few numbers.

Every bank is a recursion z_t = A z_{t−1} + b v_t, run on each channel v. A cascade of all-pass sections
gives filters with orthonormal impulse responses (Takenaka and Malmquist): poles at 0 give plain lags, equal real
poles give Laguerre functions, and complex poles give Kautz functions, which ring. A ridge penalty on their
coefficients is then a penalty on the energy of the impulse response.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.learner import Runs, with_ones

RELOCATIONS = 5


@stored("filter-bank")
@dataclass(frozen=True)
class Bank:
    transition: Array  # (filter, filter)
    gain: Array  # (filter,)
    opening: Array | None = None  # (filter, channel) the gain on a run's first row; None to start from z = 0

    @classmethod
    def averages(cls, spans: Array) -> "Bank":
        """Exponential averages over so many rows. A span of 1 is the row itself."""
        return cls(np.diag(1 - 1 / spans), 1 / spans)

    @classmethod
    def orthonormal(cls, poles: Iterable[complex]) -> "Bank":
        """One filter for each real pole, and two for each complex one, whose conjugate is implied."""
        transition, gain, through = np.zeros((0, 0)), np.zeros(0), np.ones(1)
        for pole in poles:
            section = _all_pass(pole)
            own, entry = section[:-1, :-1], np.outer(section[:-1, -1], through)
            transition = np.block([[transition, np.zeros((len(gain), len(own)))], [entry[:, :-1], own]])
            gain = np.r_[gain, entry[:, -1]]
            through = np.r_[section[-1, -1] * through[:-1], section[-1, :-1], section[-1, -1] * through[-1]]
        return cls(transition, gain)

    @classmethod
    def laguerre(cls, span: float, size: int) -> "Bank":
        """The row itself, then Laguerre functions, which reach back about 2 · span · size rows."""
        return cls.orthonormal([0.0, *[np.exp(-1 / span)] * (size - 1)])

    def __len__(self) -> int:
        return len(self.gain)

    def scaled(self, factors: Array) -> "Bank":
        """Each filter's output times its factor."""
        return Bank(self.transition * factors[:, None] / factors, self.gain * factors)

    def opened(self, runs: Runs) -> "Bank":
        """Starting each filter where it usually stands, given the first row. A slow channel then needs no warming."""
        rows = np.flatnonzero(runs.stakes)
        outputs = self(runs.inputs, runs.fresh)[0][rows].reshape(len(rows), len(self), -1)
        weighted = runs.stakes[rows, None] * runs.inputs[rows]
        energies = (weighted * runs.inputs[rows]).sum(0) + 1e-12
        return replace(self, opening=np.einsum("rfc,rc->fc", outputs, weighted) / energies)

    def __call__(self, inputs: Array, fresh: Array, memory: Array | None = None) -> tuple[Array, Array]:
        """Outputs (row, filter × channel) for `inputs` (row, channel), and the last of them as (filter, channel)."""
        memory = np.zeros((len(self), inputs.shape[1])) if memory is None else memory.copy()
        outputs = np.empty((len(inputs), *memory.shape), np.float32)
        opening = self.gain[:, None].repeat(inputs.shape[1], 1) if self.opening is None else self.opening
        _recur(self.transition, self.gain, opening, inputs, fresh, memory, np.empty_like(memory), outputs)
        return outputs.reshape(len(inputs), -1), memory


class Readout(Protocol):
    def __call__(self, features: Array) -> Array:
        """(row, output) from (row, feature)."""

    def without(self, fold: int) -> Self: ...

    @property
    def products(self) -> int: ...


@stored("filtered-readout")
@dataclass(frozen=True)
class Filtered:
    """A learner whose only memory is a bank."""

    bank: Bank
    readout: Readout

    def __call__(self, inputs: Array, fresh: Array, memory: Array | None) -> tuple[Array, Array]:
        features, memory = self.bank(inputs, fresh, memory)
        return self.readout(features), memory

    def without(self, fold: int) -> "Filtered":
        return replace(self, readout=self.readout.without(fold))

    @property
    def products(self) -> int:
        return self.readout.products


def identified(runs: Runs, order: int) -> Bank:
    """The bank whose poles are those of a linear system of this order from the inputs to the targets.

    This is the iteration of Sanathanan and Koerner, in the form known as vector fitting. Regress the targets on the
    bank's outputs for the inputs and for the earlier targets. Feeding the second part back moves the poles. Unlike
    a regression on plain lags, it is not drawn towards fast poles by noise in the targets.
    """
    earlier = np.roll(runs.targets, 1, 0) * ~runs.fresh[:, None]
    rows = runs.sample(4000)
    bank = Bank.orthonormal([0.7] * order)
    for _ in range(RELOCATIONS):
        driven = with_ones(np.c_[bank(runs.inputs, runs.fresh)[0][rows], runs.inputs[rows]]).astype(float)
        own = np.c_[bank(earlier, runs.fresh)[0][rows], runs.targets[rows]].astype(float)
        own -= driven @ solve_positive(driven.T @ driven + 1e-4 * len(rows) * np.eye(driven.shape[1]), driven.T @ own)
        own = own.reshape(len(rows), order + 1, -1).mT.reshape(-1, order + 1)
        feedback = np.linalg.lstsq(own[:, :-1], own[:, -1], rcond=1e-6)[0]
        poles = np.linalg.eigvals(bank.transition + np.outer(bank.gain, feedback))
        sizes = abs(poles) + 1e-12
        poles *= np.minimum(sizes, 1 / sizes).clip(max=1 - 10 / max(len(earlier), 20)) / sizes  # stable, and forgetting
        poles = np.array(sorted(poles[poles.imag >= 0], key=abs, reverse=True))
        bank = Bank.orthonormal(poles)
    return Bank.orthonormal([*poles, 0.0])


def _all_pass(pole: complex) -> Array:
    """The orthogonal matrix [[A, b], [c, d]] of an all-pass section with this pole."""
    if not pole.imag:
        side = np.sqrt(1 - pole.real**2)
        return np.array([[pole.real, side], [side, -pole.real]])
    c = -(abs(pole) ** 2)
    b = 2 * pole.real / (1 - c)
    side_b, side_c = np.sqrt(max(1 - b * b, 0)), np.sqrt(1 - c * c)
    return np.array([[b, c * side_b, side_c * side_b], [side_b, -b * c, -b * side_c], [0, side_c, -c]])


@compiled
def _recur(
    transition: Array, gain: Array, opening: Array, inputs: Array, fresh: Array,
    now: Array, before: Array, outputs: Array,
) -> None:  # fmt: skip
    filters, channels = now.shape
    for t in range(len(inputs)):
        for i in range(filters):
            for c in range(channels):
                # Numbers that have decayed to nothing are slow to multiply.
                before[i, c] = now[i, c] * ((abs(now[i, c]) > 1e-15) & ~fresh[t])
                now[i, c] = (opening[i, c] if fresh[t] else gain[i]) * inputs[t, c]
        for i in range(filters):
            for j in range(filters):
                entry = transition[i, j]
                if entry:
                    for c in range(channels):
                        now[i, c] += entry * before[j, c]
            for c in range(channels):
                outputs[t, i, c] = now[i, c]
