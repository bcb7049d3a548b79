"""Several learners of different kinds, averaged by their held-out errors.

Linear filters come first. Their estimate is then one more input to the others, which so need to learn only what is
not linear: the direction that matters among hundreds of channels, or a resonance, comes to them ready made.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.banks import Bank, Filtered, identified
from kbfilter.regression.sequence.forest import fit_forest
from kbfilter.regression.sequence.kernel import fit_kernel
from kbfilter.regression.sequence.learner import Fit, Learner, Runs, by_fold, shares_by_loss
from kbfilter.regression.sequence.linear import SHARPNESS, fit_linear
from kbfilter.regression.sequence.recurrent import fit_network

LINEAR_CHANNELS, CURVED_CHANNELS = 256, 48  # more are cut to their principal components
LINEAR_FEATURES, CURVED_FEATURES = 320, 256
LAGUERRE_SPANS = (1, 3, 10, 30)
ORDER, FEW_CHANNELS = 8, 16  # poles are identified only for few channels
LONGEST_SPAN = 150
BLEND = 3  # the sharpness with which kinds of learner are averaged; they err in different ways, so it is low
LEAST_SHARE = 0.05
POOLING = 0.8  # discounts the network's held-out loss, as it gains most from averaging the folds' models

Memories = tuple[Array | None, ...]


@stored("decoder-panel")
@dataclass(frozen=True)
class Panel:
    """Learners that read the same inputs."""

    axes: Array | None  # (1, channel, component), where the channels are too many
    learners: tuple[Learner, ...]
    shares: Array

    def __call__(self, inputs: Array, fresh: Array, memories: Memories) -> tuple[list[Array], Memories]:
        answers = [one(inputs, fresh, memory) for one, memory in zip(self.learners, memories, strict=True)]
        return [estimates for estimates, _ in answers], tuple(memory for _, memory in answers)

    def without(self, fold: int) -> "Panel":
        return replace(self, learners=tuple(one.without(fold) for one in self.learners))


@stored("decoder-committee")
@dataclass(frozen=True)
class Committee:
    linear: Panel
    curved: Panel  # its shares are those of the whole, and the first is the linear estimate's

    @property
    def start(self) -> tuple[Memories, Memories]:
        return (None,) * len(self.linear.learners), (None,) * len(self.curved.learners)

    def __call__(
        self, inputs: Array, coldness: Array, fresh: Array, memories: tuple[Memories, Memories]
    ) -> tuple[Array, tuple[Memories, Memories]]:
        """Each kind of learner's estimates (learner, row, output), and the memories for the next rows."""
        estimates, first = self.linear(_along(inputs, self.linear.axes), fresh, memories[0])
        guess = weighted(self.linear.shares, estimates)
        estimates, second = self.curved(_joined(_along(inputs, self.curved.axes), guess, coldness), fresh, memories[1])
        return np.array([guess, *estimates]), (first, second)

    def without(self, fold: int) -> "Committee":
        return Committee(self.linear.without(fold), self.curved.without(fold))

    @property
    def products(self) -> int:
        return sum(one.products for one in self.linear.learners + self.curved.learners)


