"""Exact constraints that the training states obey, such as a unit vector's length or a limb's.

Nothing in a learned motion keeps a state on such a surface, and a belief that strays from it wastes its readings on
directions that cannot vary. So each constraint is read at every step, like a sensor that always says 0, for as
long as the readings bear it out.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from kbfilter.core.arrays import Array, evenly
from kbfilter.core.tags import stored

EXACT = 2e-3  # the distance from the surface, in spreads of the state
MOST_COORDINATES = 16
MOST_ROWS = 4000


@stored("invariants")
@dataclass(frozen=True)
class Invariants:
    """Quadratic functions that are 0 on the training states, and near them about the distance from those."""

    forms: Array  # (invariant, 1 + coordinate, 1 + coordinate), on (1, x)

    @classmethod
    def find(cls, states: Array) -> "Invariants | None":
        """Those that are found on either half of `states` (row, coordinate) must hold on the other half too."""
        size, states = states.shape[1], states[evenly(len(states), MOST_ROWS)]
        if not 1 < size <= MOST_COORDINATES or len(states) < 10 * size**2:
            return None
        table, half = np.c_[np.ones(len(states)), states].T, len(states) // 2
        for found_on, checked_on in ((table[:, :half], table[:, half:]), (table[:, half:], table[:, :half])):
            forms = _nearly_constant(found_on)
            size = min(size, int((np.sqrt((_values(forms, checked_on) ** 2).mean(1)) < EXACT).sum()))
        return cls(_nearly_constant(table)[:size]) if size else None

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The values and the spread that is allowed them (invariant, point)."""
        values = _values(self.forms, np.concatenate([np.ones((1, points.shape[1])), points[: len(self.forms[0]) - 1]]))
        return values, np.full(values.shape, EXACT)


def _values(forms: Array, table: Array) -> Array:
    return np.asarray((forms @ table * table).sum(1))


def _nearly_constant(table: Array) -> Array:
    """Forms with the least mean square for a gradient of unit mean square, least first (Taubin 1991)."""
    size = len(table)
    units = np.eye(size)[np.array(np.triu_indices(size))]
    bases = units[0, :, :, None] * units[1, :, None]
    bases = (bases + bases.mT)[1:]
    values = _values(bases, table)
    slopes = (2 * bases[:, 1:] @ np.linalg.cholesky(table @ table.T / table.shape[1] + 1e-9 * np.eye(size))).reshape(
        len(bases), -1
    )
    mixes = eigh(np.cov(values), slopes @ slopes.T + 1e-9 * np.eye(len(bases)))[1].T
    forms = np.tensordot(mixes, bases, 1)
    forms[:, 0, 0] -= mixes @ values.mean(1)
    return forms
