"""Split the channels into groups that can be learned apart, and find those that are detections in no order."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtri

from kbfilter.core.arrays import Array
from kbfilter.models.joint.layout import MOST_DIRECTIONS, k_means

CELLS = 12
MOST_GROUPS = 6
MOST_DETECTIONS = 12
WIDEST_DETECTION = 6


def independent_groups(inputs: Array, values: Array) -> list[Array]:
    """Groups of the columns of `values` (row, channel) that show no tie to each other, given `inputs` (row, input).

    Two are tied if their errors about a line, or the sizes of those, are correlated within cells of the state.
    The sign may differ from cell to cell, as it does between the samples of a wave.
    """
    size = values.shape[1]
    if not 1 < size <= MOST_DIRECTIONS:
        return [np.arange(size)] * bool(size)
    cells = _cells(inputs)
    strength = np.zeros((2, size, size))
    for cell in cells:
        present, line = np.isfinite(values[cell]), np.c_[np.ones(cell.sum()), inputs[cell]]
        errors = _centred(values[cell], present)
        errors = _centred(errors - line @ np.linalg.lstsq(line, errors)[0], present).clip(-3, 3)
        both = np.stack([errors, _centred(abs(errors), present)])
        strength += (both.mT @ both) ** 2 / np.maximum(present.T @ present.astype(float), 1)
    count, labels = connected_components(_beyond_chance(strength, len(cells)).any(0), directed=False)
    groups = sorted((np.flatnonzero(labels == label) for label in range(count)), key=len, reverse=True)
    if count <= MOST_GROUPS:
        return groups
    large = [group for group in groups[: MOST_GROUPS - 1] if len(group) > 1]
    return [*large, np.sort(np.concatenate(groups[len(large) :]))]


def detection_sets(inputs: Array, values: Array) -> Iterator[list[Array]]:
    """Columns of `values`, in the user's units, that might be detections in no order: as tables (detection, cell).

    Such columns have the same distribution in every cell of the state. So do the samples of a wave, which
    only a fit can tell from them.
    """
    size = values.shape[1]
    if not 1 < size <= MOST_DIRECTIONS:
        return
    cells = _cells(inputs)
    strength = np.zeros((2, size, size))
    for cell in cells:
        # A sign test on each pair: which is the greater, and which lies further from their common middle.
        own = values[cell]
        middles = np.nansum(own, 0) / np.maximum(np.isfinite(own).sum(0), 1)
        gaps = own[:, :, None] - own[:, None]
        signs = np.nan_to_num(np.sign([gaps, gaps * ((own - middles)[:, :, None] + (own - middles)[:, None])]))
        strength += signs.sum(1) ** 2 / np.maximum(abs(signs).sum(1), 1)
    together = np.isfinite(values).T @ np.isfinite(values).astype(float)
    is_alike = ~_beyond_chance(strength, len(cells)).any(0) & (together > 5 * len(cells))
    count, labels = connected_components(is_alike, directed=False)
    kinds = [kind for label in range(count) if len(kind := np.flatnonzero(labels == label)) > 1]
    for length in sorted({len(kind) for kind in kinds}, reverse=True):
        tables = [np.column_stack([kind for kind in kinds if len(kind) == length])]
        # A detection's own cells can be alike too, as east and north are. They come side by side, or in blocks.
        for width in (2, 3) if tables[0].shape[1] == 1 else ():
            if length % width == 0 and length > width:
                tables += [tables[0].reshape(-1, width), tables[0].reshape(width, -1).T]
        if fitting := [
            table for table in tables if len(table) <= MOST_DETECTIONS and table.shape[1] <= WIDEST_DETECTION
        ]:
            yield fitting


def sorted_sets(values: Array) -> Iterator[list[Array]]:
    """Likewise for runs of columns that overlap, and yet are in order in every row: detections sorted by value."""
    before, after = values[:, :-1], values[:, 1:]
    overlap = np.fmin(np.nanmax(before, 0), np.nanmax(after, 0)) > np.fmax(np.nanmin(before, 0), np.nanmin(after, 0))
    for rises, falls in ((before < after, before > after), (before > after, before < after)):
        is_linked = overlap & ~falls.any(0) & (rises.sum(0) > 5 * CELLS)
        for run in np.split(np.arange(values.shape[1]), np.flatnonzero(~is_linked) + 1):
            if 1 < len(run) <= MOST_DETECTIONS:
                yield [run[:, None]]


def _cells(inputs: Array) -> Array:
    count = int(np.clip(len(inputs) // (20 * (1 + inputs.shape[1])), 1, CELLS))
    return np.asarray(k_means(inputs, count, np.random.default_rng(0)).T > 0)


def _centred(values: Array, present: Array) -> Array:
    """Each column with mean 0 and variance 1 where it is present, and 0 elsewhere."""
    count = np.maximum(present.sum(0), 1)
    values = np.where(present, values - np.where(present, values, 0).sum(0) / count, 0)
    return np.asarray(values / np.sqrt((values**2).sum(0) / count + 1e-12))


def _beyond_chance(chi_squares: Array, freedom: int) -> Array:
    return np.asarray(chi_squares > chdtri(freedom, 1e-7))
