"""Smoothed beliefs and whole paths from a mix. The calibrator treats them as it does filtered beliefs."""

from collections.abc import Sequence
from copy import deepcopy
from typing import cast

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import expit, softmax

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.errors import InputError
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.filters import explanations
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.filters.faults.diagnosis import Diagnosis, View
from kbfilter.filters.protocol import PathFinder, Smoother
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import MEMBER_COMPONENTS, Pending, Widening
from kbfilter.recovery.modes import climb

STAY = 200  # rows over which a path sees the shares averaged, as it jumps whenever it changes member
PEAK_MOVES = 0.9  # the weight from which a filter that lacks some readings has the higher peak, for all its width


def smooth(ensemble: Ensemble, start: Progress, rows: Rows, lag: int | None = None) -> Pending:
    """With a `lag`, each row looks only that many rows ahead."""
    if not _can_smooth(ensemble):
        raise InputError("this rule has no backward pass, so it cannot smooth")
    (believing, doubting, _), weights = _explained(ensemble, start, rows, lag)
    believed = _smoothed(ensemble, start, rows, believing, lag)
    if not weights.any():
        return believed
    return explanations.mixed(believed, _smoothed(ensemble, start, rows, doubting, lag), weights, doubting)


def sample_paths(ensemble: Ensemble, start: Progress, rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Whole paths (row, path, coordinate), from the smoother's members, calibrated as it is but for its broad part.

    A path keeps one place in the members' shares and one of the widths throughout, as a run keeps its day.
    """
    (believing, doubting, _), weights = _explained(ensemble, start, rows)
    if not weights.any():
        return _drawn(ensemble, start, rows, believing, count, rng)
    # With the same random numbers under both explanations, a path hardly jumps where it changes from one to the other.
    believed = _drawn(ensemble, start, rows, believing, count, deepcopy(rng))
    doubted = _drawn(ensemble, start, rows, doubting, count, rng)
    return np.where((_places(count, rng) < weights[:, None])[..., None], doubted, believed)


def most_probable_path(ensemble: Ensemble, start: Progress, rows: Rows) -> Array:
    """(row, coordinate). Where the explanations are evenly matched, it believes the readings."""
    (believing, doubting, _), weights = _explained(ensemble, start, rows)
    path = _likeliest(ensemble, start, rows, believing)
    if (is_doubted := weights > PEAK_MOVES).any():
        path[is_doubted] = _likeliest(ensemble, start, rows, doubting)[is_doubted]
    return path


def _explained(ensemble: Ensemble, start: Progress, rows: Rows, lag: int | None = None) -> tuple[Diagnosis, Array]:
    """The views of the rows, and the weight (row,) of the doubting one, given the later rows of each dispute too."""
    diagnosis, progress = explanations.diagnosed(ensemble, start, rows)
    if diagnosis.chances is None:
        return diagnosis, np.zeros(len(rows))
    weights = []
    for _, _, prior, evidence in explanations.weighed(ensemble, progress, rows, diagnosis):
        furthest = np.minimum(np.arange(len(prior)) + (len(prior) if lag is None else lag), len(prior) - 1)
        weights.append(expit(prior + evidence[furthest]))
    return diagnosis, np.concatenate(weights)


def _smoothed(ensemble: Ensemble, start: Progress, rows: Rows, view: View, lag: int | None = None) -> Pending:
    each = zip(cast(tuple[Smoother[object], ...], ensemble.members), start.states, ensemble.shown(view), strict=True)
    traces = [member.smooth(state, shown, lag) for member, state, shown in each]
    return ensemble.combine(traces, rows, view, start)[0]


def _drawn(ensemble: Ensemble, start: Progress, rows: Rows, view: View, count: int, rng: np.random.Generator) -> Array:
    members, shown = _path_finders(ensemble), ensemble.shown(view)
    if len(members) == 1 and not (_can_smooth(ensemble) and _is_stretched(ensemble.run(start, rows, view)[0])):
        return members[0].sample_paths(start.states[0], shown[0], count, rng)
    smoothed, space = _smoothed(ensemble, start, rows, view), ensemble.space
    shares = uniform_filter1d(smoothed.shares, STAY, axis=0, mode="reflect")
    owners = (_places(count, rng)[:, None] > shares.cumsum(1)[:, None, :-1]).sum(2)
    paths = np.empty((len(rows), count, space.size))
    for k, member in enumerate(members):
        if not len(wanted := np.flatnonzero((owners == k).any(0))):
            continue
        drawn = member.sample_paths(start.states[k], shown[k], len(wanted), rng)
        widths = smoothed.mix.widths[:, [k]] * smoothed.widening.draw(k, len(wanted), rng)
        mixture = smoothed.clouds[k].recover(space, MEMBER_COMPONENTS)
        drawn = _stretched(drawn, widths, mixture, smoothed.widening, space) + smoothed.mix.shift(k)[:, None]
        paths[:, wanted] = np.where((owners[:, wanted] == k)[..., None], drawn, paths[:, wanted])
    return space.fold(paths)


def _likeliest(ensemble: Ensemble, start: Progress, rows: Rows, view: View) -> Array:
    """The path of the member with the greatest share picks the modes. Each step then climbs to its peak in the mix."""
    members, shown = _path_finders(ensemble), ensemble.shown(view)
    if len(members) == 1:
        return members[0].most_probable_path(start.states[0], shown[0])
    smoothed, space = _smoothed(ensemble, start, rows, view), ensemble.space
    k = int(smoothed.shares.sum(0).argmax())
    path = space.fold(members[k].most_probable_path(start.states[k], shown[k]) + smoothed.mix.shift(k))
    peaks = Density(smoothed.mixture, space).each(lambda part, steps: climb(part, path[steps, None], 2e-3, 200)[0])
    return np.where(space.is_discrete, path, peaks[:, 0])


def _places(count: int, rng: np.random.Generator) -> Array:
    """Stratified draws from 0 to 1, in a random order."""
    return (rng.permutation(count) + rng.random(count)) / count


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
