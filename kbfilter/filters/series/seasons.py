"""Find a series' seasons, as sums of harmonics.

A season of p rows puts lines in the spectrum at the frequencies k / p. Periods whose lines stand out of the
periodogram are shortlisted, with those that calendars suggest. Each is then judged by a penalised regression of
the series' surprises on its harmonics. The best is taken out, and the search goes on in what is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import next_fast_len, rfft
from scipy.linalg import solve_triangular
from scipy.ndimage import median_filter, uniform_filter1d
from scipy.optimize import minimize_scalar

from kbfilter.core.arrays import Array

MOST_SEASONS = 3
MOST_HARMONICS = 190  # all of a year of days
FIRST_HARMONICS = 6  # of a season, which are kept however weak; the model shrinks them
LONGEST_FOUND = 800  # rows; a longer season must be given, or be the calendar's
LONGEST_WHOLE = 12  # rows; a fractional period below this is a harmonic of a whole one
LEAST_CYCLES, LEAST_CALENDAR_CYCLES = 2.8, 1.8
COMMON_PERIODS = (4, 7, 12, 24, 52, 168, 365)
CALENDAR_ODDS, COMMON_ODDS, OTHER_ODDS = 1.0, -3.0, -10.0  # nats in favour of a period, before the data
HARMONIC_COST, FRACTION_COST = 1.5, 6.0  # nats, for each harmonic and for a period that is not a whole number of rows
EXACT = 1e-7  # with no more than this share of the changes left, there is nothing to find
MEMORIES = (0.5, 0.8, 0.95)  # of the running averages that surprises may be measured from
MOST_LAGS = 10  # of the autoregression, which explains a cycle that does not keep time better than a season does
SHORTLIST = 5
PADDING = 8
NEIGHBOURS = 21  # the frequencies whose median is the periodogram's floor


class Harmonics(NamedTuple):
    """Sorted strongest first."""

    periods: Array  # (harmonic,) of the season that each belongs to, in rows
    frequencies: Array  # (harmonic,) in cycles a row
    powers: Array  # (harmonic,) a rough variance of its cosine's and sine's coefficients


class _Season(NamedTuple):
    gain: float  # nats
    harmonics: Array  # (3, harmonic), as in `Harmonics`
    rest: list[Array]  # the changes that it leaves


def waves(times: Array, frequencies: Array) -> Array:
    """(row, 2 × harmonic): the cosine and the sine of each frequency in turn, at `times` (row,) or (row, harmonic)."""
    angles = 2 * np.pi * ((times if times.ndim > 1 else times[:, None]) * frequencies % 1)
    return np.stack([np.cos(angles), np.sin(angles)], 2).reshape(len(times), 2 * len(frequencies))


def season_times(times: Array, leads: Array, periods: Array, week: float) -> Array:
    """(row, period). A season that fits a whole number of times into the `week` keeps the local clock.

    That clock has gone forward by `leads` (row,) steps since the run began. With a week of 0, no season keeps it.
    """
    repeats = week / periods
    is_local = (repeats > 0.5) & (abs(repeats - repeats.round()) < 0.01)
    return np.asarray(times[:, None] + np.outer(leads, is_local))


def find_seasons(runs: Sequence[Array], given: Sequence[float] | None, calendar: Sequence[float]) -> Harmonics:
    """`runs` are evenly spaced and have no gaps. With periods `given`, no others are looked for."""
    changes = [np.diff(run) - np.diff(run).mean() for run in runs if len(run) > 5]
    found, whole = np.zeros((3, 0)), _energy(changes)
    for period in sorted(given or ()):
        if changes and len(_lines(period, found[1])):
            _, harmonics, changes = _fit(changes, period, found[1])
            found = np.c_[found, harmonics]
    for _ in range(MOST_SEASONS if given is None else 0):
        if _energy(changes) <= EXACT * whole or (season := _likeliest(changes, calendar, found[1])) is None:
            break
        found, changes = np.c_[found, season.harmonics], season.rest
    return Harmonics(*found[:, np.argsort(-found[2], kind="stable")[:MOST_HARMONICS]])


def _energy(changes: Sequence[Array]) -> float:
    return float(sum(run @ run for run in changes))


def _likeliest(changes: Sequence[Array], calendar: Sequence[float], taken: Array) -> _Season | None:
    odds = _shortlist(changes, calendar, taken)
    seasons = {period: _fit(changes, period, taken) for period in odds if len(_lines(period, taken))}
    likely = [period for period in seasons if odds[period] + seasons[period].gain > 0]
    rows = sum(map(len, changes))
    for period in seasons:
        extends = any(period % shorter == 0 for shorter in likely if shorter < period)
        extends |= len(_lines(period, taken)) < len(_lines(period, taken[:0]))
        if extends and odds[period] == OTHER_ODDS:
            # Whole cycles of the shorter season may err together. Of such errors, n cycles of this one explain 1 / n by
            # chance, which would gain −rows / 2 · log(1 − 1 / n). It must gain twice that.
            odds[period] += rows * np.log1p(-period / rows)
    best = max(seasons, key=lambda period: odds[period] + seasons[period].gain, default=None)
    if best is None or odds[best] + seasons[best].gain <= 0:
        return None
    if best in calendar or best <= LONGEST_WHOLE:
        return seasons[best]
    bounds, options = (best - 0.6, best + 0.6), {"maxiter": 10}
    finer = minimize_scalar(lambda period: -_fit(changes, period, taken).gain, bounds=bounds, options=options)
    return _fit(changes, round(finer.x, 3), taken) if -finer.fun > seasons[best].gain + FRACTION_COST else seasons[best]


def _lines(period: float, taken: Array) -> Array:
    frequencies = np.arange(1, min(int(period / 2), MOST_HARMONICS) + 1) / period
    return frequencies[~(abs(frequencies[:, None] - taken) < 1e-9).any(1)]


def _shortlist(changes: Sequence[Array], calendar: Sequence[float], taken: Array) -> dict[float, float]:
    """Periods with their odds. A broad peak, as of a cycle that does not keep time, lifts its own floor."""
    lengths = np.array([len(run) for run in changes])
    length = int(lengths @ lengths / lengths.sum()) + 1
    size = 2 * next_fast_len(PADDING // 2 * length)
    powers = np.sum([abs(rfft(run, size)) ** 2 for run in changes], 0) + 1e-20
    grid = np.linspace(0, 0.5, len(powers))
    tilted = powers / np.sin(np.pi * grid.clip(1 / length))  # between the tilts of differenced noise and of a walk
    ratios = tilted / np.interp(grid, grid[::PADDING], median_filter(tilted[::PADDING], NEIGHBOURS))
    scores = {}
    for period in range(2, min(int(length / LEAST_CYCLES), LONGEST_FOUND) + 1):
        own = ratios[np.rint(_lines(period, taken) * size).astype(int)]
        if own.max(initial=0) > 6:
            scores[period] = (own - 4).cumsum().max()
    best = [period for period in sorted(scores, key=lambda period: -scores[period])[:SHORTLIST] if scores[period] > 15]
    odds: dict[float, float] = {p: OTHER_ODDS for p in scores if any(longer % p == 0 for longer in best)}
    odds |= {period: COMMON_ODDS for period in COMMON_PERIODS if scores.get(period, 0) > 4 and not calendar}
    return odds | {period: CALENDAR_ODDS for period in calendar if period <= length / LEAST_CALENDAR_CYCLES}


def _fit(changes: Sequence[Array], period: float, taken: Array) -> _Season:
    """Least squares on each run. One Cholesky factor gives the fit of every number of leading harmonics."""
    frequencies = _lines(period, taken)
    design = waves(np.arange(max(map(len, changes))), frequencies)
    filters = _whiteners(np.concatenate(changes), int(np.clip(min(period - 2, len(design) / 20), 2, MOST_LAGS)))
    explained, powers = np.zeros((2, len(frequencies), len(filters)))
    totals, rest, rows = np.zeros(len(filters)), [], sum(map(len, changes))
    for run in changes:
        own = design[: len(run)] - design[: len(run)].mean(0)
        surprises = np.transpose([_surprises(run, *whitener) for whitener in filters])
        root = np.linalg.cholesky(own.T @ own + 1e-6 * np.eye(own.shape[1]))
        projected = solve_triangular(root, own.T @ surprises, lower=True)
        coefficients = solve_triangular(root.T, projected)
        explained += projected[::2] ** 2 + projected[1::2] ** 2
        powers += (coefficients[::2] ** 2 + coefficients[1::2] ** 2) * len(run) / (2 * rows)
        totals += (surprises**2).sum(0) + 1e-20
        rest.append(run - own @ coefficients[:, 0])
    used = len(changes) * np.where(frequencies == 0.5, 1, 2).cumsum()[:, None]
    variances = (totals - explained.cumsum(0)).clip(1e-9 * totals) / (rows - used).clip(1)
    gains = rows / 2 * np.log(totals.min() / rows / variances) - HARMONIC_COST * used / 2
    gains[used[:, 0] > 0.7 * rows] = -1e6
    count, best = np.unravel_index(gains.argmax(), gains.shape)
    ratios = explained[:, best] / (2 * len(changes) * variances[count, best])
    is_kept = (ratios > 6) | (uniform_filter1d(ratios.clip(max=5), 9) > 2)
    is_kept[: FIRST_HARMONICS if period <= 2 * FIRST_HARMONICS else min(count + 2, FIRST_HARMONICS)] = True
    (taps, memory), delay = filters[best], np.exp(-2j * np.pi * frequencies)
    response = abs((1 - delay) * np.polyval(taps[::-1], delay) / (1 - memory * delay))
    powers = (powers[:, best] / response**2)[is_kept]
    powers = (powers + np.median(powers)) / 2 + 1e-20  # each one alone is a noisy estimate
    return _Season(gains.max(), np.array([np.full(len(powers), period), frequencies[is_kept], powers]), rest)


def _whiteners(changes: Array, lags: int) -> list[tuple[Array, float]]:
    """Ways to turn changes into surprises: as they are, as errors of a running average, or of an autoregression."""
    windows = sliding_window_view(changes, lags + 1)[:, ::-1]
    windows = windows - windows.mean(0)
    weights = np.linalg.lstsq(windows[:, 1:], windows[:, 0])[0]
    return [*((np.ones(1), memory) for memory in (0.0, *MEMORIES)), (np.r_[1, -weights], 0.0)]


def _surprises(changes: Array, taps: Array, memory: float) -> Array:
    """Started so that the first values have no special weight."""
    from scipy.signal import lfilter  # slow to import

    surprises, fading = lfilter(taps, [1, -memory], changes), memory ** np.arange(len(changes))
    surprises -= (memory > 0) * fading * (fading @ surprises) / (fading @ fading)
    surprises[: len(taps) - 1] = surprises[len(taps) - 1 :].mean()
    return np.asarray((surprises - surprises.mean()) * np.sqrt(len(changes) / (len(changes) + 2 - 2 * len(taps))))
