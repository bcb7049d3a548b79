"""Smoothed beliefs and whole paths from a mix, by whichever of its members have a backward pass."""

from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.protocol import Filter, PathFinder, Smoother, Trace
from kbfilter.recovery.estimate import Pending

NO_PATHS = "this rule has no backward pass, so it cannot give whole paths"


def smooth(ensemble: Ensemble, start: Progress, rows: Rows, lag: int | None = None) -> Pending:
    """With a `lag`, each row looks only that many rows ahead. A member with no backward pass stays as filtered."""
    if not isinstance(ensemble.lead, Smoother):
        raise InputError("this rule has no backward pass, so it cannot smooth")

    def work(member: Filter[Any], state: Any, rows: Rows) -> tuple[Trace, Any]:
        return (member.smooth(state, rows, lag), state) if isinstance(member, Smoother) else member.run(state, rows)

    seen = ensemble.screened(start, rows)[0]
    return ensemble.combine(ensemble.traced(start, seen.rows, work)[0], rows, seen, start)[0]


def sample_paths(ensemble: Ensemble, start: Progress, rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Whole paths (row, path, coordinate), from each member in proportion to its share."""
    rows = ensemble.screened(start, rows)[0].rows
    able = [
        (member, state, share)
        for member, state, share in zip(ensemble.members, start.states, ensemble.shares, strict=True)
        if (member is ensemble.lead or _can_read(member, rows)) and isinstance(member, PathFinder)
    ]
    if not able:
        raise InputError(NO_PATHS)
    shares = np.array([share for *_, share in able])
    counts = zip(able, rng.multinomial(count, shares / shares.sum()), strict=True)
    paths = [member.sample_paths(state, rows, wanted, rng) for (member, state, _), wanted in counts if wanted]
    return np.concatenate(paths, 1)[:, rng.permutation(count)]


def most_probable_path(ensemble: Ensemble, start: Progress, rows: Rows) -> Array:
    """(row, coordinate), by the lead filter alone."""
    if not isinstance(ensemble.lead, PathFinder):
        raise InputError(NO_PATHS)
    return ensemble.lead.most_probable_path(start.states[0], ensemble.screened(start, rows)[0].rows)


def _can_read(member: Filter[Any], rows: Rows) -> bool:
    return (member.splits_steps or not rows.is_split) and (member.heeds_known_states or rows.known is None)
