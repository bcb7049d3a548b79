"""Candidates that carry point atoms through a learned or given motion: on a lattice, or as particles."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kbfilter.embeddings.belief import Belief
from kbfilter.filters.points.lattice import Lattice
from kbfilter.filters.points.particles import PARTICLE_COST, Particles
from kbfilter.filters.points.relocation import Locator, Relocating
from kbfilter.filters.points.update import DensityUpdate
from kbfilter.filters.protocol import Filter
from kbfilter.filters.weighted import Transition, WeightedFilter
from kbfilter.models.motion import LearnedMotion, Moves
from kbfilter.models.sensor import SensorBank
from kbfilter.models.switching import Switches
from kbfilter.selection.families.chain import SETTINGS
from kbfilter.selection.family import Family, beside
from kbfilter.selection.parts import NO_MEMORY, POWERS, Memory, Parts
from kbfilter.selection.thresholds import AFFORDABLE

COUNTS = (2048, 1024, 512, 384, 256)  # of particles; the second is enough in one or two dimensions
PILOT_ROWS = 600
RESOLVED = 2.5  # effective atoms per coordinate at which a lattice's error stops mattering


def resolving_lattice(parts: Parts, sensor: SensorBank) -> Lattice | None:
    """The coarsest lattice that resolves the posteriors of this sensor, if an affordable one does."""
    examples, motion, size = parts.examples, parts.motion(), parts.examples.space.size
    is_simple = size <= 2 and examples.space.is_flat and not parts.settings.atoms
    if not (is_simple and isinstance(motion, LearnedMotion) and not motion.is_timed):
        return None
    beyond, inputs = particles(parts, 512), Moves.of(examples).inputs
    spacing = motion.finest_spread(inputs) * (0.4 if size == 1 else 1.3)
    for _ in range(3):
        if not (lattice := Lattice.covering(motion, beyond, spacing, inputs)):
            break
        pilot = WeightedFilter(lattice, DensityUpdate(sensor, 1.0, lattice.atoms), examples.space)
        counts = pilot.run(pilot.start(None), examples.rows[examples.known[0] :][:PILOT_ROWS])[0].cloud.diagnostics()[0]
        # On a line atoms are cheap, so even the narrow posteriors get enough.
        resolution = np.quantile(counts, 0.1) if size == 1 else np.median(counts) ** 0.5
        if resolution >= RESOLVED:
            return lattice
        spacing = spacing * max(resolution - 0.3, 0.8) / RESOLVED * (1.1 if size == 2 else 0.7)
    return None


def particles(parts: Parts, count: int, memory: Memory = NO_MEMORY) -> Particles:
    examples = parts.widened(memory)
    states, folds = examples.states[examples.known], examples.folds[examples.known]
    return Particles.around(states, parts.motion(memory), examples.space, count, parts.settings.seed, folds)


@dataclass(frozen=True)
class PointSpec:
    atoms: int
    on_lattice: bool = False
    memory: Memory = NO_MEMORY
    power: float = 1.0
    counts_switches: bool = False

    def __str__(self) -> str:
        atoms = f"lattice of {self.atoms}" if self.on_lattice else f"{self.atoms} particles"
        switches = ", classes move by a Markov chain" * self.counts_switches
        return f"residual, {atoms}{switches}{self.memory}" + f", power {self.power:g}" * (self.power != 1)


class PointFamily(Family[PointSpec]):
    rules = ("auto", "residual")

    @cached_property
    def lattice(self) -> Lattice | None:
        return resolving_lattice(self.parts, self.parts.sensor())

    def starts(self) -> list[PointSpec]:
        parts, specs = self.parts, []
        if not self.settings.memory:
            atoms = self.lattice.atoms.shape[1] if self.lattice else self._count(NO_MEMORY)
            specs.append(PointSpec(atoms, bool(self.lattice), power=self.settings.power or 1.0))
        if self.settings.memory or parts.tests.any:
            specs.append(PointSpec(self._count(parts.memory), memory=parts.memory, power=parts.power))
        if self.examples.space.is_discrete.any() and self.settings.motion is None and not self.settings.memory:
            specs.append(PointSpec(self._count(NO_MEMORY), power=parts.power, counts_switches=True))
        return [spec for spec in dict.fromkeys(specs) if spec.atoms]

    def _count(self, memory: Memory) -> int:
        """How many particles to try, or 0 if they are too dear."""
        parts, counts = self.parts, COUNTS[self.examples.space.size <= 2 :]
        if self.settings.atoms or self.settings.rule != "auto" or not (parts.is_learned and parts.tests.any):
            return self.settings.atoms or counts[0]
        each = PARTICLE_COST + parts.motion(memory).cost + DensityUpdate(parts.sensor(memory)).cost
        fewest = counts[-1] * (counts[-1] * each <= 2 * AFFORDABLE)
        return next((count for count in counts if count * each <= AFFORDABLE), fewest)

    def build(self, spec: PointSpec) -> Filter[Any]:
        parts, space, lattice = self.parts, self.examples.space, self.lattice if spec.on_lattice else None
        sensor = parts.sensor(spec.memory)
        atoms: Transition[Belief] = lattice or particles(parts, spec.atoms, spec.memory)
        if spec.counts_switches and isinstance(atoms, Particles):
            settings = SETTINGS[bool(self.examples.rows.controls.shape[1])]
            atoms = replace(atoms, switches=Switches.count(self.examples, settings))
        update = DensityUpdate(sensor, spec.power, lattice.atoms if lattice else None)
        locator = Locator.fit(parts.widened(spec.memory), sensor)
        return Relocating(atoms, update, space, locator) if locator else WeightedFilter(atoms, update, space)

    def neighbours(self, spec: PointSpec) -> list[PointSpec | None]:
        powers = beside(spec.power, POWERS) if self.parts.tests.errors_persist and not self.settings.power else []
        return [replace(spec, power=power) if power else None for power in powers]
