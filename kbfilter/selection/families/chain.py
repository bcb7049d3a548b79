"""Candidates for a state that takes only a few values, whether or not the user has said so."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.space import Space
from kbfilter.filters.chain import Chain, ClassMoves
from kbfilter.filters.points.update import DensityUpdate
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.family import Family, beside
from kbfilter.selection.parts import POWERS

MOST_CLASSES = 32
LEAST_VISITS = 10  # rows a value, on average, for values that were not declared to count as classes
SETTINGS = (1, 4, 16)


@dataclass(frozen=True)
class ChainSpec:
    power: float
    settings: int = 1  # of the controls, each with transition chances of its own

    def __str__(self) -> str:
        settings = f", {self.settings} settings of the controls" * (self.settings > 1)
        return "Markov chain" + settings + f", power {self.power:g}" * (self.power != 1)


class ChainFamily(Family[ChainSpec]):
    rules = ("auto", "chain")

    def starts(self) -> list[ChainSpec]:
        examples, count = self.examples, len(self._labelled[0])
        is_few = examples.space.is_discrete.all() or count <= min(MOST_CLASSES, len(examples.known) / LEAST_VISITS)
        if not is_few or count < 2 or self.settings.motion or self.settings.memory:
            return []
        return [ChainSpec(self.parts.power, SETTINGS[bool(examples.rows.controls.shape[1])])]

    def build(self, spec: ChainSpec) -> Chain:
        (classes, labels), (sensor, atoms) = self._labelled, self._sensor
        moves = ClassMoves.count(self.examples, labels, spec.settings)
        return Chain(classes, moves, DensityUpdate(sensor, spec.power, atoms))

    def neighbours(self, spec: ChainSpec) -> list[ChainSpec | None]:
        powers = [] if self.settings.power else beside(spec.power, POWERS)
        counts = beside(spec.settings, SETTINGS) if self.examples.rows.controls.shape[1] else []
        return [replace(spec, power=power) if power else None for power in powers] + [
            replace(spec, settings=count) if count else None for count in counts
        ]

    @cached_property
    def _labelled(self) -> tuple[Array, Array]:
        """The distinct states in the order that they first come, and each row's place among them, or −1."""
        known, labels = self.examples.known, np.full(len(self.examples.states), -1)
        classes, firsts, places = np.unique(self.examples.states[known], True, True, axis=0)
        labels[known] = firsts.argsort().argsort()[places.ravel()]
        return classes[firsts.argsort()], labels

    @cached_property
    def _sensor(self) -> tuple[SensorBank, Array]:
        """Also the classes (input, class) as it sees them. The first class needs no flag of its own."""
        classes, labels = self._labelled
        if self.settings.sensor:
            return self.settings.sensor, np.ascontiguousarray(classes.T, np.float32)
        flags = np.eye(len(classes))[:, 1:]
        space = Space.around(flags[labels[labels >= 0]])
        flags = space.standardise(flags)
        flagged = replace(self.examples, states=np.where(labels[:, None] < 0, np.nan, flags[labels]), space=space)
        return SensorBank.fit(flagged), np.ascontiguousarray(flags.T, np.float32)
