"""Forecasts are filtering with nothing observed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from kbfilter.core.arrays import Array, blocks, row_key
from kbfilter.embeddings.belief import Belief, Grain, Rows
from kbfilter.embeddings.space import Space
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.filtering import Carry, Filter
from kbfilter.recovery.cloud import Tape
from kbfilter.recovery.estimate import Estimate, Pending
from kbfilter.recovery.series import lightened


def forecast_states(ensemble: Ensemble, progress: Progress, rows: Rows) -> list[Estimate]:
    ensemble, progress = _filters_only(ensemble, progress)
    parts: list[Estimate] = []
    held = 0
    for chunk in blocks(len(rows), 1, 1024):
        part, progress = ensemble.run(progress, rows[chunk])
        held += part.bytes
        parts.append(lightened(part, held))
    return parts


def forecast_observations(
    ensemble: Ensemble, progress: Progress, rows: Rows, space: Space, seed: int
) -> list[Estimate]:
    """By the lead filter alone. A channel that it does not model stays at its training mean."""
    ensemble, progress = _filters_only(ensemble, progress)
    grain = Grain(np.full(space.size, 0.005), np.full(space.size, 0.1), 1.0, 2048)
    observed = _observed(ensemble.lead, progress.carries[0], rows, seed)
    parts: list[Estimate] = []
    for chunk in blocks(len(rows), 1, 64):
        tape = Tape(chunk.stop - chunk.start, grain)
        for points, weights in islice(observed, chunk.stop - chunk.start):
            tape.append(points, weights)
        parts.append(Pending.plain(tape.cloud(), space).stored())
    return parts


def _observed(lead: Filter, carry: Carry, rows: Rows, seed: int) -> Iterator[tuple[Array, Array]]:
    last = None if carry.history is None else carry.history[:, None]
    for number, step in zip(rows.numbers.tolist(), lead.steps(carry, rows), strict=True):
        expected = lead.update.observe(step.predicted, np.random.default_rng(row_key(seed, number)))
        points = expected.points
        if lead.innovations:
            plain, fresh = np.split(points, 2)
            persistent = fresh + lead.innovations.persistence[:, None] * (np.nan if last is None else last)
            last = points = np.where(np.isnan(persistent), plain, persistent)
        yield np.nan_to_num(points), expected.weights


def _filters_only(ensemble: Ensemble, progress: Progress) -> tuple[Ensemble, Progress]:
    """A decoder cannot look ahead. Where it knows most, the filters set off from its last answer."""
    filters = {k: member for k, member in enumerate(ensemble.members) if isinstance(member, Filter)}
    kept, carries = list(filters), progress.carries
    decoded = [(k not in filters) * ensemble.shares[k] * carry.trust for k, carry in enumerate(carries)]
    starts = [carries[k] for k in kept]
    if sum(decoded) > 0.5 and (density := carries[np.argmax(decoded)].answer):
        answer = Belief.even(density.quadrature(256)[0].T)
        starts = [replace(carries[k], belief=member.transition.start(answer)) for k, member in filters.items()]
    shares, widening = ensemble.shares[kept], replace(ensemble.widening, shares=ensemble.widening.shares[kept])
    fewer = replace(ensemble, members=tuple(filters.values()), shares=shares / shares.sum(), widening=widening)
    return fewer, replace(progress, carries=tuple(starts))
