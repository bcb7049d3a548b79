"""Candidates under the published rules, whose bandwidths and ridges are searched."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.kernels import Kernel, RadialKernel, standard_kernel
from kbfilter.embeddings.space import TURN
from kbfilter.filters.published.atoms import TrainingAtoms
from kbfilter.filters.published.bayes import BayesUpdate, ExampleObservations
from kbfilter.filters.published.kalman import KalmanSumRule, KalmanUpdate
from kbfilter.filters.published.modelled import HerdedSumRule, ModelSumRule
from kbfilter.filters.published.sum_rule import SumRule
from kbfilter.filters.weighted import Transition, Update, WeightedFilter
from kbfilter.models.examples import Examples
from kbfilter.models.given import GivenMotion
from kbfilter.models.sensor import useful_channels
from kbfilter.selection.family import Family
from kbfilter.selection.parts import Parts
from kbfilter.selection.settings import PublishedRule, Settings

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
        free: dict[str, Any] = {
            name: float(f"{value:.2g}") for name, value in guess.items() if getattr(rule, name) is None
        }
        return replace(rule, **free)

    def build(self, rule: PublishedRule) -> WeightedFilter[Any]:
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
        update: Update[Any] = BayesUpdate(seen, rule.observation_ridge, clipped=rule.name == "iw")
        if rule.name == "kalman":
            assert isinstance(transition, SumRule)
            transition, update = KalmanSumRule(transition), KalmanUpdate(seen, atoms, rule.observation_ridge)
        return WeightedFilter(transition, update, examples.space)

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

    def _transition(self, atoms: TrainingAtoms, rule: PublishedRule) -> Transition[Any]:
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
            limits = (rank, 1e-13) if rank else (usual, TOLERANCE)
            self._features[role, width] = LowRankFeatures.fit(points, kernel, *limits)
        return self._features[role, width]


@dataclass(frozen=True)
class PublishedSpec:
    rule: PublishedRule
    atoms: int

    def __str__(self) -> str:
        rule = self.rule
        widths = f"bandwidths {rule.state_bandwidth:.2g}, {rule.observation_bandwidth:.2g}"
        return f"{rule.name}, {widths}, ridges {rule.state_ridge:.2g}, {rule.observation_ridge:.2g}, {self.atoms} atoms"


class PublishedFamily(Family[PublishedSpec]):
    rules = ("auto", "kbr", "iw", "kalman")

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        rule = self.settings.rule
        self.fixed = rule if isinstance(rule, PublishedRule) else PublishedRule("iw")
        self.most_atoms = min(self.settings.atoms or MOST_ATOMS, len(self.examples.known))
        self._builder = cache(lambda atoms: Builder(self.examples, self.settings, atoms))

    def starts(self) -> list[PublishedSpec]:
        if self.settings.rule == "auto" and not (self.parts.is_learned and self.settings.memory is None):
            return []
        atoms = min(SEARCH_ATOMS, self.most_atoms)
        return [PublishedSpec(self._builder(atoms).first_guess(self.fixed), atoms)]

    def build(self, spec: PublishedSpec) -> WeightedFilter[Any]:
        return self._builder(spec.atoms).build(spec.rule)

    def neighbours(self, spec: PublishedSpec) -> list[PublishedSpec | None]:
        """Each free setting up and down. The product is rounded, so that a step back finds the same spec."""
        moves = [
            (name, STRIDES[name] ** way) for name in STRIDES if getattr(self.fixed, name) is None for way in (1, -1)
        ]
        changes: list[dict[str, Any]] = [{name: float(f"{getattr(spec.rule, name) * by:.6g}")} for name, by in moves]
        return [replace(spec, rule=replace(spec.rule, **change)) for change in changes]

    def finished(self, spec: PublishedSpec) -> PublishedSpec:
        return replace(spec, atoms=self.most_atoms)
