"""Several learners of different kinds, averaged by their held-out errors.

Linear filters come first. Their guess can be one more input to the others, which then need to learn only what is not
linear: the direction that matters among hundreds of channels, or a resonance, comes to them ready made. But those that
lean on it also share its faults. So one learner is fitted both with it and without, and the rest follow the better.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.banks import Bank, Filtered, identified
from kbfilter.regression.sequence.forest import fit_forest
from kbfilter.regression.sequence.increments import fit_summed
from kbfilter.regression.sequence.kernel import fit_kernel
from kbfilter.regression.sequence.learner import Fit, Learner, Runs, by_fold, shares_by_covariance, shares_by_loss
from kbfilter.regression.sequence.linear import SHARPNESS, fit_linear
from kbfilter.regression.sequence.recurrent import fit_network

LINEAR_CHANNELS, CURVED_CHANNELS = 256, 48  # more are cut to their principal components
LINEAR_FEATURES, CURVED_FEATURES = 320, 256
LAGUERRE_SPANS = (1, 3, 10, 30)
ORDER, FEW_CHANNELS = 8, 16  # poles are identified only for few channels
LAGS = 6  # on which an increment may depend
LONGEST_SPAN = 150
FRESH_ERROR = 0.3  # each learner is taken to make this much more squared error on a new run, in a way of its own
LEAST_SHARE = 0.05
CONSOLATION = 0.01  # shared among all, so that those which earn nothing can still be ranked, and can disagree
POOLING = 0.9  # discounts the network's held-out loss, as it gains most from averaging the folds' models
JITTER = 0.4  # of the network's inputs, as a share of the error that the others leave

Memories = tuple[Array | None, ...]


@stored("unguided-learner")
@dataclass(frozen=True)
class Unguided:
    """A learner that is not shown the linear guess, which is the last of the inputs."""

    learner: Learner
    width: int

    def __call__(self, inputs: Array, fresh: Array, memory: Array | None) -> tuple[Array, Array]:
        return self.learner(np.ascontiguousarray(inputs[:, : self.width]), fresh, memory)

    def without(self, fold: int) -> "Unguided":
        return replace(self, learner=self.learner.without(fold))

    @property
    def products(self) -> int:
        return self.learner.products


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
        discounts = np.sqrt(np.r_[np.ones(len(fits)), POOLING if has_network else 1])
        products = self.runs.error_products(estimates) * np.outer(discounts, discounts)
        shares = shares_by_covariance(products + FRESH_ERROR * np.diag(products.diagonal()))
        shares += CONSOLATION * shares_by_loss(products.diagonal(), 1)
        # The linear estimate is there anyway, and the best two of the rest stay so that they can disagree.
        is_kept = np.r_[True, shares[1:] >= min(LEAST_SHARE, np.sort(shares[1:])[-2])]
        learners = tuple(fit.model for fit, kept in zip(fits, is_kept[1:], strict=True) if kept)
        panel = Panel(self._axes, learners, shares[is_kept] / shares[is_kept].sum())
        return Fit(Committee(self._linear.model, panel), estimates[is_kept])

    @cached_property
    def _linear(self) -> Fit[Panel]:
        # No fixed filter can serve both a cold start and a long run, so these learn the long run.
        axes = principal_axes(self.runs, LINEAR_CHANNELS)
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
        return principal_axes(self.runs, CURVED_CHANNELS)

    @cached_property
    def _runs(self) -> Runs:
        inputs = _joined(_along(self.runs.inputs, self._axes), self._linear.held_out, self.coldness)
        return replace(self.runs, inputs=inputs)

    @cached_property
    def _twins(self) -> list[Fit[Learner]]:
        return [self._fitted(_kernel_on_recent, is_guided) for is_guided in (False, True)]

    @cached_property
    def _is_guided(self) -> bool:
        return self._loss(self._twins[1]) < self._loss(self._twins[0])

    @cached_property
    def _curved(self) -> list[Fit[Learner]]:
        others = [self._fitted(fit, self._is_guided) for fit in (_kernel_on_averages, _forest)]
        return [*self._twins, *others, *self._summed]

    @cached_property
    def _summed(self) -> list[Fit[Learner]]:
        outputs = self.runs.targets.shape[1]
        scale = _guess_scale(self._runs.inputs.shape[1] - outputs - 1, outputs)
        lags = Bank.orthonormal([0.0] * min(_bank_size(self._runs), LAGS))
        return [fit_summed(self._runs, scale, lags, fit_kernel)]

    @cached_property
    def _network(self) -> Fit[Learner]:
        """A noisier problem is regularised more."""
        least = min(map(self._loss, (self._linear, *self._curved)))
        return self._fitted(lambda runs: fit_network(runs, JITTER * np.sqrt(least)), self._is_guided)

    def _fitted(self, fit: Callable[[Runs], Fit[Learner]], is_guided: bool) -> Fit[Learner]:
        if is_guided:
            return fit(self._runs)
        inputs = np.ascontiguousarray(self._runs.inputs[:, : -self.runs.targets.shape[1]])
        learner, held_out = fit(replace(self.runs, inputs=inputs))
        return Fit(Unguided(learner, inputs.shape[1]), held_out)

    def _loss(self, fit: Fit[object]) -> float:
        return float(self.runs.losses(fit.held_out).mean())


def weighted(shares: Array, estimates: Sequence[Array] | Array) -> Array:
    return np.asarray(sum(share * one for share, one in zip(shares.tolist(), estimates, strict=True)))


def _kernel_on_recent(runs: Runs) -> Fit[Learner]:
    recent = Bank.laguerre(3, size := _bank_size(runs))
    spreads = recent(runs.inputs, runs.fresh)[0].reshape(len(runs.inputs), size, -1).std((0, 2))
    return fit_kernel(runs, recent.scaled(0.8 ** np.arange(size) / (spreads + 1e-6)))


def _kernel_on_averages(runs: Runs) -> Fit[Learner]:
    return fit_kernel(runs, _averages(runs))


def _forest(runs: Runs) -> Fit[Learner]:
    averages = _averages(runs).opened(runs)
    forest, held_out = fit_forest(runs, averages(runs.inputs, runs.fresh)[0])
    return Fit(Filtered(averages, forest), held_out)


def _averages(runs: Runs) -> Bank:
    longest = np.clip(np.count_nonzero(runs.stakes) / 15, 4, LONGEST_SPAN)
    return Bank.averages(np.geomspace(1, longest, _bank_size(runs)))


def _bank_size(runs: Runs) -> int:
    return int(np.clip(CURVED_FEATURES // runs.inputs.shape[1], 4, 10))


def _joined(inputs: Array, guess: Array, coldness: Array) -> Array:
    weight = _guess_scale(inputs.shape[1], guess.shape[1])
    return np.concatenate([inputs, 0.5 * coldness.sum(1, keepdims=True), weight * guess], 1, dtype=np.float32)


def _guess_scale(inputs: int, outputs: int) -> float:
    """So that the guess weighs about half as much as all the inputs."""
    return float(max(inputs / (2 * outputs), 1) ** 0.5)


def principal_axes(runs: Runs, most: int) -> Array | None:
    """Scaled so that the components have unit variance on average."""
    if runs.inputs.shape[1] <= most:
        return None
    _, sizes, axes = np.linalg.svd(sample := runs.inputs[runs.sample(2000)], full_matrices=False)
    return np.ascontiguousarray(axes[:most].T * np.sqrt(len(sample) / ((sizes[:most] ** 2).mean() + 1e-9)))[None]


def _along(inputs: Array, axes: Array | None) -> Array:
    return inputs if axes is None else by_fold(inputs[:, None], axes)[:, 0]
