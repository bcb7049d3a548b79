"""Training rows that were logged in close pairs or bursts, as one row for each moment.

Left as they are, the tiny gaps would pass for steps, and the motion would be learned from rows between which nothing
moved. A run that is filtered needs none of this, as its motion is split over parts of a step.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.data.clock import intervals, kind_of
from kbfilter.data.columns import Columns
from kbfilter.data.sequences import Run, Table

APART = 4  # the least ratio between the shortest gap that parts two bursts and the longest within one
BRIEF = 0.15  # of the usual gap between bursts, the longest that nearly any lasts
LEAST_BURSTS = 16
STILL = 0.75  # a change is small below this share of another


def without_bursts(runs: Sequence[Run], columns: Mapping[str, Columns]) -> list[Run]:
    """A burst has the time of its first row, and each column's first value. A mean would understate the noise."""
    if any(kind_of(run.times) == "rows" for run in runs):
        return list(runs)
    gaps = np.concatenate([np.r_[np.inf, intervals(run)] for run in runs])
    lengths = np.sort(gaps[np.isfinite(gaps)])
    limits = lengths[:-LEAST_BURSTS][(lengths[1:] >= APART * lengths[:-1])[: max(len(lengths) - LEAST_BURSTS, 0)]]
    for longest in limits[::-1]:
        if _are_moments(np.concatenate([columns["states"].read(run) for run in runs]), gaps, longest):
            return [_merged(run, columns, longest) for run in runs]
    return list(runs)


def _are_moments(states: Array, gaps: Array, longest: float) -> bool:
    """Whether bursts are brief, and the state stays put within one and carries over to the next.

    A logger that sleeps until the state is forgotten fails the last, and its bursts hold its only transitions.
    """
    is_first = gaps > longest
    bursts = is_first.cumsum()
    durations = np.bincount(bursts, np.where(is_first, 0, gaps))
    if np.quantile(durations[durations > 0], 0.9) > BRIEF * np.median(gaps[is_first & np.isfinite(gaps)]):
        return False
    table = pd.DataFrame(states)
    grouped = (table / table.std()).groupby(bursts)
    firsts = grouped.first().dropna(how="all")
    within = (grouped.last() - grouped.first())[grouped.count() > 1].abs().mean().mean()
    across = firsts.diff().abs().mean().mean()
    unrelated = (firsts - firsts.iloc[np.random.default_rng(0).permutation(len(firsts))].to_numpy()).abs().mean().mean()
    return bool(across < STILL * unrelated and not within >= STILL * across)


def _merged(run: Run, columns: Mapping[str, Columns], longest: float) -> Run:
    assert run.times is not None
    is_first = np.r_[True, intervals(run) > longest]
    tables = {}
    for role in run.tables:
        values = pd.DataFrame(columns[role].read(run)).groupby(is_first.cumsum()).first()
        tables[role] = Table(values.to_numpy(float), columns[role].names)
    return Run(tables, run.times[is_first], run.label)
