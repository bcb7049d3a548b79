"""Candidates for a state that takes only a few values, whether or not the user has said so."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, cast

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import OneClassError
from kbfilter.embeddings.space import Space
from kbfilter.filters.chain import Chain
from kbfilter.filters.points.update import DensityUpdate
from kbfilter.models.sensor import SensorBank
from kbfilter.models.switching import ClassMoves, labelled
from kbfilter.selection.family import Family, beside
from kbfilter.selection.parts import POWERS, Parts
from kbfilter.selection.thresholds import LEAST_VISITS, MOST_CLASSES

SETTINGS = (1, 4, 16)
ENOUGH_MERIT = 0.5  # the share of all that the first channels hold; any more must earn their place


@dataclass(frozen=True)
class ChainSpec:
    power: float
    settings: int = 1  # of the controls, each with transition chances of its own
    channels: int | None = None  # how many of the most telling it reads; None for all

    def __str__(self) -> str:
        settings = f", {self.settings} settings of the controls" * (self.settings > 1)
        channels = f", best {self.channels} of the channels" * bool(self.channels)
        return "Markov chain" + settings + channels + f", power {self.power:g}" * (self.power != 1)


class ChainFamily(Family[ChainSpec]):
    rules = ("auto", "chain")

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._sensors = cache(self._sensor)

    def starts(self) -> list[ChainSpec]:
        examples, count = self.examples, len(self._labelled[0])
        if count < 2 and examples.space.is_discrete.all():
            raise OneClassError("the training states are all of one class, so there is nothing to tell apart")
        is_few = examples.space.is_discrete.all() or 2 <= count <= min(MOST_CLASSES, len(examples.known) / LEAST_VISITS)
        if not is_few or self.settings.motion or self.settings.memory:
            return []
        # A slow error in a channel that adds little looks like evidence, row after row.
        is_choosy = self.parts.is_learned and self.parts.tests.errors_persist
        channels = self._ranking[1] if is_choosy else None
        return [ChainSpec(self.parts.power, SETTINGS[bool(examples.rows.controls.shape[1])], channels)]

    def build(self, spec: ChainSpec) -> Chain:
        (classes, labels), (sensor, atoms) = self._labelled, self._sensors(spec.channels)
        moves = ClassMoves.count(self.examples, labels, spec.settings)
        return Chain(classes, moves, DensityUpdate(sensor, spec.power, atoms))

    def neighbours(self, spec: ChainSpec) -> list[ChainSpec | None]:
        powers = [] if self.settings.power else beside(spec.power, POWERS)
        counts = beside(spec.settings, SETTINGS) if self.examples.rows.controls.shape[1] else []
        changes = [("power", power) for power in powers] + [("settings", count) for count in counts]
        if spec.channels:
            more = min(2 * spec.channels, len(self.examples.counts))
            changes = [("channels", more), ("channels", spec.channels // 2), *changes]
        return [replace(spec, **cast(Any, {name: value})) if value else None for name, value in changes]

    @cached_property
    def _labelled(self) -> tuple[Array, Array]:
        return labelled(self.examples, np.arange(self.examples.space.size))

    @cached_property
    def _ranking(self) -> tuple[Array, int]:
        """The channels, by how far they set the classes apart for each independent error that they make; and how
        many of them to try first."""
        readings, labels = np.ma.masked_invalid(self.examples.rows.observations), self._labelled[1]
        means = np.ma.array([readings[labels == k].mean(0) for k in range(labels.max() + 1)])
        signal, errors = means[labels[labels >= 0]], (readings - means[labels])[labels >= 0]
        renewal = ((errors[1:] - errors[:-1]) ** 2).mean(0) / (2 * errors.var(0) + 1e-12)  # 1 − ρ
        merits = (signal.var(0) / (errors.var(0) + 1e-12) * (renewal + 1e-3)).filled(0)
        order = np.argsort(-merits, kind="stable")
        return order, 1 + int((merits[order].cumsum() < ENOUGH_MERIT * merits.sum()).sum())

    def _sensor(self, channels: int | None) -> tuple[SensorBank, Array]:
        """Also the classes (input, class) as it sees them. The first class needs no flag of its own."""
        classes, labels = self._labelled
        if self.settings.sensor:
            return self.settings.sensor, np.ascontiguousarray(classes.T, np.float32)
        flags = np.eye(len(classes))[:, 1:]
        space = Space.around(flags[labels[labels >= 0]])
        flags = space.standardise(flags)
        flagged = replace(self.examples, states=np.where(labels[:, None] < 0, np.nan, flags[labels]), space=space)
        if channels:
            is_read = np.isin(np.arange(len(self.examples.counts)), self._ranking[0][:channels])
            rows = replace(flagged.rows, observations=np.where(is_read, flagged.rows.observations, np.nan))
            flagged = replace(flagged, rows=rows)
        return SensorBank.fit(flagged), np.ascontiguousarray(flags.T, np.float32)
