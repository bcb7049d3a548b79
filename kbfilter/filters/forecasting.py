"""Forecasts are filtering with nothing observed."""

from dataclasses import replace
from itertools import islice

import numpy as np

from kbfilter.core.arrays import blocks
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.protocol import Forecaster
from kbfilter.recovery.cloud import Points
from kbfilter.recovery.estimate import Estimate, Pending
from kbfilter.recovery.series import lightened


def forecast_states(ensemble: Ensemble, progress: Progress, rows: Rows) -> list[Estimate]:
    ensemble, progress = _forecasters(ensemble, progress, rows)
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
    ensemble, progress = _forecasters(ensemble, progress, rows)
    if not isinstance(ensemble.lead, Forecaster):
        raise InputError("this rule has no model of the sensor, so it cannot forecast the observations")
    resolution = Resolution(np.full(space.size, 0.005), np.full(space.size, 0.1), 1.0, 2048)
    expected = ensemble.lead.observe(progress.states[0], rows, seed)
    offsets = progress.offsets.present[:, None] if progress.offsets else 0
    filled = (Belief(np.nan_to_num(belief.points) + offsets, belief.weights) for belief in expected)
    counts = (chunk.stop - chunk.start for chunk in blocks(len(rows), 1, 64))
    return [Pending.plain(Points.gather(islice(filled, count), count, resolution), space).stored() for count in counts]


def _forecasters(ensemble: Ensemble, progress: Progress, rows: Rows) -> tuple[Ensemble, Progress]:
    """The members that can look ahead. Where the others know most, these set off from their last answer."""
    kept = ensemble.forecasters
    fewer, states = ensemble.select(kept), tuple(progress.states[k] for k in kept)
    if progress.answer is not None:
        states = tuple(member.run(member.start(progress.answer), rows.blank())[1] for member in fewer.members)
    return fewer, replace(progress, states=states, misfits=None if progress.misfits is None else progress.misfits[kept])
