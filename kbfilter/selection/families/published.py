"""Candidates under the published rules, whose bandwidths and ridges are searched."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.kernels import (
    GaussianKernel,
    Kernel,
    ProductKernel,
    RadialKernel,
    require_kernel,
    standard_kernel,
)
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


def _sized(own: Kernel | None, widths: Array, angles: Array, columns: Array) -> Kernel:
    """The user's kernel on some of its `columns`, with its bandwidth times `widths`. A function stays as it is."""
    if own is None:
        return standard_kernel(widths, angles)
    if not isinstance(own, RadialKernel):
        return own
    given = np.ravel(np.asarray(own.bandwidth, float))
    periods = np.where(angles, TURN, np.nan) if angles.any() else None
    return replace(own, bandwidth=widths * (given[columns] if len(given) > 1 else given), period=periods)


def _is_kept(kernel: Kernel | None) -> bool:
    """Whether there is no bandwidth left to tune."""
    return kernel is not None and (not isinstance(kernel, RadialKernel) or kernel.is_fixed)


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

    def require_kernels(self) -> None:
        examples, readings = self.examples, self.readings[1]
        states, every_channel = examples.states[self.sources], np.zeros((1, len(examples.counts)))
        if (kernel := self.settings.state_kernel) is not None:
            require_kernel(kernel, states, "state_kernel")
        if (kernel := self.settings.kernel) is not None and readings.size:
            # Bandwidths are given for every channel, and a function sees only those that vary.
            require_kernel(kernel, every_channel if isinstance(kernel, RadialKernel) else readings)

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
        kernel = self._state_kernel(rule.state_bandwidth)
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

    def _state_kernel(self, width: float) -> Kernel:
        angles = self.examples.space.angles
        return _sized(self.settings.state_kernel, np.full(len(angles), width), angles, np.arange(len(angles)))

    def _reading_kernel(self, width: float) -> Kernel:
        channels, values = self.readings
        # Counts arrive unscaled.
        widths = width * np.where(self.examples.counts[channels], values.std(0).clip(0.3), 1.0)
        own = self.settings.kernel if len(channels) else None
        return _sized(own, widths, self.examples.observation_angles[channels], channels)

    def _transition(self, atoms: TrainingAtoms, rule: PublishedRule) -> Transition[Any]:
        motion, examples, later = self.settings.motion, self.examples, self.sources + 1
        if isinstance(motion, GivenMotion):
            is_gaussian = isinstance(atoms.features.kernel, GaussianKernel) and not examples.space.has_angles
            has_closed_form = motion.covariance is not None and is_gaussian
            return ModelSumRule(atoms, motion) if has_closed_form else HerdedSumRule(atoms, motion, self.settings.seed)
        assert rule.state_bandwidth
        drives, joint = examples.drives(later), atoms.features
        width = 2 * rule.state_bandwidth
        if drives.shape[1]:
            kernel = ProductKernel(joint.kernel, len(atoms.points), GaussianKernel(width))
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
    kept: tuple[bool, bool]  # whether the user's kernels, on states and observations, are used as they are

    def __str__(self) -> str:
        rule = self.rule
        pairs = zip((rule.state_bandwidth, rule.observation_bandwidth), self.kept, strict=True)
        widths = "bandwidths " + ", ".join("as given" if is_kept else f"{width:.2g}" for width, is_kept in pairs)
        return f"{rule.name}, {widths}, ridges {rule.state_ridge:.2g}, {rule.observation_ridge:.2g}, {self.atoms} atoms"


class PublishedFamily(Family[PublishedSpec]):
    rules = ("kbr", "iw", "kalman")

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        rule, settings = self.settings.rule, self.settings
        assert isinstance(rule, PublishedRule)
        # A kernel that is kept has its own bandwidth times 1.
        if _is_kept(settings.state_kernel):
            rule = replace(rule, state_bandwidth=rule.state_bandwidth or 1.0)
        if _is_kept(settings.kernel):
            rule = replace(rule, observation_bandwidth=rule.observation_bandwidth or 1.0)
        self.fixed = rule
        self.most_atoms = min(self.settings.atoms or MOST_ATOMS, len(self.examples.known))
        self._builder = cache(lambda atoms: Builder(self.examples, self.settings, atoms))

    def starts(self) -> list[PublishedSpec]:
        builder = self._builder(atoms := min(SEARCH_ATOMS, self.most_atoms))
        builder.require_kernels()
        kept = _is_kept(self.settings.state_kernel), _is_kept(self.settings.kernel)
        return [PublishedSpec(builder.first_guess(self.fixed), atoms, kept)]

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
