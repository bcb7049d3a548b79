"""The decoder: a kernel Bayes filter whose kernel is learned (after Xu, Chen, Doucet and Gretton 2022).

Other filters model how the state moves and what the sensor makes of it. A decoder's learners regress the state directly
on the history of the readings. That needs more examples, but assumes less. So it wins where the readings cause the
state (a pump fills a tank), where the sensor has a slow life of its own (a battery's voltage), and where many channels
share noise that no model of ours describes.

The learners only supply features. The belief is an embedding whose atoms are their held-out errors, placed around the
estimate and weighted by kernel Bayes' rule on those features. Hidden processes carry the error from row to row, and a
regression on later innovations smooths the estimate.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import USUAL_KERNEL, Belief, Rows
from kbfilter.embeddings.errors import ErrorEmbedding
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.space import wrap_where
from kbfilter.filters.decoder.errors import HiddenErrors, prior_as_readings
from kbfilter.filters.known import EXACT
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.decoder.lookahead import Lookahead
from kbfilter.models.decoder.regression import Regressed
from kbfilter.models.decoder.targets import Targets
from kbfilter.recovery.residuals import Residuals
from kbfilter.regression.processes import Moments

WARM_UP = 2500  # its rows are cheap, and what it learned of long memory should show in its trials


class Regression(Protocol):
    """See `HistoryRegression`."""

    @property
    def targets(self) -> Targets: ...

    @property
    def cost(self) -> float: ...

    def start(self) -> Any: ...

    def run(self, memory: Any, rows: Rows) -> tuple[Regressed, Any]: ...

    def observe(self, memory: Any, rows: Rows, seed: int) -> Iterator[Array]: ...

    def without(self, fold: int) -> Self: ...


@stored("decoder-state")
@dataclass(frozen=True)
class DecoderState:
    memory: Any  # the regression's
    errors: Moments | None = None  # None until something is known of them
    prior: Belief | None = None  # until the first row


@stored("decoder")
@dataclass(frozen=True)
class Decoder(Filter[DecoderState]):
    regression: Regression
    embedding: ErrorEmbedding
    loadings: Array  # (entry, process); see `HiddenErrors`
    persistence: Array  # (process + entry,)
    training: Moments  # of the true entries
    lookahead: Lookahead | None
    kernel: Kernel = USUAL_KERNEL
    has_likelihood: bool = True  # one from an older file has none
    heeds_known_states = splits_steps = extrapolates = True
    has_sensor = False

    def start(self, prior: Belief | None) -> DecoderState:
        return DecoderState(self.regression.start(), None, prior)

    def run(self, state: DecoderState, rows: Rows) -> tuple[Trace, DecoderState]:
        regressed, memory = self.regression.run(state.memory, rows)
        errors = self._errors(regressed, rows)
        latest = None
        means, covariances = errors.stationary()
        if _is_informed(state, rows):
            for row, latest in enumerate(self._filtered(state, regressed, errors)):
                means[row], covariances[row] = errors.at(row, latest)
        cloud = self._cloud(regressed, rows, *errors.pinned(means, covariances))
        return Trace(cloud, regressed.log_likelihood), DecoderState(memory, latest)

    def smooth(self, state: DecoderState, rows: Rows, lag: int | None) -> Trace:
        regressed = self._looked_ahead(state, rows, lag)
        errors = self._errors(regressed, rows)
        means, covariances = errors.stationary()
        if _is_informed(state, rows):
            means, covariances = errors.moments(errors.smoothed(list(self._filtered(state, regressed, errors)), lag))
        return Trace(self._cloud(regressed, rows, *errors.pinned(means, covariances)), regressed.log_likelihood)

    def sample_paths(self, state: DecoderState, rows: Rows, count: int, rng: np.random.Generator) -> Array:
        """Paths of the hidden errors, each step of which is carried to the same quantile of the smoothed belief."""
        regressed = self._looked_ahead(state, rows, None)
        errors = self._errors(regressed, rows)
        filtered = list(self._filtered(state, regressed, errors))
        means, covariances = errors.moments(errors.smoothed(filtered, None))
        gaps = errors.paths(filtered, count, rng) - means[:, None]
        scores = np.linalg.solve(_roots(covariances), gaps.mT).mT.clip(-8, 8)
        size = self._targets.size  # the first vote's error picks the class, and a high one favours its own
        cloud = self._cloud(regressed, rows, *errors.pinned(means, covariances))
        return cloud.points_at(scores[..., :size], -scores[..., size if self._targets.votes else 0])

    def most_probable_path(self, state: DecoderState, rows: Rows) -> Array:
        """The likeliest path of the hidden errors, which is carried to each smoothed belief's median."""
        cloud = self.smooth(state, rows, None).cloud
        assert isinstance(cloud, Residuals)
        likeliest = replace(cloud, chances=np.eye(len(cloud.classes))[cloud.chances.argmax(1)])
        return likeliest.points_at(np.zeros((len(rows), 1, self._targets.size)), np.zeros((len(rows), 1)))[:, 0]

    def observe(self, state: DecoderState, rows: Rows, seed: int) -> Iterator[Belief]:
        return map(Belief.even, self.regression.observe(state.memory, rows, seed))

    def without(self, fold: int) -> "Decoder":
        return replace(self, regression=self.regression.without(fold), embedding=self.embedding.without(fold))

    @property
    def has_density(self) -> bool:
        return self.has_likelihood

    @property
    def warm_up(self) -> int:
        return WARM_UP

    @property
    def cost(self) -> float:
        return self.regression.cost

    def _looked_ahead(self, state: DecoderState, rows: Rows, lag: int | None) -> Regressed:
        """A row within a step takes the correction of the last whole one."""
        regressed = self.regression.run(state.memory, rows)[0]
        if self.lookahead is None:
            return regressed
        steps = np.flatnonzero(regressed.is_whole)
        runs = np.isinf(rows.elapsed).cumsum()[steps]
        places = np.arange(len(steps))
        ends = np.minimum(
            runs.searchsorted(runs, "right"), steps.searchsorted(steps + (len(rows) if lag is None else lag), "right")
        )
        corrections, remaining = self.lookahead(
            regressed.estimates[steps], regressed.inputs[steps], places - runs.searchsorted(runs), ends - 1 - places
        )
        latest = regressed.is_whole.cumsum() - 1
        return regressed._replace(
            estimates=regressed.estimates + corrections[latest],
            deviations=regressed.deviations * np.sqrt(remaining[latest]),
        )

    def _errors(self, regressed: Regressed, rows: Rows) -> HiddenErrors:
        extra = np.sqrt(regressed.ignorance * self._variances)
        known = None if rows.known is None else self._targets.errors(rows.known, regressed.estimates)
        return HiddenErrors(self.loadings, self.persistence, regressed.deviations, extra, rows.elapsed, known)

    def _filtered(self, state: DecoderState, regressed: Regressed, errors: HiddenErrors) -> Iterator[Moments]:
        if state.prior is None:
            return errors.filtered(state.errors, None)
        estimate = regressed.estimates[0]
        angles = self._targets.entry_angles
        atoms = state.prior.as_points()
        prior = self._targets.moments(atoms.points.T.astype(float), atoms.weights.astype(float))
        # Relative to the estimate. On a circle the training distribution has no centre, so it takes the prior's.
        mean = wrap_where(angles, prior.mean - estimate)
        training = Moments(np.where(angles, mean, self.training.mean - estimate), self.training.covariance)
        return errors.filtered(state.errors, prior_as_readings(Moments(mean, prior.covariance), training))

    def _cloud(self, regressed: Regressed, rows: Rows, means: Array, covariances: Array) -> Residuals:
        """The sum rule moves the atoms to the errors' `means` and stretches them to their `covariances`."""
        targets, size = self._targets, self._targets.size
        estimates = regressed.estimates + means
        unknown = regressed.ignorance[:, -1:]  # of the last vote, if there are classes
        chances = (1 - unknown) * targets.chances(estimates) + unknown / len(targets.classes)
        if rows.known is not None:
            allowed = targets.allowed(rows.known)
            chances = chances * (allowed | ~allowed.any(1, keepdims=True))
            chances /= chances.sum(1, keepdims=True)
        roots = _roots(covariances[:, :size, :size])
        return Residuals(
            estimates[:, :size], roots, regressed.features, chances, self.embedding,
            targets.is_continuous, targets.classes, self.kernel,
        )  # fmt: skip

    @property
    def _targets(self) -> Targets:
        return self.regression.targets

    @cached_property
    def _variances(self) -> Array:
        return np.asarray(self.training.covariance.diagonal())


def _is_informed(state: DecoderState, rows: Rows) -> bool:
    """Whether a prior or a known state has said anything of the errors."""
    return not (state.errors is None and state.prior is None and rows.known is None)


def _roots(covariances: Array) -> Array:
    """Cholesky factors. A known coordinate has next to no variance, which rounding must not make negative."""
    identity = np.eye(covariances.shape[1])
    return np.linalg.cholesky(covariances * (1 + 1e-9 * identity) + EXACT * identity)
