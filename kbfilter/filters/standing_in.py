"""What a mix does with a member that cannot take part of a step, or cannot be told a known state."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.protocol import Trace
from kbfilter.recovery.cloud import Cloud

NEARLY = 0.9  # of a step; a row that comes this long after the last whole step completes the next
FORGOTTEN = 30  # steps, after which a known state is taken to tell no more than the readings do


def whole_steps(rows: Rows, phase: float) -> tuple[Array | None, float]:
    """Which rows complete a step, or None if all do; and the part of a step that is left over."""
    if not rows.is_split:
        return None, 0.0
    is_whole = np.empty(len(rows), bool)
    for t, elapsed in enumerate(rows.elapsed.tolist()):
        is_whole[t] = (phase := phase + elapsed) >= NEARLY
        phase = 0.0 if elapsed == math.inf else phase - bool(is_whole[t])
    return is_whole, phase


def on_whole_steps(
    run: Callable[[Any, Rows], tuple[Trace, Any]], state: Any, rows: Rows, is_whole: Array, lead: Trace
) -> tuple[Trace, Any]:
    """Run a member on the rows that complete a step. It has no trust at the others, and misses their readings."""
    if not is_whole.any():
        return lead._replace(trust=np.zeros(len(rows))), state
    own = rows[is_whole]
    trace, state = run(state, replace(own, elapsed=np.where(np.isinf(own.elapsed), np.inf, 1.0), is_split=False))
    latest = (is_whole.cumsum() - 1).clip(0)
    return Trace(trace.cloud[latest], trace.log_likelihood[latest], trace.trust[latest] * is_whole), state


def ages_of(rows: Rows, since_known: float) -> Array | None:
    """The steps (row,) since a state was known, or None if that is long ago at every row."""
    if rows.known is None and since_known >= FORGOTTEN:
        return None
    times = np.minimum(rows.elapsed, FORGOTTEN).cumsum()
    return np.asarray(times - np.maximum.accumulate(np.where(rows.is_known, times, -since_known)))


def uninformed(trace: Trace, lead: Trace, ages: Array, space: Space) -> Trace:
    """A member that was not told wins its trust back with time, or once the lead is no surer than it is."""
    ratios = (_variances(lead.cloud, space) / _variances(trace.cloud, space)).min(1)
    regained = np.maximum((ages / FORGOTTEN).clip(0, 1) ** 4, ratios.clip(0, 1) ** 2)
    return trace._replace(trust=trace.trust * regained * (ages > 0))


def _variances(cloud: Cloud, space: Space) -> Array:
    """(step, coordinate)."""
    positions, spreads, weights = cloud.outline(np.arange(space.size))
    heaviest = np.take_along_axis(positions, weights.argmax(1)[:, None, None], 2)
    gaps = space.wrapped((positions - heaviest).mT).mT
    gaps = gaps - np.vecdot(gaps, weights[:, None])[..., None]
    return np.asarray(np.vecdot(gaps**2 + spreads**2, weights[:, None]) + 1e-20)
