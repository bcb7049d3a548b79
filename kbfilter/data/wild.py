"""A training value far from all the others is a blunder, or a rare event that the model should learn.

A blunder comes from nowhere and leaves no trace in the rest of the table. So for far values of about one size in one
column, the log odds of a real event are

    evidence − TAIL · log(their distance / the distance at which a lone value has even odds),

by the likeliest of three accounts, whose evidence is that

- they last, without being one stuck value;
- a column of another role is rare on the same rows, which by chance has the probability of its rank;
- such a column is rare and yet not far itself. Then a state or a control marks the event, and its size hardly matters.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array

EVEN_ODDS = {"states": 3, "observations": 5, "controls": 100}  # widths beyond the middle 98% of a column
COUNT_REACH = 100  # added to that for counts, whose middle may have no width
TAIL = 3.0
LASTING = 3.0  # nats for each row of a spell after the second, as a glitch may take two
WITNESS_PRICE = 2.0  # nats for each spell, as a real event need not show in any one column
MOST_MARKED_COST = 5.0
LEAST_ROWS = 8


class Column(NamedTuple):
    role: str
    values: Array  # (row,)
    distances: Array  # (row,) signed, in units of the distance with even odds; 0 for a class or an angle
    is_class: bool


def wild_cells(tables: Mapping[str, Array], angles: Mapping[str, Array], is_discrete: Array) -> dict[str, Array]:
    """For each role's table (row, column), which cells are more likely blunders. `is_discrete` is of the states."""
    columns = []
    for role, table in tables.items():
        for j, (values, is_count) in enumerate(zip(table.T, are_counts(table), strict=True)):
            is_class = role == "states" and bool(is_discrete[j])
            has_size = not (is_class or angles[role][j])
            distances = _distances(values, EVEN_ODDS[role], is_count) if has_size else np.zeros(len(values))
            columns.append(Column(role, values, distances, is_class))
    is_far = np.any([abs(column.distances) > 1 for column in columns], 0)
    nearby = np.flatnonzero(np.convolve(is_far, np.ones(3))[1:-1])
    near = [column._replace(values=column.values[nearby], distances=column.distances[nearby]) for column in columns]
    rarities = [_rarity(column, nearby) for column in columns]
    found = np.zeros((len(is_far), len(columns)), bool)
    for j, column in enumerate(near):
        if (abs(column.distances) > 1).any():
            witnesses = [(other, own) for other, own in zip(near, rarities, strict=True) if other.role != column.role]
            found[nearby, j] = _are_blunders(column, witnesses)
    return {role: found[:, [column.role == role for column in columns]] for role in tables}


def are_counts(table: Array) -> Array:
    """(column,)."""
    is_whole = (np.isnan(table) | ((table >= 0) & (table == table.round()))).all(0)
    return np.asarray(is_whole & ((table > 1e4).mean(0) < 0.01))


def winsorised(table: Array) -> Array:
    """A copy (row, column) with its far values drawn in, to measure a centre and a scale on.

    In units that an overload code such as 9.9e37 had set, the other readings would be lost to rounding.
    """
    drawn_in = table.copy()
    for column in drawn_in.T:
        low, high = _middle(column)
        if low < high:
            reach = EVEN_ODDS["observations"] * (high - low)
            column.clip(low - reach, high + reach, out=column)
    return drawn_in


def _middle(values: Array) -> tuple[float, float]:
    """The ends of the middle 98%. Of too few values, it is the whole line."""
    known = np.sort(values[np.isfinite(values)])
    if len(known) < LEAST_ROWS:
        return -np.inf, np.inf
    trimmed = 1 + len(known) // 100
    return known[trimmed], known[-1 - trimmed]


def _distances(values: Array, widths: float, is_count: bool) -> Array:
    low, high = _middle(values)
    reach = widths * (high - low) + COUNT_REACH * is_count
    return np.asarray(np.nan_to_num(values - values.clip(low, high)) / (reach or np.inf))


def _rarity(column: Column, rows: Array) -> Array:
    """The share of all rows that are of the same class as each of `rows`, or as far into either tail."""
    values = column.values[rows]
    known = np.sort(column.values[np.isfinite(column.values)]) if len(rows) else values
    below, through = known.searchsorted(values, "left"), known.searchsorted(values, "right")
    counts = through - below if column.is_class else 2 * np.minimum(through, len(known) - below)
    return np.where(np.isfinite(values), counts / max(len(known), 1), 1.0)


def _are_blunders(column: Column, witnesses: list[tuple[Column, Array]]) -> Array:
    """The columns hold each far row of the table between its neighbours. Each witness comes with its rarities."""
    far = np.flatnonzero(abs(column.distances) > 1)
    starts = np.flatnonzero(np.diff(far, prepend=-2) > 1)
    lengths = np.diff(starts, append=len(far))
    spells = np.repeat(np.arange(len(starts)), lengths)
    sizes = np.add.reduceat(np.log(abs(column.distances[far])), starts) / lengths
    kinds = np.unique(np.sign(column.distances[far[starts]]) * (1 + sizes // np.log(4)), return_inverse=True)[1]
    costs = TAIL * np.bincount(kinds, sizes) / np.bincount(kinds)

    around = (far[:, None] + np.arange(-1, 2)).clip(0, len(column.values) - 1)
    rarest, rarest_near = np.ones(len(far)), np.ones(len(far))
    for witness, rarities in witnesses:
        ranks = np.where(witness.values[around] == column.values[far, None], 1, rarities[around])  # one missing code
        rarest = np.minimum(rarest, ranks.min(1))
        if not (abs(witness.distances[around]) > 1).any():
            rarest_near = np.minimum(rarest_near, ranks.min(1))

    def coincidence(ranks: Array) -> Array:
        """Allowing for the number of cells that might have been rare."""
        by_chance = np.minimum(np.minimum.reduceat(ranks, starts) * len(witnesses) * (lengths + 2), 1) + 1e-300
        return np.bincount(kinds, -np.log(by_chance if witnesses else np.ones(len(starts))) - WITNESS_PRICE)

    goes_on = (np.diff(far, prepend=-2) == 1) & (column.values[far] != column.values[far - 1])
    durations = (np.bincount(spells, goes_on) - 1).clip(0)
    as_regime = np.where(durations, (LASTING * np.bincount(kinds, durations) - costs)[kinds], -np.inf)
    as_shared = (coincidence(rarest) - costs)[kinds]
    as_marked = (coincidence(rarest_near) - np.minimum(costs, MOST_MARKED_COST))[kinds]
    is_blunder = np.zeros(len(column.values), bool)
    is_blunder[far] = np.max([as_regime, as_shared, as_marked], 0)[spells] < 0
    return is_blunder
