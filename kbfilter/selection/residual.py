"""Build filters from a learned motion and a learned sensor density."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.filters.filtering import Filter
from kbfilter.filters.points.analogue import Analogues
from kbfilter.filters.points.lattice import Lattice
from kbfilter.filters.points.particles import MovingAtoms
from kbfilter.filters.points.shift import ShiftUpdate
from kbfilter.filters.points.update import DensityUpdate
from kbfilter.models.examples import Examples
from kbfilter.models.history import Innovations
from kbfilter.models.locator import Locator
from kbfilter.models.motion import LearnedMotion, Motion, Moves
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.clues import Clues
from kbfilter.selection.settings import Settings
from kbfilter.selection.trials import Trial, Trials

Memory = tuple[float, ...]
MANY_COORDINATES = 5
STARVED = 0.05  # of the atoms left effective after an update
SKETCH_ATOMS = 384
RESOLVED = 2.5  # effective atoms per coordinate at which a lattice's error stops mattering


@dataclass
class Workshop:
    """Fits each motion and sensor once, however many candidates use it."""

    trials: Trials
    settings: Settings
    _motions: dict[tuple[Memory, bool], Motion] = field(default_factory=dict)
    _sensors: dict[tuple[Memory, bool, bool], SensorBank] = field(default_factory=dict)
    _states: dict[tuple[Memory, bool, bool], Examples] = field(default_factory=dict)

    @cached_property
    def clues(self) -> Clues:
        return Clues.find(self.trials.examples, self.motion(()), self.sensor(()))

    def examples(self, memory: Memory, controlled: bool = False, ahead: bool = False) -> Examples:
        if (key := (memory, controlled, ahead)) not in self._states:
            self._states[key] = self.trials.examples.remembering(*key)
        return self._states[key]

    def motion(self, memory: Memory, controlled: bool = False) -> Motion:
        if (key := (memory, controlled)) not in self._motions:
            self._motions[key] = self.settings.motion or LearnedMotion.fit(self.examples(*key))
        return self._motions[key]

    def sensor(self, memory: Memory, controlled: bool = False, ahead: bool = False) -> SensorBank:
        if (key := (memory, controlled, ahead)) not in self._sensors:
            self._sensors[key] = self.settings.sensor or SensorBank.fit(self.examples(*key))
        return self._sensors[key]

    def plain(self, power: float, sketch: bool) -> Trial:
        """With no memory: on a lattice where one resolves the posterior, and otherwise with moving atoms."""
        examples, motion, size = self.trials.examples, self.motion(()), self.trials.examples.space.size
        is_simple = size <= 2 and examples.space.is_flat and not self.settings.atoms
        if is_simple and isinstance(motion, LearnedMotion) and not motion.is_timed:
            beyond, inputs = self._moving_atoms((), False, 512), Moves.of(examples).inputs
            spacing = motion.finest_spread(inputs) * (0.4 if size == 1 else 1.3)
            for _ in range(3):
                if not (lattice := Lattice.covering(motion, beyond, spacing, inputs)):
                    break
                member = Filter(
                    lattice,
                    DensityUpdate(self.sensor(()), power, lattice.atoms),
                    size,
                    None,
                    Locator.fit(examples, self.sensor(())),
                )
                trial = self.trials.run(_named(f"residual, lattice of {lattice.atoms.shape[1]}", (), power), member)
                # On a line atoms are cheap, so even the narrow posteriors get enough.
                resolution = trial.effective_atoms(0.1) if size == 1 else trial.effective_atoms() ** 0.5
                if resolution >= RESOLVED:
                    return trial
                spacing = spacing * max(resolution - 0.3, 0.8) / RESOLVED * (1.1 if size == 2 else 0.7)
        return self.moving((), power, sketch=sketch)

    def moving(
        self, memory: Memory, power: float, controlled: bool = False, whitened: bool = False, sketch: bool = False
    ) -> Trial:
        """A `sketch` has few atoms, which is enough to rank it; see `finished`."""
        sensor, innovations = self.sensor(memory, controlled), None
        atoms = self._moving_atoms(memory, controlled, min(SKETCH_ATOMS, self._count) if sketch else self._count)
        locator = Locator.fit(self.examples(memory, controlled), sensor)
        if whitened:
            innovations = Innovations(self.clues.persistence)
            sensor = sensor.with_innovations(self.examples(memory, controlled), innovations)
        name = "residual, moving atoms" + ", sensor sees controls" * controlled + ", whitened" * whitened
        if isinstance(atoms.motion, LearnedMotion):
            atoms = replace(atoms, motion=atoms.motion.tiled(self.examples(memory, controlled)))
        update = DensityUpdate(sensor.tiled(atoms.usual_states), power)
        member = Filter(atoms, update, self.trials.examples.space.size, innovations, locator)
        return self.trials.run(_named(name, memory, power), member)

    def shifted(self, trial: Trial) -> list[Trial]:
        """The same filter with atoms that shift, if reweighting starves it and nothing rules that out."""
        member, examples = trial.member, self.trials.examples
        if not (isinstance(member, Filter) and isinstance(member.transition, MovingAtoms)) or member.innovations:
            return []
        is_starved = member.size >= MANY_COORDINATES or trial.effective_atoms() < STARVED * member.transition.count
        if not is_starved or self.settings.sensor or self.settings.power or examples.observation_angles.any():
            return []
        assert isinstance(member.update, DensityUpdate)
        name = trial.name.split(", power")[0].replace("moving", "shifting")
        return [self.trials.run(name, replace(member, update=ShiftUpdate(replace(member.update, power=1.0))))]

    def finished(self, trial: Trial, rerun: bool) -> Trial:
        """Give a sketch all its atoms. A leader must `rerun`, as its scores set the width of the result."""
        member = trial.member
        if (
            isinstance(member, Filter)
            and isinstance(atoms := member.transition, MovingAtoms)
            and atoms.count < self._count
        ):
            trial.member = replace(member, transition=replace(atoms, count=self._count))
            if rerun:
                self.trials.tried.remove(trial)
                return self.trials.run(trial.name, trial.member)
        return trial

    def analogue(self, memory: Memory, ahead: bool, neighbours: int, power: float) -> Trial:
        examples = self.examples(memory, False, ahead)
        atoms = Analogues.fit(examples, neighbours, self.settings.atoms)
        update = DensityUpdate(self.sensor(memory, False, ahead), power, atoms.atoms)
        name = _named(f"analogue, {neighbours} neighbours" + ", sensor leads" * ahead, memory, power)
        return self.trials.run(name, Filter(atoms, update, examples.space.size))

    def tempered(self, trial: Trial, power: float) -> Trial:
        member = trial.member
        assert isinstance(member, Filter) and isinstance(member.update, DensityUpdate)
        name = _named(trial.name.split(", power")[0], (), power)
        return self.trials.run(name, replace(member, update=replace(member.update, power=power)))

    @property
    def _count(self) -> int:
        return self.settings.atoms or (1024 if self.trials.examples.space.size <= 2 else 2048)

    def _moving_atoms(self, memory: Memory, controlled: bool, count: int) -> MovingAtoms:
        examples = self.examples(memory, controlled)
        states: Array = examples.states[examples.known]
        return MovingAtoms.around(states, self.motion(memory, controlled), examples.space, count, self.settings.seed)


def _named(kind: str, memory: Memory, power: float) -> str:
    rates = "/".join(f"{rate:g}" for rate in np.atleast_1d(memory))
    return kind + f", memory {rates}" * bool(memory) + f", power {power:g}" * (power != 1)