@dataclass(frozen=True)
class Recruitment:
    """Fits each learner when it is first needed, so that committees of different sizes share the work."""

    runs: Runs
    coldness: Array  # (row, span)

    def committee(self, has_network: bool) -> Fit[Committee]:
        """The held-out estimates are (learner, row, output)."""
        fits = [*self._curved, *([self._network] if has_network else [])]
        estimates = np.array([self._linear.held_out, *(fit.held_out for fit in fits)])
        losses = self._runs.losses(estimates).mean(1)
        losses[-1] *= POOLING if has_network else 1
        shares = shares_by_loss(losses, BLEND)
        # The linear estimate is there anyway, and the best two of the rest stay so that they can disagree.
        is_kept = np.r_[True, shares[1:] >= min(LEAST_SHARE, np.sort(shares[1:])[-2])]
        learners = tuple(fit.model for fit, kept in zip(fits, is_kept[1:], strict=True) if kept)
        panel = Panel(self._axes, learners, shares[is_kept] / shares[is_kept].sum())
        return Fit(Committee(self._linear.model, panel), estimates[is_kept])

    @cached_property
    def _linear(self) -> Fit[Panel]:
        # No fixed filter can serve both a cold start and a long run, so these learn the long run.
        axes = _principal_axes(self.runs, LINEAR_CHANNELS)
        runs = replace(self.runs, inputs=_along(self.runs.inputs, axes), weights=self.runs.stakes)
        channels = runs.inputs.shape[1]
        banks = [Bank.laguerre(span, np.clip(LINEAR_FEATURES // channels, 2, 16)) for span in LAGUERRE_SPANS]
        fits = [
            fit_linear(runs, bank) for bank in banks + ([identified(runs, ORDER)] if channels <= FEW_CHANNELS else [])
        ]
        shares = shares_by_loss(np.array([runs.losses(fit.held_out).mean() for fit in fits]), SHARPNESS)
        kept = np.flatnonzero(shares > 2 * LEAST_SHARE)
        panel = Panel(axes, tuple(fits[k].model for k in kept), shares[kept] / shares[kept].sum())
        return Fit(panel, weighted(panel.shares, [fits[k].held_out for k in kept]))

    @cached_property
    def _axes(self) -> Array | None:
        return _principal_axes(self.runs, CURVED_CHANNELS)

    @cached_property
    def _runs(self) -> Runs:
        inputs = _joined(_along(self.runs.inputs, self._axes), self._linear.held_out, self.coldness)
        return replace(self.runs, inputs=inputs)

    @cached_property
    def _curved(self) -> list[Fit[Learner]]:
        runs = self._runs
        size = int(np.clip(CURVED_FEATURES // runs.inputs.shape[1], 4, 10))
        averages = Bank.averages(np.geomspace(1, np.clip(np.count_nonzero(runs.stakes) / 15, 4, LONGEST_SPAN), size))
        recent = Bank.laguerre(3, size)
        spreads = recent(runs.inputs, runs.fresh)[0].reshape(len(runs.inputs), size, -1).std((0, 2))
        recent = recent.scaled(0.8 ** np.arange(size) / (spreads + 1e-6))
        forest, held_out = fit_forest(runs, averages(runs.inputs, runs.fresh)[0])
        return [fit_kernel(runs, averages), fit_kernel(runs, recent), Fit(Filtered(averages, forest), held_out)]

    @cached_property
    def _network(self) -> Fit[Learner]:
        """Its inputs are jittered by the error that the others leave, so a noisier problem is regularised more."""
        least = min(self._runs.losses(fit.held_out).mean() for fit in (self._linear, *self._curved))
        return fit_network(self._runs, np.sqrt(least))


def weighted(shares: Array, estimates: Sequence[Array] | Array) -> Array:
    return np.asarray(sum(share * one for share, one in zip(shares.tolist(), estimates, strict=True)))


def _joined(inputs: Array, guess: Array, coldness: Array) -> Array:
    """The guess is scaled to weigh about half as much as all the inputs."""
    weight = max(inputs.shape[1] / (2 * guess.shape[1]), 1) ** 0.5
    return np.concatenate([inputs, weight * guess, 0.5 * coldness.sum(1, keepdims=True)], 1, dtype=np.float32)


def _principal_axes(runs: Runs, most: int) -> Array | None:
    """Scaled so that the components have unit variance on average."""
    if runs.inputs.shape[1] <= most:
        return None
    _, sizes, axes = np.linalg.svd(sample := runs.inputs[runs.sample(2000)], full_matrices=False)
    return np.ascontiguousarray(axes[:most].T * np.sqrt(len(sample) / ((sizes[:most] ** 2).mean() + 1e-9)))[None]


def _along(inputs: Array, axes: Array | None) -> Array:
    return inputs if axes is None else by_fold(inputs[:, None], axes)[:, 0]
