"""From the learners' estimates to a density, whose width is learned from their held-out errors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import nnls

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.tags import stored
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import lift, wrap_where
from kbfilter.filters.decoder.committee import weighted
from kbfilter.regression.noise import fit_noise
from kbfilter.regression.sequence.forest import Forest, fit_forest
from kbfilter.regression.sequence.learner import Runs, with_ones

FEW_VALUES, MOST_CLASSES = 6, 24
CLASS_BLUR = 0.01  # the spread of a component that sits on a class
LEAST_SPREAD = 1e-4
SPREAD_LEAF = 30
FLOORS, POWERS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3), (0.8, 1.0, 1.3, 1.7, 2.2, 3.0)


@stored("decoder-targets")
@dataclass(frozen=True)
class Targets:
    """What is regressed: each continuous coordinate (an angle as its cosine and sine), then a flag for each class.

    A class is a combination of values of the coordinates that take only a few.
    """

    is_continuous: Array  # (coordinate,)
    angles: Array  # (continuous coordinate,)
    classes: Array  # (class, coordinate), 0 in the continuous ones; there is a single class if all are continuous

    @classmethod
    def fit(cls, states: Array, angles: Array, is_discrete: Array) -> "Targets":
        is_few = np.array([len(np.unique(column)) <= FEW_VALUES for column in states.T])
        is_few &= len(np.unique(states * is_few, axis=0)) <= MOST_CLASSES
        is_few |= is_discrete
        return cls(~is_few, angles[~is_few], np.unique(states * is_few, axis=0))

    def encode(self, states: Array) -> Array:
        flags = self.flags(states)[:, : len(self.classes) * (len(self.classes) > 1 or not len(self.angles))]
        return np.hstack([lift(states[:, self.is_continuous].T, self.angles).T, 2 * flags - 2 / len(self.classes)])

    def flags(self, states: Array) -> Array:
        return np.asarray(((states * ~self.is_continuous)[:, None] == self.classes).all(2))

    def values(self, estimates: Array) -> Array:
        """The continuous coordinates (..., coordinate) that `estimates` (..., output) stand for."""
        values = estimates[..., : len(self.angles)].astype(float)
        if self._sines.stop > self._sines.start:
            values[..., self.angles] = np.arctan2(estimates[..., self._sines], values[..., self.angles])
        return values

    def votes(self, estimates: Array) -> Array:
        return np.asarray(estimates[:, self._sines.stop :].astype(float) / 2 + 1 / len(self.classes))

    def difference(self, a: Array, b: Array) -> Array:
        return wrap_where(self.angles, a - b) if self._sines.stop > self._sines.start else a - b

    @cached_property
    def _sines(self) -> slice:
        return slice(len(self.angles), len(self.angles) + int(self.angles.sum()))


@stored("decoder-spread")
@dataclass(frozen=True)
class Spread:
    """The scale of the error is c · local^a · (usual + disagreement)^b in each coordinate.

    `local` is what a forest expects from the estimate itself. The learners' disagreement grows on inputs unlike any
    in training, which is what lets the error bars widen on a bad day.
    """

    forest: Forest
    usual: Array  # (coordinate,) a typical squared disagreement
    powers: Array  # a, b
    level: Array  # (coordinate,) c

    @classmethod
    def fit(cls, runs: Runs, centres: Array, disagreements: Array, errors: Array) -> tuple["Spread", Array]:
        """Also returns the held-out scales. The powers are fitted by a gamma regression of the errors' sizes."""
        rows, sizes = runs.sample(8000), abs(errors) + LEAST_SPREAD
        typical, usual = sizes[rows].mean(0), np.median(disagreements[rows], 0) + LEAST_SPREAD**2
        roots = replace(runs, targets=np.sqrt(sizes / typical).astype(np.float32))
        forest, local = fit_forest(roots, centres.astype(np.float32), SPREAD_LEAF)
        logs = np.log(np.stack([local, usual + disagreements], 2))
        design, powers = (logs[rows] - logs[rows].mean(0)).reshape(-1, 2), np.zeros(2)
        for _ in range(8):
            ratios = sizes[rows] / np.exp(logs[rows] @ powers)
            step = design.T @ (ratios / ratios.mean(0) - 1).clip(max=10).ravel()
            powers = (powers + 0.7 * solve_positive(design.T @ design + np.eye(2), step)).clip([0, 0.1], [2.5, 0.5])
        scales = np.exp(logs @ powers)
        level = np.sqrt(((sizes / scales)[rows] ** 2).mean(0))
        return cls(forest, usual, powers, level), level * scales

    def __call__(self, centres: Array, disagreements: Array) -> Array:
        a, b = self.powers.tolist()
        return np.asarray(self.level * self.forest(centres.astype(np.float32)) ** a * (self.usual + disagreements) ** b)


