"""The density of an observation given the state, learned channel by channel in the family that suits each."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.tags import stored
from kbfilter.models.counts import CountSensor
from kbfilter.models.examples import Examples
from kbfilter.models.readings import ReadingSensor
from kbfilter.models.saturation import SaturatingSensor, piled_ends
from kbfilter.models.whole_numbers import better_as_readings, may_be_rounded
from kbfilter.regression.ridge import equal_rows

LEAST_READINGS = 5
FREEDOM = 10  # of the Student's t that stands for noise whose variance was estimated on the run
T_HEIGHT = math.lgamma((FREEDOM + 1) / 2) - math.lgamma(FREEDOM / 2) - math.log(math.pi * FREEDOM) / 2


class Sensor(Protocol):
    """The density of some of the channels."""

    @property
    def channels(self) -> Array: ...

    @property
    def is_curved(self) -> bool:
        """Whether it was learned as a curve, which holds only near the training states."""

    @property
    def cost(self) -> float:
        """Roughly the microseconds that it takes to respond to one atom."""

    def respond(self, points: Array) -> Any:
        """Whatever can be worked out from the atoms (coordinate, atom) alone."""

    def log_likelihood(self, response: Any, observations: Array) -> Array:
        """(row, atom), from `observations` (row, every channel). Missing cells count for nothing."""

    def residuals(self, points: Array, observations: Array) -> Array:
        """Errors (own channel, row) where row k was taken at point k, on any steady scale."""

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        """One reading (own channel, atom) per atom."""

    def without(self, fold: int) -> Self: ...


@runtime_checkable
class Additive(Sensor, Protocol):
    """A sensor whose reading is a function of the state plus noise, so that more noise can be added."""

    def misses(self, response: Any, observations: Array) -> tuple[Array, Array]:
        """Errors (row, own channel, atom) about the expected readings, and their usual variance (own channel, atom)."""


@stored("sensor-bank")
@dataclass(frozen=True)
class SensorBank:
    """Independent sensors on separate channels. A channel that none of them reads is ignored."""

    parts: tuple[Sensor, ...]
    size: int  # channels in all

    @classmethod
    def fit(cls, examples: Examples, like: "SensorBank | None" = None) -> "SensorBank":
        """A bank to be `like` has settled which whole numbers are counts, which takes a fit of each kind."""
        pairs = examples.pairs(examples.rows.observations)
        useful, angles = useful_channels(pairs.observations), examples.observation_angles
        counts = useful[examples.counts[useful]]
        if like:
            counts = counts[np.isin(counts, [part.channels for part in like.parts if isinstance(part, CountSensor)])]
        parts: list[Sensor] = []
        reader = None
        if len(counts):
            counter, excess = CountSensor.fit(pairs, counts)
            if not like and len(unsure := counts[may_be_rounded(pairs.observations[counts], excess)]):
                channels = np.union1d(np.setdiff1d(useful, counts), unsure)
                reader = ReadingSensor.fit(pairs, channels, angles[channels])
                counts = np.setdiff1d(counts, unsure[better_as_readings(pairs, unsure, counter, reader)])
            if len(counts):
                parts.append(counter if len(counts) == len(excess) else CountSensor.fit(pairs, counts)[0])
        if len(readings := np.setdiff1d(useful, counts)):
            if np.isfinite(ends := piled_ends(pairs.observations[readings])).any():
                parts.append(SaturatingSensor.fit(pairs, readings, angles[readings], ends))
            elif reader and len(reader.channels) == len(readings):
                parts.append(reader)
            else:
                parts.append(ReadingSensor.fit(pairs, readings, angles[readings]))
        return cls(tuple(parts), len(pairs.observations))

    @property
    def cost(self) -> float:
        return sum(part.cost for part in self.parts)

    def respond(self, points: Array) -> list[Any]:
        return [part.respond(points) for part in self.parts]

    def log_likelihood(
        self, responses: list[Any], observations: Array, atoms: int, extra_noise: Array | None = None
    ) -> Array:
        """(row, atom). `extra_noise` is variance that the `observations` (row, channel) have gained."""
        logs = [
            _with_noise(part, given, observations, extra_noise)
            if extra_noise is not None and isinstance(part, Additive)
            else part.log_likelihood(given, observations)
            for part, given in zip(self.parts, responses, strict=True)
        ]
        return sum(logs[1:], logs[0]) if logs else np.zeros((len(observations), atoms), np.float32)

    def paired_log_likelihood(self, points: Array, observations: Array) -> Array:
        """(row,) of each row at its own point. Small blocks, as a block scores every row at every point."""
        pairs = ((points[:, part], observations[part]) for part in blocks(len(observations), 1, 32))
        return np.concatenate([self.log_likelihood(self.respond(x), y, len(y)).diagonal() for x, y in pairs])

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        readings = np.full((self.size, points.shape[1]), np.nan)
        for part in self.parts:
            readings[part.channels] = part.sample(points, rng)
        return readings

    def without(self, fold: int) -> "SensorBank":
        return SensorBank(tuple(part.without(fold) for part in self.parts), self.size)


def _with_noise(sensor: Additive, response: Any, observations: Array, extra_noise: Array) -> Array:
    """New noise hides the shape that a channel's errors had, and their ties to the other channels."""
    misses, variances = sensor.misses(response, observations)
    extra = extra_noise[:, sensor.channels, None]
    variances, is_noisy = variances + extra, (extra > 0) & np.isfinite(misses[..., :1])
    logs = T_HEIGHT - 0.5 * (np.log(variances) + (FREEDOM + 1) * np.log1p(misses**2 / (FREEDOM * variances)))
    others = observations.copy()
    others[:, sensor.channels] = np.where(is_noisy[..., 0], np.nan, observations[:, sensor.channels])
    return np.asarray(np.where(is_noisy, logs, 0).sum(1, np.float32) + sensor.log_likelihood(response, others))


def useful_channels(observations: Array) -> Array:
    """The rows of `observations` (channel, row) that vary, and are not copies of an earlier one."""
    known = np.ma.masked_invalid(observations)
    varies = (known.max(1) > known.min(1)).filled(False) & (known.count(1) >= LEAST_READINGS)
    firsts = np.array([group[0] for group in _equal_channels(observations)], int)
    return np.asarray(firsts[varies[firsts]])


def twin_channels(observations: Array) -> tuple[Array, ...]:
    """Each useful row of `observations` (channel, row) that has copies, followed by them."""
    useful = useful_channels(observations)
    return tuple(np.array(group) for group in _equal_channels(observations) if len(group) > 1 and group[0] in useful)


def _equal_channels(observations: Array) -> list[Array]:
    return list(equal_rows(np.nan_to_num(observations, nan=np.inf).round(5) + 0.0))
