"""Motion and sensors as a centre and a spread at each point, which is all that a Gaussian atom asks of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self, cast, runtime_checkable

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.models.sensor import SensorBank

FAR = 1000.0  # spreads


class MotionMoments(Protocol):
    @property
    def memory(self) -> tuple[float, ...]: ...

    @property
    def is_timed(self) -> bool: ...

    @property
    def cost(self) -> float: ...

    def __call__(self, points: Array, control: Array, elapsed: float) -> tuple[Array, Array]:
        """The velocity's centre and spread (coordinate, point), from the state and its memory."""

    def without(self, fold: int) -> Self: ...


@runtime_checkable
class HasMoments(Protocol):
    @property
    def channels(self) -> Array: ...

    def moments(self, points: Array) -> tuple[Array, Array]:
        """The centre and spread (own channel, point)."""

    def readings(self, observations: Array) -> Array:
        """(row, own channel), NaN where the moments do not describe a reading."""


@stored("sensor-moments")
@dataclass(frozen=True)
class SensorMoments:
    """All the parts of a bank as one sensor."""

    bank: SensorBank
    all_angles: Array  # (channel,)
    sees_controls: bool

    @cached_property
    def parts(self) -> tuple[HasMoments, ...]:
        return cast(tuple[HasMoments, ...], self.bank.parts)

    @cached_property
    def channels(self) -> Array:
        return np.concatenate([part.channels for part in self.parts])

    @cached_property
    def angles(self) -> Array:
        return np.asarray(self.all_angles[self.channels])

    @property
    def extrapolates(self) -> bool:
        return not all(part.is_curved for part in self.bank.parts)

    def __call__(self, points: Array, control: Array) -> tuple[Array, Array]:
        if self.sees_controls:
            points = np.concatenate(
                [points, np.where(control == control, control, 0)[:, None].repeat(len(points.T), 1)]
            )
        return self.moments(points)

    def moments(self, points: Array) -> tuple[Array, Array]:
        if len(self.parts) == 1:
            return self.parts[0].moments(points)
        centres, spreads = zip(*(part.moments(points) for part in self.parts), strict=True)
        return np.concatenate(centres), np.concatenate(spreads)

    def readings(self, observations: Array) -> Array:
        return np.concatenate([part.readings(observations) for part in self.parts], 1)

    def without(self, fold: int) -> Self:
        return replace(self, bank=self.bank.without(fold))


def far_slopes(moments: Callable[[Array], tuple[Array, Array]], width: int, size: int) -> Array:
    """(channel, coordinate) for the first `size` of `width` coordinates, where a channel still follows one in a
    straight line far beyond the training states, and otherwise 0."""
    (here, _), (ahead, spread), (behind, _) = (moments(way * FAR * np.eye(width, size)) for way in (0, 1, -1))
    is_straight = (abs(ahead + behind - 2 * here) < 0.1 * abs(ahead - behind)) & (abs(ahead - here) > 100 * spread)
    return np.asarray(is_straight * (ahead - behind) / (2 * FAR))
