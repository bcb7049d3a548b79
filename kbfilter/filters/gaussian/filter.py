"""The filter on Gaussian atoms. The package's docstring explains it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from kbfilter.core.arrays import Array, pad_to
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, Belief, Rows
from kbfilter.embeddings.kernels import Kernel, standard_kernel
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.filters.gaussian import priors, reduction, steps
from kbfilter.filters.gaussian.backward import Link, choose, scatter
from kbfilter.filters.gaussian.conditioning import conditioned
from kbfilter.filters.recursive import Latest, Reversible
from kbfilter.models.hidden import MotionErrors, SensorErrors
from kbfilter.models.invariants import Invariants
from kbfilter.models.moments import MotionMoments, SensorMoments
from kbfilter.models.motion import TETHER
from kbfilter.recovery.cloud import Gaussians

SPLIT_ROUNDS = 3
FAR_SHARE = 0.01
FARTHEST = 1e4
WIDEST_STATE, WIDEST_MEMORY = 0.8, 2.0  # training spreads; sigma points beyond the data inflate a forecast of chaos
WIDEST_ANGLE = 1.5  # radians; sigma points any further out would meet round the back
DRAWS = 2048
FREEDOM_PRICE = 0.4  # nats a row; a belief that ignores the invariants can always soak up a little of a sensor's error
MOST_GAIN, MOST_LOG_ODDS = 2.0, 12.0  # nats that one row may count for, and all rows together

Atoms = tuple[Array, Array, Array]  # weights (atom,), means (atom, n), covariances (atom, n, n)
Model = Callable[[Array], tuple[Array, Array]]  # from points to centres and spreads
Evidence = tuple[Array, Array, Array]  # the channels present, (2, channel) values and extra noise, the control


@stored("gaussian-atoms")
@dataclass(slots=True)
class GaussianAtoms(Belief):
    covariances: Array = field(kw_only=True)
    misses: int = field(default=0, kw_only=True)  # how many wild observations have come in a row
    freedom: float = field(default=-MOST_LOG_ODDS, kw_only=True)  # the log odds that the invariants no longer hold
    rival: "GaussianAtoms | None" = field(default=None, kw_only=True)  # the belief under the less likely of the two

    @property
    def atoms(self) -> Atoms:
        return self.weights, self.points.T, self.covariances


@stored("gaussian-filter")
@dataclass(frozen=True)
class GaussianFilter(Reversible[GaussianAtoms]):
    motion: MotionMoments
    motion_errors: MotionErrors
    sensor: SensorMoments
    sensor_errors: SensorErrors
    space: Space
    usual: Mixture  # the training prior of the coordinates that the model sees
    far: Mixture | None  # where to look for a target that is beyond the training states
    is_tethered: Array  # (coordinate,) see `LearnedMotion`
    splits: int  # atoms split only while there are fewer than this
    power: float = 1.0
    invariants: Invariants | None = None
    memory_range: Array | None = None  # (2, memory), where beyond it the sensor is blind and could not bring it back
    heeds_extra_noise = heeds_known_states = splits_steps = True

    @property
    def warm_up(self) -> int:
        return 150 if self._persistence.any() else max(25, 5 * self.space.size)

    @property
    def cost(self) -> float:
        channels, width = len(self.sensor.angles), len(self._angles)
        models = (2 * self._seen + 1) * (self.motion.cost + self.sensor.bank.cost)
        return 40 + (1 + self.splits / 4) * (1.5 * models + width**2 * (channels + 5) / 1500)

    @property
    def extrapolates(self) -> bool:
        return self.sensor.extrapolates

    def without(self, fold: int) -> Self:
        return replace(self, motion=self.motion.without(fold), sensor=self.sensor.without(fold))

    def first(self, prior: Belief | None) -> GaussianAtoms:
        if prior is None:
            return self._belief(self._with_hidden(self.usual), self.sensor_errors.patience)
        return self._belief(self._with_hidden(priors.users_prior(prior, self.usual, self._angles)), 0)

    def predict(self, belief: GaussianAtoms, control: Array, elapsed: float, row: int) -> GaussianAtoms:
        predicted = self._belief(self._advance(belief, control, elapsed)[1], belief.misses)
        predicted.freedom = belief.freedom
        predicted.rival = belief.rival and self._lean.predict(belief.rival, control, elapsed, row)
        return predicted

    def prepare(self, rows: Rows) -> Iterator[Evidence]:
        readings = np.zeros((len(rows), 2, len(self.sensor.angles)))
        readings[:, 0] = self.sensor.readings(rows.observations)
        if rows.extra_noise is not None:
            readings[:, 1] = rows.extra_noise[:, self.sensor.channels]
        present = (row.nonzero()[0] for row in readings[:, 0] == readings[:, 0])
        return zip(present, readings, rows.controls, strict=True)

    def update(self, belief: GaussianAtoms, evidence: Evidence) -> tuple[GaussianAtoms, float]:
        """Invariants may have held in training by chance. So a second belief ignores them, and the likelier leads."""
        if not self.invariants:
            return self._updated(belief, evidence, None)
        was_free = belief.freedom > 0
        own, own_fit = self._updated(belief, evidence, None if was_free else self.invariants)
        rival, rival_fit = self._lean._updated(belief.rival or belief, evidence, self.invariants if was_free else None)
        gain = own_fit - rival_fit if was_free else rival_fit - own_fit
        gain = min(max(gain, -MOST_GAIN), MOST_GAIN) - FREEDOM_PRICE * bool(len(evidence[0]))
        freedom = min(max(belief.freedom + gain, -MOST_LOG_ODDS), MOST_LOG_ODDS)
        if (freedom > 0) != was_free:
            own, rival = rival, own
        return replace(own, freedom=freedom, rival=rival), own_fit

    def _updated(
        self, belief: GaussianAtoms, evidence: Evidence, invariants: Invariants | None
    ) -> tuple[GaussianAtoms, float]:
        """After more wild observations than training ever saw in a row, fresh atoms compete with the old ones."""
        atoms, log_likelihood, misses = belief.atoms, 0.0, belief.misses
        if len(evidence[0]):
            atoms, log_likelihood, wild = self._corrected(atoms, evidence)
            misses = misses + 1 if wild >= 0.5 else 0
            if misses > self.sensor_errors.patience:
                atoms = self._with_restarts(atoms, log_likelihood, evidence)
        if invariants:
            atoms = self._constrained(atoms, invariants)
        if len(atoms[0]) > 1:
            count = len(belief.weights)
            room = count - 1 if count > self.splits else 2 * self.splits // 3  # a prior's many get time to disagree
            atoms = reduction.merge(*atoms, self._angles[: self._seen], room)
        return self._belief(atoms, misses), log_likelihood

    def condition(self, belief: GaussianAtoms, known: Array) -> GaussianAtoms:
        return replace(self._belief(conditioned(*belief.atoms, known, self._angles), 0), freedom=belief.freedom)

    def gather(self, beliefs: Iterable[GaussianAtoms], count: int) -> Gaussians:
        cloud = Gaussians.gather(list(beliefs), self.space.size)
        covariances = cloud.density.covariances
        covariances *= 1 + 1e-9 * np.eye(self.space.size)  # rounding must not leave one singular
        covariances += self._least_covariance
        return cloud

    def expect(self, belief: GaussianAtoms, control: Array, rng: np.random.Generator) -> Belief:
        errors, seen = self.sensor_errors, self._seen
        chosen = choose(np.repeat(belief.weights[:, None], DRAWS, 1), rng)
        states = scatter(belief.points.T[chosen], belief.covariances, chosen, rng).T
        centres, spreads = self.sensor(np.ascontiguousarray(states[:seen]), control)
        components = [shape[choose(np.repeat(shape[:, :1], DRAWS, 1), rng)] for shape in errors.shapes]
        fresh = np.array([rng.normal(own[:, 1], np.sqrt(own[:, 2])) for own in components])
        readings = np.full((self.sensor.bank.size, DRAWS), np.nan)
        hidden = states[len(states) - len(errors.persistence) :]
        readings[self.sensor.channels] = centres + spreads * (errors.loadings @ hidden + fresh)
        return Belief.even(readings)

    def backward(
        self, before: GaussianAtoms, predicted: GaussianAtoms, later: GaussianAtoms, control: Array, elapsed: float
    ) -> GaussianAtoms:
        return self._belief(self._link(before, control, elapsed).smoothed(later), 0)

    def sample_paths(self, state: Latest[GaussianAtoms], rows: Rows, count: int, rng: np.random.Generator) -> Array:
        return self._paths(state, rows, count, rng)

    def most_probable_path(self, state: Latest[GaussianAtoms], rows: Rows) -> Array:
        """Back from the heaviest last atom, by the likeliest step each time. With one atom that is exact."""
        return self._paths(state, rows, 1, None)[:, 0]

    def _paths(self, state: Latest[GaussianAtoms], rows: Rows, count: int, rng: np.random.Generator | None) -> Array:
        filtered, points = [step.filtered for step in self.steps(state, rows)], np.zeros(0)
        paths = np.empty((len(rows), count, self.space.size))
        for t, belief in reversed(list(enumerate(filtered))):
            if t + 1 == len(rows) or rows.elapsed[t + 1] == np.inf:
                chosen = choose(np.repeat(belief.weights[:, None], count, 1), rng)
                points = scatter(belief.points.T[chosen], belief.covariances, chosen, rng)
            else:
                points = self._link(belief, rows.controls[t + 1], rows.elapsed[t + 1]).earlier(points, rng)
            paths[t] = points[:, : self.space.size]
        return self.space.fold(paths)

    def _advance(self, belief: GaussianAtoms, control: Array, elapsed: float) -> tuple[Atoms, Atoms, Array]:
        """The atoms after any splitting, their predictions, and the covariance of the velocity with the former."""
        errors = self.motion_errors
        atoms, linear = self._linearised(belief.atoms, lambda at: self.motion(at, control, elapsed), *self._velocities)
        # Over part of a step, fresh noise adds its share of the variance.
        noise = errors.covariance if elapsed == 1 or self.motion.is_timed else errors.covariance / elapsed
        carried = self._whole_step if elapsed == 1 else self._carried(elapsed)
        means, covariances, cross = steps.advance(*atoms[1:], linear, errors.loadings, errors.mean, noise, *carried)
        return atoms, (atoms[0], means, covariances), cross

    def _corrected(self, atoms: Atoms, evidence: Evidence) -> tuple[Atoms, float, float]:
        (channels, readings, control), sensor, errors = evidence, self.sensor, self.sensor_errors
        atoms, linear = self._linearised(atoms, lambda at: sensor(at, control), channels, sensor.angles)
        weights, means, covariances, log_likelihood, wild = steps.correct(
            *atoms, linear, channels, readings, sensor.angles, errors.loadings, errors.shapes, self.power
        )
        return (weights, means, covariances), log_likelihood, wild

    def _linearised(self, atoms: Atoms, model: Model, outputs: Array, angles: Array) -> tuple[Atoms, Array]:
        """The atoms, split where the `model` bends across them and there is room, and its linear form on each."""
        for rounds_left in range(SPLIT_ROUNDS, -1, -1):
            points, roots = steps.sigma_points(atoms[1], atoms[2], self._seen)
            linear, loss = steps.linearise(*model(points), atoms[0], roots, outputs, angles)
            if not (loss > reduction.CURVED and rounds_left and len(roots) + 2 <= self.splits):
                break
            atoms = reduction.split(*atoms, roots, linear, self.splits)
        return atoms, linear

    def _constrained(self, atoms: Atoms, invariants: Invariants) -> Atoms:
        count, (points, roots) = len(invariants.forms), steps.sigma_points(atoms[1], atoms[2], self.space.size)
        every, flat, unit = np.arange(count), np.zeros(count, bool), np.array([[[1.0, 0.0, 1.0]]] * count)
        linear = steps.linearise(*invariants(points), atoms[0], roots, every, flat)[0]
        after = steps.correct(*atoms, linear, every, np.zeros((2, count)), flat, np.zeros((count, 0)), unit, 1.0)
        return atoms[0], after[1], after[2]

    def _with_restarts(self, atoms: Atoms, log_likelihood: float, evidence: Evidence) -> Atoms:
        options = [(atoms, log_likelihood)]
        for prior, share in ((self.usual, RESTART), (self.far, RESTART * FAR_SHARE)):
            if prior is not None:
                fresh, fit, wild = self._corrected(self._with_hidden(prior), evidence)
                is_found = fresh[2].diagonal(0, 1, 2).max() < priors.FAR / 1e3
                options += [(fresh, fit + np.log(share))] if is_found and wild < 0.5 else []
        shares = np.exp([fit - max(fit for _, fit in options) for _, fit in options])
        scaled = [(own[0] * share, *own[1:]) for (own, _), share in zip(options, shares / shares.sum(), strict=True)]
        weights, means, covariances = map(np.concatenate, zip(*scaled, strict=True))
        return weights, means, covariances

    def _link(self, before: GaussianAtoms, control: Array, elapsed: float) -> Link:
        atoms, (_, means, covariances), with_velocity = self._advance(before, control, elapsed)
        before = self._belief(atoms, 0)
        kept, gains = self._whole_step if elapsed == 1 else self._carried(elapsed)
        cross = kept[:, None] * before.covariances
        cross[:, : len(gains)] += gains[:, None] * with_velocity[:, np.arange(len(gains)) % self.space.size]
        return Link.of(before, means, covariances, cross, self._angles)

    def _belief(self, atoms: Atoms, misses: int) -> GaussianAtoms:
        weights, means, covariances = atoms
        reduction.confine(means, covariances, self._limits)
        return GaussianAtoms(means.T, weights, self._kernel, covariances=covariances, misses=misses)

    def _with_hidden(self, prior: Mixture) -> Atoms:
        used, width = prior.weights[0] > 0, len(self._angles)
        covariances = np.tile(np.eye(width), (used.sum(), 1, 1))
        covariances[:, : prior.size, : prior.size] = prior.covariances[0, used]
        return prior.weights[0, used].astype(float), pad_to(prior.means[0, used], width, 1, 0.0), covariances

    def _carried(self, elapsed: float) -> tuple[Array, Array]:
        """How much of each coordinate is kept, and how much of the velocity each visible one gains."""
        size, rates = self.space.size, np.array(self.motion.memory)
        kept = np.repeat((1 - rates) ** (1 if self.motion.is_timed else elapsed), size)
        return np.r_[np.ones(size), kept, self._persistence**elapsed], np.r_[np.full(size, elapsed), 1 - kept]

    @cached_property
    def _lean(self) -> "GaussianFilter":
        """For the rival belief, which one atom serves."""
        return replace(self, splits=1)

    @cached_property
    def _seen(self) -> int:
        return self.usual.size

    @cached_property
    def _whole_step(self) -> tuple[Array, Array]:
        return self._carried(1.0)

    @cached_property
    def _persistence(self) -> Array:
        return np.asarray(np.r_[self.motion_errors.persistence, self.sensor_errors.persistence])

    @cached_property
    def _angles(self) -> Array:
        return pad_to(self.space.angles, self._seen + len(self._persistence), 0, False)

    @cached_property
    def _velocities(self) -> tuple[Array, Array]:
        return np.arange(self.space.size), self.space.angles

    @cached_property
    def _limits(self) -> Array:
        """Of the means and variances. A coordinate that could feed its own growth stays near the training states."""
        seen, space = self._seen, self.space
        usual = np.where(self.is_tethered, np.sqrt(self.usual.covariance()[0].diagonal()), FARTHEST)
        spreads = usual * np.where(np.arange(seen) < space.size, WIDEST_STATE, WIDEST_MEMORY)
        middle, reach = self.usual.mean()[0], np.where(self._angles[:seen], np.inf, TETHER * usual)
        least, most = (
            np.outer([-np.inf, np.inf], np.ones(seen - space.size)) if self.memory_range is None else self.memory_range
        )
        low = np.maximum(middle - reach, np.r_[space.low, least])
        high = np.minimum(middle + reach, np.r_[space.high, most])
        return np.array([low, high, np.where(self._angles[:seen], WIDEST_ANGLE, spreads) ** 2])

    @cached_property
    def _least_covariance(self) -> Array:
        return np.asarray(self.motion_errors.jitter + 1e-14 * np.eye(self.space.size))

    @cached_property
    def _kernel(self) -> Kernel:
        """As wide as the finest atoms of the prior."""
        return standard_kernel(self.usual.detail[0, : self.space.size], self.space.angles)
