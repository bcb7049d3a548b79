"""First guesses for one channel, by least squares: its power, its seasons, its controls' effects and its scale."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.filters.series.power import Power
from kbfilter.filters.series.seasons import Harmonics, find_seasons, season_times, waves
from kbfilter.selection.families.series_outliers import find_outliers
from kbfilter.selection.families.series_readings import Readings
from kbfilter.selection.settings import Settings

EXPONENTS = np.array([0.4, 0.0, 1.0])  # seasons are sought under the first, and the rough fit takes the best
LOCAL_ODDS = 3.0  # nats in favour of seasons that keep the local clock, before the data


class Pilot(NamedTuple):
    trusted: Readings  # without the glitches
    power: Power  # with one exponent; all that follows is of the readings' images under it
    harmonics: Harmonics
    week: float  # in rows, if the daily and weekly seasons keep the local clock; or else 0
    terms: Array  # (row, column) what each control adds, and then each cosine and sine
    variance: float  # of a change, less those terms
    score: float  # the log likelihood of a change, but for a constant
    peak: float = 0.0  # the height of the seasons' rare peaks, if they have any

    @property
    def rest(self) -> Readings:
        """The images, less the terms."""
        return Readings(self.power.apply(self.trusted.values)[0][0] - self.terms.sum(1), self.trusted.rows)


def fit_pilot(readings: Readings, zero: float, settings: Settings) -> Pilot:
    """`zero` is the user's 0 in standard units. The sun and the tides ignore summer time, so both clocks are tried."""
    local = _robustly(readings, zero, settings)
    if not readings.leads.any():
        return local
    steady = _robustly(Readings(readings.values, replace(readings.rows, shifts=None)), zero, settings)
    # A reading that one clock cannot explain costs it about as much as a glitch does in the posterior.
    lost = np.isnan(steady.trusted.values).sum() - np.isnan(local.trusted.values).sum()
    gain = len(readings.later) * (steady.score - local.score) - lost * np.log(len(readings.later))
    return steady if gain > LOCAL_ODDS else local


def _robustly(readings: Readings, zero: float, settings: Settings) -> Pilot:
    """A glitch may stand out only once a strong season or a control's effect is taken away, so it is sought twice.

    The latest changes of a growing series are large because it is large, so a glitch must be far in logarithms too.
    """
    outliers = find_outliers(readings, settings)
    is_glitch = outliers.is_glitch
    if is_glitch.any():
        logs = Power.around(readings.values, zero).raised(np.zeros(1)).apply(readings.values)[0][0]
        is_glitch = is_glitch & find_outliers(Readings(logs, readings.rows), settings).is_glitch
    pilot = _least_squares(_without(readings, is_glitch), zero, settings)
    if (is_glitch := find_outliers(pilot.rest, settings).is_glitch).any():
        pilot = _least_squares(_without(pilot.trusted, is_glitch), zero, settings)
    seasons = pilot.terms[outliers.is_peak, readings.rows.controls.shape[1] :].sum(1)
    return pilot._replace(peak=float(abs(seasons).max(initial=0)))


def _without(readings: Readings, is_left_out: Array) -> Readings:
    return Readings(np.where(is_left_out, np.nan, readings.values), readings.rows)


def _least_squares(readings: Readings, zero: float, settings: Settings) -> Pilot:
    """Whether a series with many zeros takes a power is known only once its seasons are."""
    power = Power.around(readings.values, zero)
    pilot = _under(power, readings, settings)
    seasonal = Power.around(readings.values, zero, np.unique(pilot.harmonics.periods))
    return pilot if seasonal.low == power.low else _under(seasonal, readings, settings)


def _under(power: Power, readings: Readings, settings: Settings) -> Pilot:
    rows = readings.rows
    options, log_slopes = power.raised(EXPONENTS).apply(readings.values)
    controls = np.nan_to_num(rows.controls)
    driven = Readings(options[0], rows).regress(controls)[0].sum(1)  # or else regular promotions would make a season
    harmonics = find_seasons(Readings(options[0] - driven, rows).evenly_spaced(), settings.season, settings.calendar)
    week = 0.0 if rows.shifts is None else settings.calendar[-1]
    clocks = season_times(readings.times, readings.leads, harmonics.periods, week)
    design = np.c_[controls, waves(clocks, harmonics.frequencies)]
    fits = [Readings(images, rows).regress(design) for images in options]
    scores = np.nanmean(log_slopes, 1) - np.log([variance for _, variance in fits]) / 2
    best = int(scores.argmax())
    return Pilot(readings, power.raised(EXPONENTS[[best]]), harmonics, week, *fits[best], float(scores[best]))
