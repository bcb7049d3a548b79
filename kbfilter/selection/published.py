"""Build the published filters, and search for their bandwidths and ridges."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.belief import Transition, Update
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.kernels import Kernel, RadialKernel
from kbfilter.embeddings.space import TURN
from kbfilter.filters.filtering import Filter
from kbfilter.filters.published.atoms import TrainingAtoms, standard_kernel
from kbfilter.filters.published.bayes import BayesUpdate, ExampleObservations
from kbfilter.filters.published.kalman import KalmanSumRule
from kbfilter.filters.published.kalman_update import KalmanUpdate
from kbfilter.filters.published.modelled import HerdedSumRule, ModelSumRule
from kbfilter.filters.published.sum_rule import SumRule
from kbfilter.models.examples import Examples
from kbfilter.models.given import GivenMotion
from kbfilter.models.sensor import useful_channels
from kbfilter.selection.settings import PublishedRule, Settings
from kbfilter.selection.trials import Trial, Trials

MOST_ATOMS = 2000
SEARCH_ATOMS = 800
STATE_RANK, OBSERVATION_RANK = 200, 80
TOLERANCE = 1e-4
STRIDES = {"observation_bandwidth": 1.6, "state_bandwidth": 1.6, "observation_ridge": 4.0, "state_ridge": 5.0}


@dataclass
class Builder:
    """Builds filters on one set of atoms, reusing features between settings."""

    examples: Examples
    settings: Settings
    most_atoms: int
    thrift: float = 1.0  # a share of the usual ranks
    _features: dict[tuple[str, float | None], LowRankFeatures] = field(default_factory=dict)

    @cached_property
    def sources(self) -> Array:
        usable = self.examples.driven_arrivals() - 1 if self.settings.motion is None else self.examples.known
        return np.asarray(usable[scattered(len(usable), self.most_atoms)])

    @cached_property
    def readings(self) -> tuple[Array, Array]:
        """The useful channels, and each atom's reading on them. A gap is filled from the nearest state."""
        examples = self.examples
        states, known = examples.states[examples.known], examples.rows.observations[examples.known].astype(float)
        channels = useful_channels(known.T)
        values = examples.rows.observations[self.sources][:, channels].astype(float)
        for column, channel in zip(values.T, channels, strict=True):
            if (gaps := np.isnan(column)).any():
                seen = np.isfinite(known[:, channel])
                column[gaps] = known[seen, channel][KDTree(states[seen]).query(examples.states[self.sources[gaps]])[1]]
        return channels, values

    def first_guess(self, rule: PublishedRule) -> PublishedRule:
        guess = {
            "state_bandwidth": 0.7 * np.sqrt(self.examples.space.size),
            "observation_bandwidth": 0.65 * np.sqrt(max(len(self.readings[0]), 1)),
            "state_ridge": 8e-4,
            "observation_ridge": 1.5e-2,
        }
        free: dict[str, Any] = {name: float(value) for name, value in guess.items() if getattr(rule, name) is None}
        return replace(rule, **free)

    def build(self, rule: PublishedRule) -> Filter:
        assert rule.state_bandwidth and rule.observation_bandwidth and rule.state_ridge and rule.observation_ridge
        examples, (channels, values) = self.examples, self.readings
        states = examples.states[self.sources]
        kernel = standard_kernel(rule.state_bandwidth, examples.space.angles)
        features = self._fitted("state", rule.state_bandwidth, states, kernel, rule.rank, STATE_RANK)
        atoms = TrainingAtoms(np.ascontiguousarray(states.T), features, rule.state_ridge, examples.folds[self.sources])
        width = rule.observation_bandwidth
        features = self._fitted("reading", width, values, self._reading_kernel(width), rule.rank, OBSERVATION_RANK)
        seen = ExampleObservations(values, channels, len(examples.counts), features)
        transition = self._transition(atoms, rule)
        update: Update = BayesUpdate(seen, rule.observation_ridge, clipped=rule.name == "iw")
        if rule.name == "kalman":
            assert isinstance(transition, SumRule)
            transition, update = KalmanSumRule(transition), KalmanUpdate(seen, atoms, rule.observation_ridge)
        return Filter(transition, update, examples.space.size)

    def _reading_kernel(self, width: float) -> Kernel:
        channels, values = self.readings
        angles, own = self.examples.observation_angles[channels], self.settings.kernel
        # Counts arrive unscaled.
        widths = width * np.where(self.examples.counts[channels], values.std(0).clip(0.3), 1.0)
        if own is None or not len(channels):
            return standard_kernel(widths, angles)
        if not isinstance(own, RadialKernel):
            return own
        return type(own)(widths, period=np.where(angles, TURN, np.nan))

    def _transition(self, atoms: TrainingAtoms, rule: PublishedRule) -> Transition:
        motion, examples, later = self.settings.motion, self.examples, self.sources + 1
        if isinstance(motion, GivenMotion):
            has_closed_form = motion.covariance is not None and not examples.space.has_angles
            return ModelSumRule(atoms, motion) if has_closed_form else HerdedSumRule(atoms, motion, self.settings.seed)
        assert rule.state_bandwidth
        drives, joint = examples.drives(later), atoms.features
        width = 2 * rule.state_bandwidth
        if drives.shape[1]:
            widths = np.r_[np.full(len(atoms.points), rule.state_bandwidth), np.full(drives.shape[1], width)]
            kernel = standard_kernel(widths, np.r_[examples.space.angles, np.zeros(drives.shape[1], bool)])
            joint = self._fitted("joint", width, np.c_[atoms.points.T, drives], kernel, rule.rank, 2 * STATE_RANK)
        return SumRule(atoms, examples.states[later].T, drives.T, joint, width)

    def _fitted(
        self, role: str, width: float, points: Array, kernel: Kernel, rank: int | None, usual: int
    ) -> LowRankFeatures:
        if (role, width) not in self._features:
            limits = (rank, 1e-13) if rank else (int(usual * self.thrift), TOLERANCE)
            self._features[role, width] = LowRankFeatures.fit(points, kernel, *limits)
        return self._features[role, width]


