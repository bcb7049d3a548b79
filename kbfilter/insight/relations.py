"""What the other channels call for in each one: a ridge regression of every channel on the rest, all in one solve.

Every target is also a feature. With H the inverse of the features' penalised Gram matrix, and g the features that a
channel has any part in, the regression of those on all the others has the coefficients −H[:, g] H[g, g]⁻¹ (the
conditional mean of a Gaussian, written with its precision matrix). So a channel costs a small solve, and not a fit.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.signal import lfilter

from kbfilter.core.arrays import Array

SPANS = (4, -4, 16, 64)  # rows, of running averages; a negative one runs back from the future
MOST_FEATURES = 400
ROWS_PER_FEATURE = 8
MOST_PAIRED = 10  # columns
PENALTIES = (1e-4, 1e-2, 0.3, 10.0)  # per row


@dataclass(frozen=True)
class Features:
    """The columns themselves, then as many as the rows can bear of their squares, products and running averages."""

    limits: Array  # (2, column) beyond which a product stays level
    pairs: Array  # (2, product)
    spans: tuple[int, ...]

    @classmethod
    def fit(cls, values: Array) -> "Features":
        rows, size = values.shape
        room = min(MOST_FEATURES, rows // ROWS_PER_FEATURE) - size
        pairs = list(combinations_with_replacement(range(size), 2)) if size <= MOST_PAIRED else []
        if not 0 < len(pairs) <= room:
            pairs = [(j, j) for j in range(size)] if size <= room else []
        spans = SPANS[: max(room - len(pairs), 0) // size]
        return cls(np.quantile(values, [0.001, 0.999], axis=0), np.array(pairs, int).reshape(-1, 2).T, spans)

    def __call__(self, values: Array, starts: Array) -> Array:
        """(row, feature), from `values` (row, column) with no gaps. Runs begin at the rows `starts`."""
        held = values.clip(*self.limits)
        runs = np.split(values, starts[1:])
        averages = [np.concatenate([_running_average(run, span) for run in runs]) for span in self.spans]
        return np.hstack([values, held[:, self.pairs[0]] * held[:, self.pairs[1]], *averages])

    @property
    def sources(self) -> Array:
        """(2, feature) the one or two columns that each feature is made of."""
        own = np.tile(np.arange(self.limits.shape[1]), (2, 1))
        return np.hstack([own, self.pairs, *[own] * len(self.spans)])


@dataclass(frozen=True)
class Relations:
    features: Features
    centre: Array  # (feature,)
    coefficients: Array  # (feature, column)

    @classmethod
    def fit(cls, values: Array, starts: Array, folds: Array, channels: Array) -> tuple["Relations", Array]:
        """Also returns the held-out predictions (row, column). Each column gets the penalty that predicts it best.

        values: (row, column), standardised and with no gaps.
        channels: (column,) the channel that each column belongs to, as an angle has two.
        """
        features = Features.fit(values)
        table = features(values, starts)
        groups = [np.flatnonzero((channels[features.sources] == own).any(0)) for own in np.unique(channels)]
        held_out = np.zeros((len(PENALTIES), *values.shape))
        for fold in np.unique(folds) if np.ptp(folds) else ():
            is_held = folds == fold
            centre, options = _solve(table[~is_held], groups, len(channels))
            held_out[:, is_held] = centre[: len(channels)] + (table[is_held] - centre) @ options
        best = abs(held_out - values).mean(1).argmin(0)
        columns = np.arange(len(channels))
        centre, options = _solve(table, groups, len(channels))
        return cls(features, centre, options[best, :, columns].T), held_out[best, :, columns].T

    def __call__(self, values: Array, starts: Array) -> Array:
        """(row, column): each column as the other channels predict it."""
        centred = self.features(values, starts) - self.centre
        return np.asarray(self.centre[: values.shape[1]] + centred @ self.coefficients)


def _solve(table: Array, groups: list[Array], size: int) -> tuple[Array, Array]:
    """The features' mean, and coefficients (penalty, feature, column) for the first `size` features."""
    centre = table.mean(0)
    gram = (table - centre).T @ (table - centre) / len(table)
    options = np.zeros((len(PENALTIES), len(gram), size))
    for coefficients, penalty in zip(options, PENALTIES, strict=True):
        precision = np.linalg.inv(gram + penalty * np.diag(np.maximum(gram.diagonal(), 1)))
        for group in groups:
            slopes = -np.linalg.solve(precision[np.ix_(group, group)], precision[group])
            slopes[:, group] = 0
            coefficients[:, group[group < size]] = slopes[group < size].T
    return centre, options


def _running_average(run: Array, span: int) -> Array:
    """m_t = m_{t−1} + (y_t − m_{t−1}) / span, from the run's first value."""
    if span < 0:
        return _running_average(run[::-1], -span)[::-1]
    return np.asarray(run[0] + lfilter([1 / span], [1, 1 / span - 1], run - run[0], axis=0))
