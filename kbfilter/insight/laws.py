"""One target as a short sum of products of named inputs, in the user's units and with standard errors.

The terms are chosen as the filters choose theirs, by stepwise regression on standardised inputs (compare Brunton,
Proctor and Kutz 2016). Centring splits one product into several, so the chosen terms are multiplied out, and those
that then cancel are dropped. An input that acts late is found in the residuals, and offered again with its delay.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement

import numpy as np
from scipy.linalg import orth, solve_triangular

from kbfilter.core.arrays import Array, evenly, standard_error
from kbfilter.regression import sparse

MOST_ROWS = 4000
LEAST_ROWS = 12
CONSTANT_BAR = 3.0  # standard errors; lower than the other terms' bar, as it was not picked from among many
DEPENDENT = 1e-9  # a term with less of its length outside the span of the earlier ones adds nothing
LONGEST_DELAY = 60  # rows
MOST_DELAYS = 3
DELAY_GAIN = 0.08  # the share of the residual variance that a delayed input must explain
TERM_PRICE = 0.15  # in the log of the residual variance, for each term that a delay adds to a law
EXACT = 1e-9  # a law that leaves less of the variance leaves only rounding
FEW_INPUTS = 4  # up to here, a delayed input is also tried as a factor of each of the others
CURVE_DEGREE = 4
SCANNED_CELLS = 4_000_000


@dataclass(frozen=True, eq=False)
class Input:
    """One factor that a term may have."""

    name: str
    values: Array  # (row,) in the user's units, NaN where unknown
    column: int  # its place among the factors of a term
    may_lead: bool = False  # whether later rows may be tried, as well as earlier ones
    delay: int = 0  # rows

    def __str__(self) -> str:
        return f"{self.name}[{-self.delay:+d}]" if self.delay else self.name

    def delayed(self, delay: int, runs: Array) -> "Input":
        """Its value so many rows earlier in the same run. `runs` (row,) numbers each row's run."""
        sources = np.arange(len(runs)) - delay
        inside = sources.clip(0, len(runs) - 1)
        is_known = (sources == inside) & (runs[inside] == runs)
        return replace(self, values=np.where(is_known, self.values[inside], np.nan), delay=delay)


Term = tuple[Input, ...]  # its factors; the constant has none


@dataclass(frozen=True)
class Law:
    """target = Σ coefficient · term + residual."""

    terms: list[Term]
    coefficients: Array  # (term,)
    errors: Array  # (term,) standard errors
    sizes: Array  # (term,) the standard deviation of each term times its coefficient
    residuals: Array  # (row,) NaN where the target or a factor is unknown
    unexplained: float  # the share of the target's variance that is left

    @property
    def residual_sd(self) -> float:
        return float(np.sqrt(np.nanmean(self.residuals**2)))


def term_name(term: Term) -> str:
    return "*".join(map(str, term)) or "1"


def find_law(target: Array, inputs: Sequence[Input], runs: Array, precision: Array) -> Law | None:
    """The law of `target` (row,), whose rows are in time order and weighted by `precision`. None if rows are few."""
    is_seen = np.isfinite(target)
    inputs = [one for one in inputs if _is_usable(one, is_seen)]
    delayed: list[Input] = []
    laws: list[Law] = []
    while law := _fitted(target, [*inputs, *delayed], precision):
        laws.append(law)
        if len(delayed) == MOST_DELAYS or law.unexplained < EXACT:
            break
        late = _best_delay(law, inputs, runs)
        if late is None or str(late) in map(str, delayed):
            break
        delayed.append(late)
    costs = [np.log(law.unexplained + EXACT) + TERM_PRICE * len(law.terms) for law in laws]
    return laws[np.argmin(costs + DELAY_GAIN * np.arange(len(laws)))] if laws else None


def _is_usable(one: Input, is_seen: Array) -> bool:
    """It varies, and is known in most of the target's rows."""
    known = one.values[is_seen & np.isfinite(one.values)]
    return bool(2 * len(known) > is_seen.sum() and np.ptp(known) > 0)


def _product(term: Term, rows: Array) -> Array:
    return np.asarray(np.prod([np.ones(len(rows)), *(factor.values[rows] for factor in term)], axis=0))


def _standardised(table: Array) -> Array:
    """(input, row), with 0 where unknown."""
    known = np.ma.masked_invalid(table)
    return np.asarray(((known - known.mean(1, keepdims=True)) / known.std(1, keepdims=True)).filled(0.0))


def _fitted(target: Array, inputs: Sequence[Input], precision: Array) -> Law | None:
    inputs = sorted(inputs, key=lambda one: (one.column, one.delay))
    table = np.array([one.values for one in inputs]).reshape(len(inputs), len(target))
    complete = np.flatnonzero(np.isfinite(target + table.sum(0)))
    if len(complete) < LEAST_ROWS:
        return None
    rows = complete[evenly(len(complete), MOST_ROWS)]
    standard = np.r_[np.ones((1, len(rows))), _standardised(table[:, rows])]
    centred = _standardised(target[None, rows])[0]
    chosen = [sparse.CONSTANT]
    weights = precision[rows]
    if inputs and centred.any():
        fit = sparse.stepwise(standard, centred, weights)
        chosen = fit.terms
        misfit = centred - fit.coefficients @ sparse.evaluate(standard, chosen)
        weights = weights * sparse.robust_weights(misfit * np.sqrt(weights))

    terms = _multiplied_out(chosen, inputs)
    features = np.array([_product(term, rows) for term in terms])
    kept, coefficients, errors = _pruned(features * np.sqrt(weights), target[rows] * np.sqrt(weights))
    terms = [terms[k] for k in kept]
    residuals = np.full(len(target), np.nan)
    residuals[complete] = target[complete]
    for term, coefficient in zip(terms, coefficients, strict=True):
        residuals[complete] -= coefficient * _product(term, complete)
    variance = target[complete].var()
    unexplained = float(min(np.nanmean(residuals**2) / variance, 1)) if centred.any() else 0.0
    return Law(terms, coefficients, errors, abs(coefficients) * features[kept].std(1), residuals, unexplained)


