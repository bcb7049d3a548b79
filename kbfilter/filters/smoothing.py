"""Smoothed beliefs and whole paths from a mix, by whichever of its members have a backward pass."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.protocol import PathFinder, Smoother
from kbfilter.recovery.estimate import Pending

NO_PATHS = "this rule has no backward pass, so it cannot give whole paths"


def smooth(ensemble: Ensemble, rows: Rows, lag: int | None = None, prior: Belief | None = None) -> Pending:
    """With a `lag`, each row looks only that many rows ahead. A member with no backward pass stays as filtered."""
    if not isinstance(ensemble.lead, Smoother):
        raise InputError("this rule has no backward pass, so it cannot smooth")
    start = ensemble.start(prior)
    seen, _ = ensemble.screened(start, rows)
    traces = [
        member.smooth(state, seen.rows, lag) if isinstance(member, Smoother) else member.run(state, seen.rows)[0]
        for member, state in zip(ensemble.members, start.states, strict=True)
    ]
    return ensemble.combine(traces, rows, seen, start)[0]


def sample_paths(
    ensemble: Ensemble, rows: Rows, count: int, rng: np.random.Generator, prior: Belief | None = None
) -> Array:
    """Whole paths (row, path, coordinate), from each member in proportion to its share."""
    start = ensemble.start(prior)
    rows = ensemble.screened(start, rows)[0].rows
    starts = zip(ensemble.members, start.states, ensemble.shares, strict=True)
    able = [(member, state, share) for member, state, share in starts if isinstance(member, PathFinder)]
    if not able:
        raise InputError(NO_PATHS)
    shares = np.array([share for *_, share in able])
    counts = zip(able, rng.multinomial(count, shares / shares.sum()), strict=True)
    paths = [member.sample_paths(state, rows, wanted, rng) for (member, state, _), wanted in counts if wanted]
    return np.concatenate(paths, 1)[:, rng.permutation(count)]


def most_probable_path(ensemble: Ensemble, rows: Rows, prior: Belief | None = None) -> Array:
    """(row, coordinate), by the lead filter alone."""
    start = ensemble.start(prior)
    if not isinstance(ensemble.lead, PathFinder):
        raise InputError(NO_PATHS)
    return ensemble.lead.most_probable_path(start.states[0], ensemble.screened(start, rows)[0].rows)
