"""Coordinates: their scales, and which of them are angles or have bounds.

The numerical core works in standard units, where every ordinary coordinate has mean 0 and spread 1 and
every angle is in radians. Nothing below the boundary therefore depends on the user's units.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored

TURN = 2 * np.pi


def wrap(radians: Array) -> Array:
    """The same angles between −π and π."""
    return np.asarray(radians - TURN * np.rint(radians / TURN))


def wrap_where(angles: Array, values: Array) -> Array:
    """Wrap only the values that the mask `angles` marks."""
    return np.where(angles, wrap(values), values)


def lift(columns: Array, angles: Array) -> Array:
    """Replace each angle in `columns` (coordinate, point) by its cosine, and append its sine."""
    if not np.count_nonzero(angles):
        return columns
    lifted = np.concatenate([columns, np.sin(columns[angles])])
    lifted[np.flatnonzero(angles)] = np.cos(columns[angles])
    return lifted


@stored("space")
@dataclass(frozen=True)
class Space:
    """Maps the user's units to standard units, as (value − centre) / scale.

    `low` and `high` are in standard units and infinite where there is no bound. An angle is reported in
    the one turn that is centred on `centre`.
    """

    centre: Array
    scale: Array
    angles: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, values: Array, periods: Array | None = None, bounds: Array | None = None) -> "Space":
        """Fit to `values` (row, coordinate). `periods` is NaN for no angle; `bounds` is (coordinate, 2)."""
        size = values.shape[1]
        periods = np.full(size, np.nan) if periods is None else periods
        bounds = np.tile([-np.inf, np.inf], (size, 1)) if bounds is None else bounds
        known = np.ma.masked_invalid(values)
        centre, spread = known.mean(0).filled(0.0), known.std(0).filled(0.0)
        constant = (known.max(0) == known.min(0)).filled(True)
        angles = np.isfinite(periods)
        # Angles come back as they came in: from 0 to the period, or around zero if any was negative.
        middle = np.where((values < 0).any(0), 0.0, periods / 2)
        centre = np.where(angles, middle, centre)
        scale = np.where(angles, periods / TURN, np.where(constant, 1.0, spread))
        low, high = (bounds.T - centre) / scale
        return cls(centre, scale, angles, low, high)

    @property
    def size(self) -> int:
        return len(self.centre)

    @cached_property
    def has_angles(self) -> bool:
        return bool(self.angles.any())

    @cached_property
    def is_flat(self) -> bool:
        """Whether there are no angles and no bounds."""
        return not (self.has_angles or self.is_bounded)

    @property
    def is_folded(self) -> Array:
        """Which coordinates are angles or have a bound."""
        return np.asarray(self.angles | np.isfinite(self.low) | np.isfinite(self.high))

    @cached_property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @property
    def log_volume(self) -> float:
        """What a log density loses on its way from standard units to the user's."""
        return float(np.log(self.scale).sum())

    def standardise(self, values: Array) -> Array:
        return np.asarray((values - self.centre) / self.scale)

    def restore(self, standard: Array) -> Array:
        return np.asarray(standard * self.scale + self.centre)

    def restore_within(self, standard: Array) -> Array:
        """As `restore`, but rounding never takes a value past a bound."""
        values = self.restore(standard)
        return values if self.is_flat else values.clip(*self.limits)

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """The bounds in the user's units, a hair inside."""
        low, high = self.restore(self.low), self.restore(self.high)
        hair = 4e-16 * (abs(self.centre) + abs(np.nan_to_num([low, high], posinf=0, neginf=0)).max(0))
        return low + hair, high - hair

    def select(self, coordinates: Array) -> "Space":
        return Space(*(part[coordinates] for part in (self.centre, self.scale, self.angles, self.low, self.high)))

    def difference(self, a: Array, b: Array) -> Array:
        """a − b in standard units, the short way round for angles. Coordinates are on the last axis."""
        return self.wrapped(a - b)

    def wrapped(self, standard: Array) -> Array:
        """The same points, with each angle between −π and π. Coordinates are on the last axis."""
        return wrap_where(self.angles, standard) if self.has_angles else standard

    def above(self, cuts: Array, standard: Array) -> Array:
        """The same points, with each angle in the turn that starts at its cut. Coordinates are on the last axis."""
        if not self.has_angles:
            return standard
        cuts = np.where(self.angles, cuts, 0)
        return np.where(self.angles, cuts + np.nan_to_num(standard - cuts, nan=np.nan) % TURN, standard)

    def within(self, low: Array, high: Array) -> tuple[Array, Array]:
        """A range in standard units, cut back to the bounds. An angle gets the whole circle."""
        low, high = low.clip(self.low), high.clip(max=self.high)
        return np.where(self.angles, -np.pi, low), np.where(self.angles, np.pi, high)

    def fold(self, standard: Array) -> Array:
        """Wrap angles and reflect off bounds. Coordinates are on the last axis."""
        folded = self.wrapped(standard)
        if self.is_bounded:
            with np.errstate(invalid="ignore"):
                laps = 2 * (self.high - self.low)  # there and back again
                folded = np.where(np.isfinite(laps), self.low + (folded - self.low) % laps, folded)
            folded = np.where(folded < self.low, 2 * self.low - folded, folded)
            folded = np.where(folded > self.high, 2 * self.high - folded, folded)
        return np.asarray(folded.clip(self.low, self.high), standard.dtype)

    def contains(self, standard: Array) -> Array:
        slack = 1e-9  # a value on the bound must stay inside after rounding
        return np.asarray(((standard >= self.low - slack) & (standard <= self.high + slack)).all(-1))