def _multiplied_out(chosen: Sequence[sparse.Term], inputs: Sequence[Input]) -> list[Term]:
    """Every term of (a − ā)(b − b̄)(c − c̄), for each chosen product, lowest degree first."""
    places = [[place - 1 for place in term if place] for term in chosen]
    parts = {part for own in places for degree in range(len(own) + 1) for part in combinations(own, degree)}
    return [tuple(inputs[place] for place in part) for part in sorted(parts, key=lambda part: (len(part), part))]


def _pruned(features: Array, target: Array) -> tuple[list[int], Array, Array]:
    """Least squares on `features` (term, row), the constant first, dropping the weakest while it is not significant.

    Returns the places of the rest, their coefficients and their standard errors. Those are from before any was
    dropped: otherwise a dropped constant would leave the slope of a far-off input looking far surer than it is.
    Products of uncentred inputs are nearly collinear, so this works on the triangle R of their QR factorisation.
    """
    lengths = np.linalg.norm(features, axis=1) + 1e-300
    design = features.T / lengths
    independent = np.flatnonzero(abs(np.linalg.qr(design)[1].diagonal()) > DEPENDENT)
    basis, triangle = np.linalg.qr(design[:, independent])
    projected = basis.T @ target
    inverse = solve_triangular(triangle, np.eye(len(triangle)))
    influences = inverse @ basis.T
    residuals = target - basis @ projected
    # The residuals' mean is 0 by construction, so the constant's share of a slow error is found by batch means.
    of_mean = (influences.sum(1) * standard_error(residuals)) ** 2
    variances = np.maximum(sparse.error_variances(influences, residuals), of_mean)
    noise_levels = variances / (inverse**2).sum(1)  # as each coefficient feels the noise, if that is uneven or slow

    kept = list(range(len(independent)))
    coefficients = np.zeros(0)
    while kept:
        rotation, smaller = np.linalg.qr(triangle[:, kept])
        inverse = solve_triangular(smaller, np.eye(len(kept)))
        coefficients = inverse @ rotation.T @ projected
        scores = abs(coefficients) / (np.sqrt(noise_levels[kept] * (inverse**2).sum(1)) + 1e-300)
        margins = scores / np.where(independent[kept] == 0, CONSTANT_BAR, sparse.SIGNIFICANT)
        if margins.min() >= 1 or len(kept) == 1:
            break
        del kept[margins.argmin()]
    places = independent[kept]
    return places.tolist(), coefficients / lengths[places], np.sqrt(variances[kept]) / lengths[places]


def _best_delay(law: Law, inputs: Sequence[Input], runs: Array) -> Input | None:
    """The delayed input that would explain most of the residuals r, if any explains enough.

    With Q an orthonormal basis of the law's terms, a candidate c gains (c · r)² / (|c|² − |Qᵀc|²).
    """
    longest = min(LONGEST_DELAY, int(np.median(np.bincount(runs)[runs])) // 5)
    delays = [(one, delay) for one in inputs for delay in range(-longest * one.may_lead, longest + 1) if delay]
    if not delays:
        return None
    known = np.flatnonzero(np.isfinite(law.residuals))
    rows = known[evenly(len(known), min(MOST_ROWS, SCANNED_CELLS // len(delays)))]
    partners = np.ones((1, len(rows)))
    if len(inputs) <= FEW_INPUTS:
        partners = np.r_[partners, _standardised(np.array([one.values[rows] for one in inputs]))]
    # On a smooth path the past is a curved function of the present, so curves get the first claim on the residuals.
    curves = [np.prod(factors, axis=0) for factors in combinations_with_replacement(partners, CURVE_DEGREE)]
    terms = _standardised(np.array([_product(term, rows) for term in law.terms]))
    basis = orth(np.r_[curves[: len(rows) // 10 + 1], terms].T)
    limit = 3 * np.quantile(abs(law.residuals[rows]), 0.95)  # so that one wild row picks no delay
    residuals = law.residuals[rows].clip(-limit, limit)
    residuals = residuals - basis @ (basis.T @ residuals)
    late = _standardised(np.array([one.delayed(delay, runs).values[rows] for one, delay in delays]))

    gains = np.zeros(len(delays))
    for partner in partners:
        candidates = late * partner
        squares = (candidates**2).sum(1)
        novel = squares - ((candidates @ basis) ** 2).sum(1)
        gains = np.maximum(gains, (candidates @ residuals) ** 2 / (novel + 1e-9 * squares + 1e-300))
    if gains.max() <= DELAY_GAIN * (residuals @ residuals):
        return None
    one, delay = delays[gains.argmax()]
    return one.delayed(delay, runs)
