"""Candidates under kernel Bayes' rule on a learned joint embedding: any transition's atoms, with that sensor."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.filters.protocol import Filter
from kbfilter.models.examples import Examples
from kbfilter.models.joint.learning import learn_joint
from kbfilter.models.joint.sensor import JointSensor
from kbfilter.models.motion import Motion
from kbfilter.models.sensor import SensorBank, useful_channels
from kbfilter.selection.families.analogue import AnalogueFamily
from kbfilter.selection.families.gaussian import GaussianFamily
from kbfilter.selection.families.points import PointFamily
from kbfilter.selection.family import Family, Spec
from kbfilter.selection.parts import NO_MEMORY, Memory, Parts
from kbfilter.selection.thresholds import JOINT_MARGINS


class JointParts(Parts):
    """The same motions, with joint embeddings as the sensor of some channels, and the ordinary one for the rest."""

    def __init__(self, shared: Parts, joint: list[JointSensor]) -> None:
        super().__init__(shared.examples, shared.settings)
        self.shared, self.joint = shared, joint

    def widened(self, memory: Memory) -> Examples:
        return self.shared.widened(memory)

    def motion(self, memory: Memory = NO_MEMORY) -> Motion:
        return self.shared.motion(memory)

    def sensor(self, memory: Memory = NO_MEMORY) -> SensorBank:
        if memory not in self._sensors:
            examples, rest = self.widened(memory), self._other_channels
            rows = replace(examples.rows, observations=np.where(rest, examples.rows.observations, np.nan))
            ordinary = SensorBank.fit(replace(examples, rows=rows)).parts if rest.any() else ()
            self._sensors[memory] = SensorBank((*self.joint, *ordinary), len(rest))
        return self._sensors[memory]

    @cached_property
    def _other_channels(self) -> Array:
        observations = self.examples.rows.observations[self.examples.known]
        rest = np.isin(np.arange(observations.shape[1]), useful_channels(observations.T))
        for sensor in self.joint:
            rest[sensor.channels] = False
        return rest


@dataclass(frozen=True)
class JointSpec:
    carrier: int  # which family's atoms carry the belief
    spec: Spec

    def __str__(self) -> str:
        return "joint, " + str(self.spec).removeprefix("residual, ")


class JointFamily(Family[JointSpec]):
    """Under the default rule it has no candidates unless some channels need it."""

    rules = ("auto", "joint")

    @cached_property
    def carriers(self) -> list[Family[Any]]:
        if self.settings.sensor:
            return []
        ordinary = self.parts.sensor() if self.settings.rule == "auto" else None
        margin = JOINT_MARGINS[bool(ordinary) and self.parts.tests.any]
        joint = learn_joint(self.examples, self.settings.seed, ordinary, margin)
        if ordinary and not joint:
            return []
        parts = JointParts(self.parts, joint)
        carriers: list[Family[Any]] = [PointFamily(parts)]
        if parts.is_learned and parts.tests.any:
            carriers.append(AnalogueFamily(parts))
        if not ordinary:  # Gaussian atoms read only a mean and a spread, as the default's own already do
            carriers.append(GaussianFamily(parts))
        return carriers

    def starts(self) -> list[JointSpec]:
        return [JointSpec(k, spec) for k, family in enumerate(self.carriers) for spec in family.starts()]

    def build(self, spec: JointSpec) -> Filter[Any]:
        return self.carriers[spec.carrier].build(spec.spec)

    def neighbours(self, spec: JointSpec) -> list[JointSpec | None]:
        return [near and replace(spec, spec=near) for near in self.carriers[spec.carrier].neighbours(spec.spec)]
