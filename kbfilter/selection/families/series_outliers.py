"""Tell the far readings that a season or a control explains from those that nothing does.

Least squares would bend the first guesses of a fit to one glitch, so those guesses leave the unexplained readings
out. The posterior is then drawn from every reading, with a glitch as a rival explanation of each.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.filters.series.seasons import find_seasons
from kbfilter.selection.families.series_readings import Readings
from kbfilter.selection.settings import Settings

FAR = 4.0  # times the deviation that is called for; of normal noise, about 8 standard deviations
RARE = 20  # at most about one reading in so many is far
LEAST_READINGS = 8
WIDEST_MEDIAN = 201  # rows
CYCLES = np.array([-3, -2, -1, 1, 2, 3])  # the neighbouring cycles, which show what a point of a season is like
REWEIGHTINGS = 30


class Outliers(NamedTuple):
    is_glitch: Array  # (row,) far, and not explained
    is_peak: Array  # (row,) far, and so is the same point of a season in other cycles


def find_outliers(readings: Readings, settings: Settings) -> Outliers:
    deviations = _deviations(readings)
    limit = _limit(readings, deviations)
    is_far = abs(deviations) > limit
    if not is_far.any():
        return Outliers(is_far, is_far)
    rows = np.flatnonzero(is_far)
    sizes = abs(deviations[rows])
    is_driven = sizes < FAR * abs(_control_effects(deviations, readings)[rows])
    # Every far reading counts alike in this search, so a glitch cannot hide a season of smaller peaks.
    marks = Readings((deviations / max(limit, 1e-12)).clip(-1, 1) ** 3, readings.rows)
    found = find_seasons(marks.evenly_spaced(), settings.season, settings.calendar).periods
    is_seasonal = np.zeros(len(rows), bool)
    for period in {*found, *(settings.calendar if settings.season is None else settings.season)}:
        is_seasonal |= sizes < FAR * _in_other_cycles(Readings(abs(deviations), readings.rows), rows, period)
    is_glitch, is_peak = np.zeros((2, len(is_far)), bool)
    is_glitch[rows] = ~is_driven & ~is_seasonal
    is_peak[rows] = ~is_driven & is_seasonal
    return Outliers(is_glitch, is_peak)


def without_idle_controls(readings: Readings) -> Readings:
    """A far control that the series takes no notice of counts as unknown. Its leverage would hide the true effect."""
    if not readings.rows.controls.size:
        return readings
    deviations = _deviations(readings)
    is_calm = ~(abs(deviations) > _limit(readings, deviations))
    controls = readings.rows.controls.copy()
    for column in controls.T:
        control = Readings(column, readings.rows)
        own = _deviations(control)
        if np.count_nonzero(np.nan_to_num(own)) > 1:  # or else that one row is all that shows the effect
            column[is_calm & (abs(own) > FAR * _limit(control, own))] = np.nan
    return Readings(readings.values, replace(readings.rows, controls=controls))


def _deviations(readings: Readings) -> Array:
    """(row,) from a running median, which is wide enough to pass over a burst of a hundredth of the rows.

    None counts for more than the largest change near it, as the median lags behind a trend at the end of a run.
    """
    widest = min(7 + 2 * (len(readings.values) // 100), WIDEST_MEDIAN)
    deviations = np.full(len(readings.values), np.nan)
    for run in filter(len, readings.runs):
        values = readings.values[run]
        width = min(widest, len(run) // 2 * 2 + 1)
        steepest = maximum_filter1d(abs(np.diff(values, prepend=values[0])), width)
        deviations[run] = (values - median_filter(values, width, mode="mirror")).clip(-steepest, steepest)
    return deviations


def _limit(readings: Readings, deviations: Array) -> float:
    """Beyond which a deviation is far. Each glitch makes one large deviation, and two large changes."""
    if np.isfinite(deviations).sum() < LEAST_READINGS:
        return np.inf
    changes = np.concatenate([np.diff(readings.values[run]) for run in readings.runs])
    return FAR * max(_high(deviations, 1), _high(changes, 2) / np.sqrt(2))


def _high(values: Array, each: int) -> float:
    """The greatest size, once `each` values are set aside for every reading that may be far.

    Zeros do not count, so the events of an intermittent series are measured by one another.
    """
    sizes = np.sort(abs(values[abs(values) > 0]))[::-1]
    aside = each * (1 + len(sizes) // RARE)
    return float(sizes[aside]) if len(sizes) > aside else 0.0


def _control_effects(deviations: Array, readings: Readings) -> Array:
    """(row,) the fit of the controls' own deviations by least absolute errors, as reweighted least squares."""
    if not readings.rows.controls.size:
        return np.zeros(len(deviations))
    columns = [_deviations(Readings(column, readings.rows)) for column in readings.rows.controls.T]
    design = np.nan_to_num(np.transpose(columns)) * np.isfinite(deviations)[:, None]
    targets = np.nan_to_num(deviations)
    floor = 1e-3 * np.median(abs(targets[targets != 0]))
    effects = np.zeros(len(targets))
    weights = np.ones(len(targets))
    for _ in range(REWEIGHTINGS):
        gram = (design.T * weights) @ design
        ridge = np.diag(1e-9 * gram.diagonal() + 1e-30)
        effects = design @ solve_positive(gram + ridge, (weights * targets) @ design)
        weights = 1 / (abs(targets - effects) + floor)
    return effects


def _in_other_cycles(readings: Readings, rows: Array, period: float) -> Array:
    """For each of the `rows`, the median value at the same point of the neighbouring cycles; 0 if there is none."""
    medians = np.zeros(len(rows))
    times = readings.times + readings.leads
    for run in readings.runs:
        if (is_own := np.isin(rows, run)).any():
            ordered = run[np.argsort(times[run], kind="stable")]
            wanted = times[rows[is_own], None] + period * CYCLES
            nearest = ordered[times[ordered].searchsorted(wanted - 0.5).clip(max=len(run) - 1)]
            others = np.where(abs(times[nearest] - wanted) > 0.5, np.nan, readings.values[nearest])
            others[np.isnan(others).all(1)] = 0
            medians[is_own] = np.nanmedian(others, 1)
    return medians
