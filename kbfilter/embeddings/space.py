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
RESTING = 0.005  # a state saturates if it lies on a bound in more than this share of the rows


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
    classes: tuple[Array, ...] = ()  # each coordinate's sorted classes, if any coordinate is discrete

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

    @cached_property
    def is_discrete(self) -> Array:
        return np.array([len(own) > 0 for own in self.classes] or [False] * self.size, bool)

    @property
    def is_folded(self) -> Array:
        """Which coordinates are angles or have a bound."""
        return np.asarray(self.angles | np.isfinite(self.low) | np.isfinite(self.high))

    @cached_property
    def folded_part(self) -> tuple[Array, "Space"]:
        """The positions of the folded coordinates, and their own space."""
        positions = np.flatnonzero(self.is_folded)
        return positions, self.select(positions)

    @cached_property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @cached_property
    def folds(self) -> tuple[Array, Array]:
        """The period after which folding repeats, or 0, and a bound that it mirrors in, or NaN."""
        periods = np.where(self.angles, TURN, np.nan_to_num(2 * (self.high - self.low), posinf=0))
        mirrors = np.where(np.isfinite(self.low), self.low, np.where(np.isfinite(self.high), self.high, np.nan))
        return periods.astype(float), mirrors.astype(float)

    @property
    def log_volume(self) -> float:
        """What a log density loses on its way from standard units to the user's."""
        return float(np.log(self.scale[~self.is_discrete]).sum())

    def standardise(self, values: Array) -> Array:
        return np.asarray((values - self.centre) / self.scale)

    def restore(self, standard: Array) -> Array:
        return np.asarray(standard * self.scale + self.centre)

    def restore_within(self, standard: Array) -> Array:
        """As `restore`, but rounding never takes a value past a bound, or off one."""
        values = self.restore(standard)
        if not self.is_bounded:
            return values
        low, high = self.limits
        return np.where(standard <= self.low, low, np.where(standard >= self.high, high, values.clip(low, high)))

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """The bounds in the user's units: to the digit if they were round numbers, and otherwise a hair inside."""
        ends = self.restore(np.array([self.low, self.high]))
        hair = 4e-16 * (abs(self.centre) + abs(np.nan_to_num(ends, posinf=0, neginf=0)).max(0))
        limits = ends + np.array([hair, -hair])
        for digits in range(14, -1, -1):
            rounded = np.vectorize(lambda end, digits=digits: float(f"{end:.{digits}g}") if digits else 0.0)(ends)
            limits = np.where(self.standardise(rounded) == [self.low, self.high], rounded, limits)
        return limits[0], limits[1]

    def select(self, coordinates: Array) -> "Space":
        centre, scale, angles, low, high = (
            part[coordinates] for part in (self.centre, self.scale, self.angles, self.low, self.high)
        )
        kept = np.arange(self.size)[coordinates] if self.is_discrete[coordinates].any() else ()
        return Space(centre, scale, angles, low, high, tuple(self.classes[j] for j in kept))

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

    def stops(self, states: Array) -> tuple[Array, Array]:
        """The lower and upper bounds on which some of `states` (row, coordinate) rest; the others are infinite."""
        is_low, is_high = ((abs(states - end) < 1e-5).mean(0) > RESTING for end in (self.low, self.high))
        return np.where(is_low, self.low, -np.inf), np.where(is_high, self.high, np.inf)

    def fold(self, standard: Array, stops: tuple[Array, Array] | None = None) -> Array:
        """Wrap angles and reflect off bounds, but stay on any `stops`. Coordinates are on the last axis."""
        folded = np.array(standard if stops is None else standard.clip(*stops), standard.dtype)
        for j in self.folded_part[0]:
            values, low, high, lap, mirror = (
                folded[..., j],
                self.low[j],
                self.high[j],
                self.folds[0][j],
                self.folds[1][j],
            )
            if self.angles[j]:
                values[...] = wrap(values)
                continue
            is_out = (values < low) | (values > high)
            gaps = values[is_out] - mirror
            depths = abs(gaps - lap * np.rint(gaps / lap) if lap else gaps)
            values[is_out] = np.clip(mirror + (depths if mirror == low else -depths), low, high)
        return folded

    def contains(self, standard: Array) -> Array:
        slack = 1e-9  # a value on the bound must stay inside after rounding
        return np.asarray(((standard >= self.low - slack) & (standard <= self.high + slack)).all(-1))