@stored("decoder-readout")
@dataclass(frozen=True)
class Readout:
    targets: Targets
    spread: Spread | None  # None where no coordinate is continuous
    noise: Mixture  # in units of the spread, over all the coordinates
    variances: Array  # (continuous coordinate,) of the training states
    floor: float  # the chance of a class goes as (vote + floor)^power
    power: float
    ignorance: Array  # (span,) the share of the state's variance that each kind of coldness leaves unexplained

    @classmethod
    def fit(
        cls, targets: Targets, runs: Runs, states: Array, coldness: Array, shares: Array, estimates: Array
    ) -> "Readout":
        """`estimates` (learner, row, output) are held out."""
        mean, centres, disagreements = _consensus(targets, shares, estimates)
        rows, losses = runs.sample(8000), ((mean - runs.targets) ** 2).mean(1)
        known = runs.weights > 0
        fitted = nnls(with_ones(coldness[known, 1:]), losses[known] / (runs.targets[rows].var(0).mean() + 1e-12))[0][
            :-1
        ]
        fitted /= max(fitted.sum(), 1)
        ignorance = np.r_[1 - fitted.sum(), fitted]  # with the present row unseen too, nothing is known
        floor, power = _class_calibration(targets.votes(mean[rows]), targets.flags(states[rows]))
        size, free = states.shape[1], np.flatnonzero(targets.is_continuous)
        noise = Mixture(np.ones((1, 1)), np.zeros((1, 1, size)), CLASS_BLUR**2 * np.eye(size)[None, None])
        variances = np.where(targets.angles, np.pi**2 / 3, states[rows][:, free].var(0))
        if not len(free):
            return cls(targets, None, noise, variances, floor, power, ignorance)
        errors, excess = targets.difference(states[:, free], centres), (coldness @ ignorance)[:, None] * variances
        warm = runs.weights / (1 + excess.mean(1) / ((errors[rows] ** 2).mean() + 1e-12)) ** 2
        spread, scales = Spread.fit(replace(runs, weights=warm / warm.max()), centres, disagreements, errors)
        shape = fit_noise((errors / np.sqrt(_variances(scales, variances) + excess))[rows].T)
        means, covariances = (part.repeat(shape.components, 1) for part in (noise.means, noise.covariances))
        means[..., free], covariances[..., free[:, None], free] = shape.means - shape.mean(), shape.covariances
        return cls(targets, spread, Mixture(shape.weights, means, covariances), variances, floor, power, ignorance)

    def __call__(self, coldness: Array, shares: Array, estimates: Array) -> Mixture:
        targets, noise, unknown = self.targets, self.noise, self.unknown(coldness)
        mean, centres, disagreements = _consensus(targets, shares, estimates)
        places, scales = np.zeros((len(mean), noise.size)), np.ones((len(mean), 1, noise.size))
        if self.spread is not None:
            variances = _variances(self.spread(centres, disagreements), self.variances) + unknown * self.variances
            places[:, targets.is_continuous], scales[:, 0, targets.is_continuous] = centres, np.sqrt(variances)
        weights, means = noise.weights.repeat(len(mean), 0), places[:, None] + scales * noise.means
        covariances = noise.covariances * (scales[..., None] * scales[..., None, :])
        if (count := len(targets.classes)) > 1:
            chances = (1 - unknown) * _chances(targets.votes(mean), self.floor, self.power) + unknown / count
            weights, covariances = weights[:, None] * chances[..., None], np.tile(covariances, (1, count, 1, 1))
        means = (means[:, None] + targets.classes[:, None]).reshape(len(mean), -1, noise.size)
        return Mixture(weights.reshape(len(mean), -1), means, covariances)

    def unknown(self, coldness: Array) -> Array:
        """(row, 1) the share of the state's variance that is unknown for want of readings."""
        return np.asarray((coldness * self.ignorance).sum(1, keepdims=True))

    def without(self, fold: int) -> "Readout":
        return replace(self, spread=self.spread and replace(self.spread, forest=self.spread.forest.without(fold)))


def _consensus(targets: Targets, shares: Array, estimates: Array) -> tuple[Array, Array, Array]:
    """The mean estimate, the continuous coordinates that it stands for, and the learners' variance about those."""
    centres = targets.values(mean := weighted(shares, estimates))
    return mean, centres, weighted(np.sqrt(shares), targets.difference(targets.values(estimates), centres) ** 2)


def _variances(scales: Array, most: Array) -> Array:
    """A power law has no limit, but an estimate should not do worse than the mean of the training states."""
    return np.asarray(np.minimum(scales**2, most + LEAST_SPREAD**2))


def _chances(votes: Array, floor: float, power: float) -> Array:
    odds = (votes.clip(0, 1) + floor) ** power
    return np.asarray(odds / odds.sum(1, keepdims=True))


def _class_calibration(votes: Array, flags: Array) -> tuple[float, float]:
    """The floor and the power with the best log score, as if one more row in 500 had been of any class."""
    if flags.shape[1] == 1:
        return 1.0, 1.0
    options, counts = [(floor, power) for floor in FLOORS for power in POWERS], flags + 0.002 / flags.shape[1]
    return max(options, key=lambda option: (counts * np.log(_chances(votes, *option))).sum())