def describe(rule: PublishedRule) -> str:
    widths = f"bandwidths {rule.state_bandwidth:.2g}, {rule.observation_bandwidth:.2g}"
    return f"{rule.name}, {widths}, ridges {rule.state_ridge:.1g}, {rule.observation_ridge:.1g}"


def screen_published(trials: Trials, settings: Settings) -> Trial:
    """One cheap untuned run, which shows whether the family deserves a search."""
    builder = Builder(trials.examples, settings, 600, thrift=0.5)
    rule = builder.first_guess(PublishedRule("iw"))
    return trials.run(describe(rule) + ", 600 atoms", builder.build(rule))


def tune_published(trials: Trials, settings: Settings, fixed: PublishedRule, rounds: int = 2) -> Trial:
    """Walk along each free setting in turn while the held-out error falls, with finer strides each round."""
    most_atoms = settings.atoms or MOST_ATOMS
    builder = Builder(trials.examples, settings, min(SEARCH_ATOMS, most_atoms))
    shorter = Trials(trials.examples, trials.runs, window=25 * rounds, on_trial=trials.on_trial)
    errors: dict[str, float] = {}

    def error(rule: PublishedRule) -> float:
        if (name := describe(rule)) not in errors:
            errors[name] = shorter.run(name, builder.build(rule)).squared_error
            shorter.tried.clear()
        return errors[name]

    best = builder.first_guess(fixed)
    free = [name for name in STRIDES if getattr(fixed, name) is None]
    for name, power in ((name, 1 / (1 + k)) for k in range(rounds) for name in free):
        for stride in (STRIDES[name] ** power, STRIDES[name] ** -power):
            start = best
            for _ in range(4):
                step = replace(best, **{name: getattr(best, name) * stride})
                if error(step) > 0.99 * error(best):
                    break
                best = step
            if best is not start:
                break
    return trials.run(describe(best), Builder(trials.examples, settings, most_atoms).build(best))
