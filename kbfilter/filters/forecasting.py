"""Forecasts are filtering with nothing observed."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from kbfilter.core.arrays import blocks
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.filters import explanations
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.faults.diagnosis import NEGLIGIBLE
from kbfilter.filters.protocol import Forecaster
from kbfilter.recovery.cloud import Points
from kbfilter.recovery.estimate import Estimate, Pending
from kbfilter.recovery.series import lightened


def forecast_states(ensemble: Ensemble, progress: Progress, rows: Rows) -> list[Estimate]:
    parts: list[Estimate] = []
    held = 0
    for chunk in blocks(len(rows), 1, 1024):
        found, progress = explanations.run(ensemble, progress, rows[chunk])
        held += sum(part.bytes for part in found)
        parts += [lightened(part, held) for part in found]
    return parts


def forecast_observations(
    ensemble: Ensemble, progress: Progress, rows: Rows, space: Space, seed: int
) -> list[Estimate]:
    """A channel that a member does not model stays at its training mean."""
    if not (isinstance(ensemble.lead, Forecaster) and space.size):
        raise InputError("this rule has no model of the sensor, so it cannot forecast the observations")
    resolution = Resolution(np.full(space.size, 0.005), np.full(space.size, 0.1), 1.0, 2048)
    expected = _expected(ensemble, progress, rows, seed)
    counts = (chunk.stop - chunk.start for chunk in blocks(len(rows), 1, 64))
    clouds = (Points.gather(islice(expected, count), count, resolution) for count in counts)
    return [Pending.plain(cloud, space).stored() for cloud in clouds]


def _expected(ensemble: Ensemble, progress: Progress, rows: Rows, seed: int) -> Iterator[Belief]:
    """The observation at each row, from the members that have a likelihood, by their shares."""
    branches = [(progress, 1.0, 1 - NEGLIGIBLE)]
    if dispute := progress.dispute:
        branches = [(progress, 1 - dispute.weight, 1 - NEGLIGIBLE), (dispute.branch, dispute.weight, NEGLIGIBLE)]
    chances, sizes = progress.offsets.present if progress.offsets else (np.zeros(1), np.zeros(1))
    streams, offsets, shares = [], [], []
    for branch, weight, least_chance in branches:
        for member, state, share in zip(ensemble.members, branch.states, ensemble.calibrator.shares, strict=True):
            if isinstance(member, Forecaster) and (member.has_density or member is ensemble.lead):
                streams.append(member.observe(state, rows, seed))
                offsets.append((sizes * (chances > least_chance) * member.has_sensor)[:, None])
                shares.append(weight * share)
    for beliefs in zip(*streams, strict=True):
        points = [np.nan_to_num(belief.points) + offset for belief, offset in zip(beliefs, offsets, strict=True)]
        weights = [share / sum(shares) * belief.weights for belief, share in zip(beliefs, shares, strict=True)]
        yield Belief(np.hstack(points), np.concatenate(weights))
