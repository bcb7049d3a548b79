"""The learned motions and sensors that candidates share. Each is fitted once, however many use it."""

from dataclasses import dataclass, field
from functools import cached_property

from kbfilter.models.examples import Examples
from kbfilter.models.motion import LearnedMotion, Motion
from kbfilter.models.sensor import SensorBank
from kbfilter.selection.residual_tests import ResidualTests
from kbfilter.selection.settings import Settings

MEMORIES = ((1.0,), (0.5, 0.1))
POWERS = (1.0, 0.6, 0.35, 0.2, 0.1)
UNSTABLE = 3.0  # times the squared error of coasting with no memory


@dataclass(frozen=True)
class Memory:
    """What the state holds besides the user's coordinates; see `Examples.remembering`."""

    rates: tuple[float, ...] = ()
    controls: bool = False
    ahead: bool = False

    def __str__(self) -> str:
        rates = f", memory {'/'.join(f'{rate:g}' for rate in self.rates)}" * bool(self.rates)
        return ", sensor sees controls" * self.controls + ", sensor leads" * self.ahead + rates


NO_MEMORY = Memory()


@dataclass
class Parts:
    examples: Examples
    settings: Settings
    _widened: dict[Memory, Examples] = field(default_factory=dict)
    _motions: dict[Memory, Motion] = field(default_factory=dict)
    _sensors: dict[Memory, SensorBank] = field(default_factory=dict)

    @cached_property
    def tests(self) -> ResidualTests:
        return ResidualTests.run(self.examples, self.motion(), self.sensor())

    @property
    def is_learned(self) -> bool:
        """Whether the user has given neither the motion nor the sensor."""
        return self.settings.motion is None and self.settings.sensor is None

    @cached_property
    def memory(self) -> Memory:
        """The user's, or else what the residuals call for, with the rates that predict held-out moves best."""
        tests, rates = self.tests, self.settings.memory
        if rates is None and self.is_learned and (tests.velocity_matters or tests.one_reading_persists):
            rates = max(MEMORIES, key=lambda rates: self._motion_score(rates))
        return Memory(rates or (), tests.controls_reach_sensor and self.is_learned)

    @property
    def power(self) -> float:
        """A first guess at how much to temper the likelihood."""
        return self.settings.power or POWERS[self.tests.errors_persist]

    def widened(self, memory: Memory) -> Examples:
        if memory not in self._widened:
            self._widened[memory] = self.examples.remembering(memory.rates, memory.controls, memory.ahead)
        return self._widened[memory]

    def motion(self, memory: Memory = NO_MEMORY) -> Motion:
        if (key := Memory(memory.rates)) not in self._motions:
            self._motions[key] = self.settings.motion or self._stable_motion(key)
        return self._motions[key]

    def sensor(self, memory: Memory = NO_MEMORY) -> SensorBank:
        if memory not in self._sensors:
            plain = None if memory == NO_MEMORY else self.sensor()
            self._sensors[memory] = self.settings.sensor or SensorBank.fit(self.widened(memory), plain)
        return self._sensors[memory]

    def _stable_motion(self, memory: Memory) -> LearnedMotion:
        """Products that feed the memory back into itself can fit single steps well, and yet run away in a gap."""
        examples = self.widened(memory)
        motion, plain = LearnedMotion.fit(examples), self.motion() if memory.rates else None
        if isinstance(plain, LearnedMotion) and motion.coasting_error(examples) > UNSTABLE * plain.coasting_error(
            self.examples
        ):
            return LearnedMotion.fit(examples, examples.rank)
        return motion

    def _motion_score(self, rates: tuple[float, ...]) -> float:
        motion = self.motion(Memory(rates))
        assert isinstance(motion, LearnedMotion)
        return motion.score - 0.01 * len(rates)
