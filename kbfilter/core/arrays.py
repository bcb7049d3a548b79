"""Array helpers that every layer shares."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from kbfilter.core.compiled import compiled, plain

Array = NDArray[Any]

WORKING_CELLS = 2_000_000
STRETCHES = 20
GOLDEN = 0.6180339887  # the fractional parts of its multiples spread evenly


def blocks(rows: int, cells_per_row: int, cells: int = WORKING_CELLS) -> Iterator[slice]:
    """Cut `rows` into slices whose temporary arrays hold about `cells` numbers."""
    size = max(1, cells // max(1, cells_per_row))
    return (slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size))


def evenly(count: int, most: int) -> Array:
    """At most `most` evenly spaced indices below `count`."""
    return np.arange(min(count, most)) * count // max(1, min(count, most))


def scattered(count: int, most: int) -> Array:
    """At most `most` sorted indices below `count`, irregular so that they miss no periodic pattern."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def effective_count(weights: Array) -> Array:
    """How many equal weights would be as informative as those along the last axis (Kish)."""
    squares = np.einsum("...n,...n->...", weights, weights)
    return np.asarray(weights.sum(-1) ** 2 / np.maximum(squares, np.finfo(weights.dtype).tiny))


def standard_error(values: Array, about: float | None = None, stretches: int = STRETCHES) -> float:
    """Of the mean, from stretches of rows, as neighbouring rows are alike. `about` is the true mean, if known."""
    means = np.array([part.mean() for part in np.array_split(values, min(stretches, len(values)))])
    return float(np.sqrt(np.mean((means - (means.mean() if about is None else about)) ** 2) / len(means)))


def episodes(errors: Array) -> float:
    """How many independent rows the `errors` (row, coordinate), in time order, are worth, by batch means."""
    stretches = min(STRETCHES, max(len(errors) // 8, 1))
    ratios = [standard_error(own, 0, stretches) ** 2 / (np.mean(own**2) + 1e-300) for own in errors.T]
    return float(1 / max(np.mean(ratios), 1 / len(errors)))


def systematic_indices(weights: Array, count: int, offset: float = 0.5) -> Array:
    """`count` sorted indices in proportion to non-negative `weights` (systematic resampling)."""
    chosen = np.zeros(count + 1, np.intp)
    resample(plain(weights), float(offset), chosen)
    return chosen[:count]


@compiled
def resample(weights: Array, offset: float, chosen: Array) -> None:
    """Fill the zeros of `chosen`, bar the last. Each atom marks where its copies end, and the marks are counted."""
    count, total = len(chosen) - 1, 0.0
    for atom in range(len(weights)):
        total += weights[atom]
    end, scale = offset, count / total
    for atom in range(len(weights) - 1):
        end += weights[atom] * scale
        chosen[int(end) if 0 <= end < count else count] += 1
    marks = 0
    for place in range(count):
        marks += chosen[place]
        chosen[place] = marks


def whiten(covariances: Array) -> Array:
    """The inverses of the lower Cholesky factors of `covariances` (..., d, d). Cost: d³ / 3 each."""
    stack = plain(covariances).reshape(-1, *covariances.shape[-2:])
    whiteners = np.zeros(stack.shape)
    _whiten(stack, whiteners)
    return whiteners.reshape(covariances.shape)


@compiled
def _whiten(covariances: Array, whiteners: Array) -> None:
    """Row j is coordinate j less its regression on those before it, scaled to unit variance."""
    for n in range(len(covariances)):
        for j in range(covariances.shape[1]):
            variance, whiteners[n, j, j] = covariances[n, j, j], 1.0
            for i in range(j):
                slope = 0.0
                for k in range(i + 1):
                    slope += whiteners[n, i, k] * covariances[n, j, k]
                for k in range(i + 1):
                    whiteners[n, j, k] -= slope * whiteners[n, i, k]
                variance -= slope * slope
            least = 1e-15 * covariances[n, j, j]  # below which there is only rounding
            scale = 1 / math.sqrt(least if variance < least else variance)
            for k in range(j + 1):
                whiteners[n, j, k] *= scale


def log_sum_exp(values: Array, axis: int) -> Array:
    """Several times faster than SciPy's, which also handles signs and complex numbers."""
    peak = np.nan_to_num(values.max(axis, keepdims=True), neginf=0.0)
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.exp(values - peak).sum(axis)) + peak.squeeze(axis))


def solve_positive(matrix: Array, sides: Array) -> Array:
    """Solve a positive-definite system without the checks that dominate at this size."""
    _, solution, failed = lapack.dposv(matrix.T, sides, lower=True)
    return np.linalg.lstsq(matrix, sides)[0] if failed else np.asarray(solution)


def forward_filled(values: Array) -> Array:
    """Each NaN of `values` (row, column) replaced by the last value before it, if there is one."""
    latest = np.maximum.accumulate(np.isfinite(values) * np.arange(len(values))[:, None])
    return np.take_along_axis(values, latest, 0)


def pad_to(values: Array, size: int, axis: int, fill: float | None = None) -> Array:
    """Lengthen one axis to `size` with `fill`, or else with copies of its last entry."""
    if values.shape[axis] == size:
        return values
    widths = [(0, size - length if k == axis % values.ndim else 0) for k, length in enumerate(values.shape)]
    return np.pad(values, widths, "edge") if fill is None else np.pad(values, widths, constant_values=fill)


def row_key(seed: int, row: int) -> int:
    """Forty well-mixed bits, so that a row's noise depends on the seed and the row alone."""
    mixed = ((row + 1) * 0x9E3779B97F4A7C15 + seed) % 2**64
    return (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64 >> 24
