"""Smoothed beliefs and whole paths from a mix. The calibrator treats them as it does filtered beliefs."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import softmax

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.protocol import PathFinder, Smoother
from kbfilter.recovery.estimate import MEMBER_COMPONENTS, Pending, Widening

STAY = 200  # rows over which a path sees the shares averaged, as it jumps whenever it changes member


def smooth(ensemble: Ensemble, start: Progress, rows: Rows, lag: int | None = None) -> Pending:
    """With a `lag`, each row looks only that many rows ahead."""
    if not _can_smooth(ensemble):
        raise InputError("this rule has no backward pass, so it cannot smooth")
    seen, views, _ = ensemble.screened(start, rows)
    members = cast(tuple[Smoother[object], ...], ensemble.members)
    traces = [member.smooth(state, view, lag) for member, state, view in zip(members, start.states, views, strict=True)]
    return ensemble.combine(traces, rows, seen, start)[0]


def sample_paths(ensemble: Ensemble, start: Progress, rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Whole paths (row, path, coordinate), from the smoother's members, calibrated as it is but for its broad part.

    A path keeps one place in the members' shares and one of the widths throughout, as a run keeps its day.
    """
    members, views = _path_finders(ensemble), ensemble.screened(start, rows)[1]
    if len(members) == 1 and not (_can_smooth(ensemble) and _is_stretched(ensemble.run(start, rows)[0])):
        return members[0].sample_paths(start.states[0], views[0], count, rng)
    smoothed, space = smooth(ensemble, start, rows), ensemble.space
    places = (rng.permutation(count) + rng.random(count)) / count
    shares = uniform_filter1d(smoothed.shares, STAY, axis=0, mode="reflect")
    owners = (places[:, None] > shares.cumsum(1)[:, None, :-1]).sum(2)
    paths = np.empty((len(rows), count, space.size))
    for k, member in enumerate(members):
        if not len(wanted := np.flatnonzero((owners == k).any(0))):
            continue
        drawn = member.sample_paths(start.states[k], views[k], len(wanted), rng)
        widths = smoothed.mix.widths[:, [k]] * smoothed.widening.draw(k, len(wanted), rng)
        mixture = smoothed.clouds[k].recover(space, MEMBER_COMPONENTS)
        drawn = _stretched(drawn, widths, mixture, smoothed.widening, space) + smoothed.mix.shift(k)[:, None]
        paths[:, wanted] = np.where((owners[:, wanted] == k)[..., None], drawn, paths[:, wanted])
    return space.fold(paths)


def most_probable_path(ensemble: Ensemble, start: Progress, rows: Rows) -> Array:
    """(row, coordinate), by the member with the greatest share of these rows."""
    members, views = _path_finders(ensemble), ensemble.screened(start, rows)[1]
    if len(members) == 1:
        return members[0].most_probable_path(start.states[0], views[0])
    mix = smooth(ensemble, start, rows).mix
    k = int(mix.shares.sum(0).argmax())
    return ensemble.space.fold(members[k].most_probable_path(start.states[k], views[k]) + mix.shift(k))


def _can_smooth(ensemble: Ensemble) -> bool:
    return all(isinstance(member, Smoother) for member in ensemble.members)


def _path_finders(ensemble: Ensemble) -> Sequence[PathFinder[object]]:
    members = [member for member in ensemble.members if isinstance(member, PathFinder)]
    if len(members) < len(ensemble.members) or (len(members) > 1 and not _can_smooth(ensemble)):
        raise InputError("this rule has no backward pass, so it cannot give whole paths")
    return members


def _is_stretched(estimate: Pending) -> bool:
    widening = estimate.widening
    return bool((estimate.mix.widths != 1).any() or widening.shares[:, :-1][:, widening.widths != 1].any())


def _stretched(points: Array, widths: Array, mixture: Mixture, widening: Widening, space: Space) -> Array:
    """Move `points` (row, path, coordinate) out from the components that they belong to, as those are stretched."""
    moved = np.empty(points.shape)
    for rows in blocks(len(points), points[0].size * mixture.components):
        part = mixture[rows]
        near = space.above(part.means[:, :1] - np.pi, points[rows])
        variances, axes = part.spectrum
        growth = widening.factors(variances[:, :, None], widths[rows, None, :, None]) - 1
        steps = ((near[:, None] - part.means[:, :, None]) @ axes * growth) @ axes.mT
        moved[rows] = near + np.einsum("tkp,tkpd->tpd", softmax(part.log_terms(near), 1), steps) * ~space.is_discrete
    return moved
