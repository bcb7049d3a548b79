"""Choose a few products of inputs for one target, by stepwise regression (compare Brunton, Proctor and Kutz 2016).

A term is three rows of a table whose row 0 is all ones, so (0, 0, 0) is the constant and (0, 0, j) is linear.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import fft

from kbfilter.core.arrays import Array

SIGNIFICANT = 4.0  # standard errors, and one more for a product, as hundreds of those are tried
MOST_TERMS = 48
SHORTLIST = 60
ROUNDS = 6
LENIENCY = 0.3
FEW_INPUTS = 12  # up to here every triple is tried, and beyond only those that extend a chosen pair
DEGREE_HANDICAP = 0.8
COLLINEAR = 1e-4
HIDDEN_SWINGS = 4.0

Term = tuple[int, int, int]
CONSTANT: Term = (0, 0, 0)


class Fit(NamedTuple):
    terms: list[Term]
    coefficients: Array
    errors: Array  # the coefficients' standard errors


def evaluate(table: Array, terms: list[Term]) -> Array:
    """(term, row) from `table` (1 + input, row)."""
    first, second, third = np.array(terms).T
    return np.asarray(table[first] * table[second] * table[third])


def stepwise(table: Array, target: Array, precision: Array, banned: int = 0) -> Fit:
    """Rows are in time order, and `precision` (row,) weights them. The linear term of input `banned` is left out.

    Each round shortlists the terms that correlate with the residuals, adds them while they pay, and drops those that
    are not significant. Cost: O(rows · (inputs² + shortlist²)) a round.
    """
    terms, weights = [CONSTANT], precision
    residuals = target - np.average(target, weights=weights)
    is_last = False
    for attempt in range(1, ROUNDS + 2):
        pool = list(dict.fromkeys([*terms, *_shortlist(table, terms, residuals, weights)]))
        pool = [term for term in pool if not banned or term != (0, 0, banned)]
        features, rooted = evaluate(table, pool) * np.sqrt(weights), target * np.sqrt(weights)
        degrees = np.count_nonzero(pool, axis=1)
        added = _forward(features, rooted, degrees)
        # While true terms are missing, the errors that they leave make the others look weaker than they are.
        bars = (SIGNIFICANT + (degrees[added] > 1)) * (1 if is_last else LENIENCY)
        kept, coefficients, errors = backward(features[added], rooted, bars)
        earlier, terms = terms, [pool[added[k]] for k in kept]
        residuals = target - coefficients @ evaluate(table, terms)
        weights = precision * robust_weights(residuals * np.sqrt(precision))
        if is_last:
            break
        is_last = attempt == ROUNDS or len(terms) <= len(earlier) or len(terms) <= 3
    return Fit(terms, coefficients, errors)


def robust_weights(residuals: Array) -> Array:
    """Cauchy's, wide enough to cost Gaussian noise only 1% of its efficiency."""
    return np.asarray(1 / (1 + (residuals / (3 * np.quantile(abs(residuals), 0.85) + 1e-12)) ** 2))


def _shortlist(table: Array, terms: list[Term], residuals: Array, weights: Array) -> list[Term]:
    singles: list[Term] = [(0, 0, j) for j in range(1, len(table))]
    pairs: list[Term] = [term for term in terms if not term[0] and term[1]]
    if len(singles) <= FEW_INPUTS:
        pairs = [(0, a, b) for a, b in combinations_with_replacement(range(1, len(table)), 2)]
    parents = singles + pairs
    values = evaluate(table, parents)
    weighted = values * weights
    gains = ((weighted * residuals) @ table[1:].T) ** 2 / ((weighted * values) @ table[1:].T ** 2 + 1e-12)
    # Pairs and triples each get their own places, as a strong pair lends its correlation to many triples.
    for part in (slice(len(singles)), slice(len(singles), None)):
        for parent, j in zip(*np.divmod(np.argsort(-gains[part], None)[:SHORTLIST], len(table) - 1), strict=True):
            a, b, c = sorted((*parents[part][parent][1:], int(j) + 1))
            singles.append((a, b, c))
    return singles


def _forward(features: Array, target: Array, degrees: Array) -> list[int]:
    """Orthogonal least squares on the Gram matrix, from the constant in place 0."""
    gram, pulls, left = features @ features.T, features @ target, float(target @ target)
    norms, floor, most = gram.diagonal().copy(), 1e-12 * left + 1e-300, min(MOST_TERMS, len(target) // 5)
    added, best = [], 0
    while True:
        added.append(best)
        column, pull = gram[best] / np.sqrt(gram[best, best]), pulls[best] / np.sqrt(gram[best, best])
        gram, pulls, left = gram - np.outer(column, column), pulls - pull * column, left - pull**2
        is_new = gram.diagonal() > COLLINEAR * norms
        gains = is_new * pulls**2 / np.where(is_new, gram.diagonal(), 1)
        best = int((gains * DEGREE_HANDICAP**degrees).argmax())
        noise = max(left - gains[best], floor) / max(len(target) - len(added) - 1, 1)
        if len(added) >= most or gains[best] < 0.6 * SIGNIFICANT**2 * noise:
            return added


def backward(features: Array, target: Array, bars: Array) -> tuple[list[int], Array, Array]:
    """Drop the weakest term while it is short of its bar. Returns the rest, their coefficients and standard errors."""
    gram, pulls, kept = features @ features.T, features @ target, list(range(len(features)))
    inverse = np.linalg.inv(gram)
    inflation = _error_variances(inverse @ features, target - pulls @ inverse @ features) / inverse.diagonal()
    while True:
        inverse = np.linalg.inv(gram[np.ix_(kept, kept)])
        coefficients, errors = inverse @ pulls[kept], np.sqrt(inverse.diagonal() * inflation[kept]) + 1e-12
        scores = np.r_[np.inf, (abs(coefficients) / errors - bars[kept])[1:]]
        if scores.min() >= 0:
            return kept, coefficients, errors
        del kept[scores.argmin()]


def _error_variances(influences: Array, residuals: Array) -> Array:
    """Of each coefficient `influences` @ noise, allowing for noise that is uneven or that persists.

    The second is its mean square over every circular shift of the residuals, by Parseval's theorem. A slow input,
    such as a position, then needs far more evidence than a quick one to be credited with a slow error.
    """
    rows, length = len(residuals), fft.next_fast_len(len(residuals), real=True)
    spectra = abs(fft.rfft(influences, length)) ** 2 @ abs(fft.rfft(residuals, length)) ** 2
    uneven, persistent = influences**2 @ residuals**2, 2 * spectra / (length * rows)
    # The fit has itself taken the slowest swings out of the residuals.
    persistent *= np.where(persistent > 2 * (influences**2).sum(1) * (residuals**2).mean(), HIDDEN_SWINGS, 1)
    return np.asarray(np.maximum(uneven, persistent) * rows / max(rows - len(influences), 1))
