"""Candidates whose atoms are the training states, each followed by what followed its neighbours."""

from dataclasses import dataclass, replace

from kbfilter.embeddings.belief import Belief
from kbfilter.filters.points.analogue import Analogues
from kbfilter.filters.points.update import DensityUpdate
from kbfilter.filters.weighted import WeightedFilter
from kbfilter.selection.families.coarsening import coarsened
from kbfilter.selection.family import Family, beside
from kbfilter.selection.parts import MEMORIES, POWERS, Memory

NEIGHBOURS = (32, 12, 5)


@dataclass(frozen=True)
class AnalogueSpec:
    memory: Memory
    power: float
    neighbours: int = NEIGHBOURS[1]

    def __str__(self) -> str:
        return f"analogue, {self.neighbours} neighbours{self.memory}" + f", power {self.power:g}" * (self.power != 1)


class AnalogueFamily(Family[AnalogueSpec]):
    rules = ("auto", "analogue")

    def starts(self) -> list[AnalogueSpec]:
        parts, tests, rates = self.parts, self.parts.tests, self.settings.memory
        if self.settings.rule == "auto" and not parts.is_learned:
            return []
        memories = [Memory(rates or ())]
        if rates is None and parts.is_learned and (tests.velocity_matters or tests.errors_persist):
            memories.append(Memory(MEMORIES[1], ahead=True))
        return [AnalogueSpec(memory, parts.power) for memory in memories]

    def build(self, spec: AnalogueSpec) -> WeightedFilter[Belief]:
        atoms = Analogues.fit(self.parts.widened(spec.memory), spec.neighbours, self.settings.atoms)
        atoms = replace(atoms, atoms=coarsened(atoms.atoms, self.examples.space.size))
        update = DensityUpdate(self.parts.sensor(spec.memory), spec.power, atoms.atoms)
        return WeightedFilter(atoms, update, self.examples.space)

    def neighbours(self, spec: AnalogueSpec) -> list[AnalogueSpec | None]:
        powers = [] if self.settings.power else beside(spec.power, POWERS)
        return [replace(spec, power=power) if power else None for power in powers] + [
            replace(spec, neighbours=count) if count else None for count in beside(spec.neighbours, NEIGHBOURS)
        ]
