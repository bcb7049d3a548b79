"""What the user has fixed. Whatever is None is chosen on held-out rows."""

from dataclasses import dataclass

from kbfilter.embeddings.kernels import Kernel
from kbfilter.models.motion import Motion
from kbfilter.models.sensor import SensorBank


@dataclass(frozen=True)
class PublishedRule:
    """A published rule, with any of its settings fixed. Bandwidths are in standard deviations of the data."""

    name: str = "kbr"
    state_bandwidth: float | None = None
    observation_bandwidth: float | None = None
    state_ridge: float | None = None
    observation_ridge: float | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Settings:
    rule: str | PublishedRule = "auto"
    memory: tuple[float, ...] | None = None
    power: float | None = None
    atoms: int | None = None
    motion: Motion | None = None
    sensor: SensorBank | None = None
    kernel: Kernel | None = None
    seed: int = 0
