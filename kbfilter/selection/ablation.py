"""Build the leading candidate again without some channels or controls, and score it on the same held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.filters.baselines import training_marginal
from kbfilter.filters.protocol import Filter
from kbfilter.models.examples import Examples
from kbfilter.models.motion import Motion
from kbfilter.models.sensor import useful_channels
from kbfilter.recovery import moments
from kbfilter.recovery.density import Density
from kbfilter.selection.families import decoder
from kbfilter.selection.families.points import PointFamily
from kbfilter.selection.family import Family, Spec
from kbfilter.selection.losses import Losses, stacked_shares
from kbfilter.selection.parts import NO_MEMORY, Memory, Parts
from kbfilter.selection.residual_tests import ResidualTests
from kbfilter.selection.search import search
from kbfilter.selection.trials import Trial, Trials


class Sketched(Family[Any]):
    """A family that stops at its cheap sketches, and remembers the spec of each filter that it builds."""

    def __init__(self, family: Family[Any]) -> None:
        super().__init__(family.parts)
        self.family = family
        self.specs: dict[str, Spec] = {}

    def starts(self) -> Sequence[Any]:
        return self.family.starts()

    def neighbours(self, spec: Any) -> Sequence[Any]:
        return self.family.neighbours(spec)

    def build(self, spec: Any) -> Filter[Any]:
        self.specs[str(spec)] = spec
        return self.family.build(spec)


class ReducedParts(Parts):
    """Parts from fewer columns. The residual tests stand, and so does the motion if every control is still there."""

    def __init__(self, whole: Parts, examples: Examples) -> None:
        super().__init__(examples, whole.settings)
        self.whole = whole
        self.shares_motion = examples.rows.controls.shape == whole.examples.rows.controls.shape

    @cached_property
    def tests(self) -> ResidualTests:
        return self.whole.tests

    def motion(self, memory: Memory = NO_MEMORY) -> Motion:
        return self.whole.motion(memory) if self.shares_motion else super().motion(memory)


@dataclass(frozen=True)
class Ablation:
    families: Sequence[Family[Any]]
    family: Family[Any]  # the one whose candidate would lead the mix
    spec: Spec
    trial: Trial  # of that spec, with every column

    @classmethod
    def chosen(cls, families: Sequence[Family[Any]], trials: Trials) -> "Ablation":
        sketched = [Sketched(family) for family in families]
        finalists = search(sketched, trials)
        lead = finalists[stacked_shares(finalists).argmax()]
        owner = next(family for family in sketched if lead.name in family.specs)
        return cls(families, owner.family, owner.specs[lead.name], lead)

    def without(self, columns: Array) -> Losses:
        """`columns` are places among the observations and then the controls."""
        examples = self._reduced(columns)
        trials = replace(self.trial.trials, examples=examples, runs=examples, tried=[])
        parts = ReducedParts(self.family.parts, examples)
        if not len(useful_channels(examples.rows.observations.T)):
            return _with_no_sensor(parts, trials)
        family = type(self.family)(parts)
        if isinstance(self.family, PointFamily) and parts.shares_motion:
            vars(family)["lattice"] = self.family.lattice  # fewer channels never call for a finer one
        if family.starts():
            return Losses.of([trials.run(str(self.spec), family.build(self.spec))])
        # The family was there only for the channels that are gone.
        return Losses.of([Ablation.chosen([type(other)(parts) for other in self.families], trials).trial])

    def _reduced(self, columns: Array) -> Examples:
        """A user's own sensor or transition takes every column, so there they are left in, as unknown."""
        examples, settings = self.family.examples, self.family.settings
        channels = examples.rows.observations.shape[1]
        cells = np.c_[examples.rows.observations, examples.rows.controls]
        cells[:, columns] = np.nan
        is_kept = ~np.isin(np.arange(cells.shape[1]), columns)
        read = np.flatnonzero(is_kept[:channels] | bool(settings.sensor))
        driving = np.flatnonzero(is_kept[channels:] | bool(settings.motion))
        return replace(
            examples,
            rows=replace(examples.rows, observations=cells.take(read, 1), controls=cells.take(channels + driving, 1)),
            observation_space=examples.observation_space.select(read),
            counts=examples.counts[read],
            control_angles=examples.control_angles[driving],
        )


def _with_no_sensor(parts: Parts, trials: Trials) -> Losses:
    """As `fit` would, decode the state from any controls that are left. With none, it is as it was in training."""
    examples = parts.examples
    if len(useful_channels(examples.rows.controls.T)) and len(examples.known) >= decoder.LEAST_ROWS:
        family = decoder.DecoderFamily(parts)
        return Losses.of([trials.run("decoder", family.build(decoder.DecoderSpec()))])
    space = examples.space
    density = Density(training_marginal(trials.region.states), space)
    errors = space.difference(moments.mean(density), trials.truth) * space.scale
    return Losses((errors**2).sum(1), space.log_volume - density.log_density(trials.truth[None])[0])
