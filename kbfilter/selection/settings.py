"""What the user has fixed. Whatever is None is chosen on held-out rows."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from kbfilter.core.errors import InputError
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

    def __post_init__(self) -> None:
        for name in ("state_bandwidth", "observation_bandwidth", "state_ridge", "observation_ridge", "rank"):
            value, kind = getattr(self, name), Integral if name == "rank" else Real
            if value is not None and not (isinstance(value, kind) and 0 < float(value) < math.inf):
                raise InputError(f"{name} must be a positive {'whole ' * (name == 'rank')}number, not {value!r}")


@dataclass(frozen=True)
class Settings:
    rule: object = "auto"
    memory: tuple[float, ...] | None = None
    power: float | None = None
    atoms: int | None = None
    motion: Motion | None = None
    sensor: SensorBank | None = None
    kernel: Kernel | None = None
    state_kernel: Kernel | None = None
    season: tuple[float, ...] | None = None  # periods in rows
    calendar: tuple[float, ...] = ()  # the periods that the time labels suggest
    seed: int = 0
