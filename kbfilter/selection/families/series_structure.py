"""Fit the structural filter: find each channel's seasons, then draw its parameters from their posterior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from kbfilter.core.arrays import Array, evenly, pad_to, solve_positive
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.series.kalman import INNOVATION, LOG_LIKELIHOOD, PRECISION
from kbfilter.filters.series.power import Power
from kbfilter.filters.series.sampler import sample_posterior
from kbfilter.filters.series.seasons import find_seasons, waves
from kbfilter.filters.series.structural import MOST_MEMBERS, StructuralFilter, steps_since_start
from kbfilter.filters.series.structure import Parameters, Structure
from kbfilter.models.examples import Examples
from kbfilter.selection.settings import Settings

# Each parameter's normal prior: its mean and its spread. They were tuned for the accuracy of forecasts, on
# series of the M1, M3 and Tourism competitions that the published scores leave out.
PRIOR = {
    "noise": (0.1, 1.6),
    "level": (-0.5, 1.6),
    "cycle": (-1.3, 1.5),
    "slope": (-4.4, 2.0),
    "damping": (0.9, 1.0),
    "drift": (-2.9, 1.5),
    "season": (-0.3, 0.7),
    "season_change": (-2.7, 1.5),
    "effect": (0.0, 2.5),
    "exponent": (0.75, 0.45),
    "forgetting": (-3.0, 1.0),
    "settled": (-1.3, 1.0),
}
# The cycle's partial autocorrelations have a least value too, as a cycle with no memory would pass for the noise.
PARTIALS_PRIOR = np.array([(0.9, 0.6, 0.6), (0.0, 0.4, -np.inf)])
# A cycle that may have more lags starts from Burg's estimate, which leaves little for the other shocks to explain.
LONG_CYCLE_PRIOR = PRIOR | {
    "noise": (-4.0, 2.5),
    "level": (-4.0, 2.5),
    "cycle": (0.0, 0.1),
    "slope": (-9.0, 2.0),
    "drift": (-5.0, 3.0),
    "settled": (0.0, 1.0),
}
MOST_LAGS = 24
LONG_CYCLE_COST, LAG_COST = 6.0, 1.5  # nats; it absorbs the noise, so it must pay clearly
PILOT_EXPONENTS = np.array([0.4, 0.0, 1.0])  # seasons are sought under the first, and the rough fit takes the best
MOST_ROWS = 20_000  # the latest
SAMPLED_ROWS, SAMPLED_HARMONICS = 1200, 14  # the draws see no more; weaker harmonics are subtracted first
LEAST_VARIANCE = 1e-14
DITHER = 5e-6  # an autoregression that fits more exactly than this leaves the covariances singular
STEP_BUDGET, SAMPLING_BUDGET = 30_000, 300_000  # in cells of covariance: for all members' row, and for one draw's run


def fit_structural(examples: Examples, settings: Settings) -> tuple[StructuralFilter, float]:
    """The filter, and the mean log density of a training row given the rows before it, in standard units."""
    rows, space = _fresh(examples.rows[-MOST_ROWS:]), examples.space
    blank = StructuralFilter((), np.eye(space.size), space, examples.observation_space)
    rng, zeros = np.random.default_rng(settings.seed), space.standardise(np.zeros(space.size))
    fits = [_fit_channel(*pair, rows, settings, rng) for pair in zip(blank.readings(rows).T, zeros, strict=True)]
    found = replace(blank, channels=tuple(structure for structure, _ in fits))
    surprises = np.nan_to_num([one.surprises for one in found.passes(found.start(None), rows)[0]])
    products = surprises @ surprises.T + np.diag(1e-6 + (surprises**2).mean(1))
    correlation = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    return replace(found, correlation=correlation), sum(score for _, score in fits)


@dataclass(frozen=True)
class _Readings:
    """One channel's values, with the rows that they are in."""

    values: Array
    rows: Rows

    @cached_property
    def times(self) -> Array:
        return steps_since_start(self.rows.elapsed)

    @cached_property
    def runs(self) -> list[Array]:
        """The rows of each run that have a reading."""
        seen = np.flatnonzero(np.isfinite(self.values))
        numbers = np.isinf(self.rows.elapsed).cumsum()[seen]
        return np.split(seen, np.flatnonzero(np.diff(numbers)) + 1)

    @cached_property
    def later(self) -> Array:
        """The rows whose reading follows another in its run."""
        return np.concatenate([run[1:] for run in self.runs])

    def latest(self, count: int) -> "_Readings":
        end = int(np.isfinite(self.values).cumsum().argmax()) + 1
        kept = slice(max(end - count, 0), end)
        return _Readings(self.values[kept], _fresh(self.rows[kept]))

    def evenly_spaced(self) -> list[Array]:
        """Each run at whole steps, with straight lines across its gaps."""
        runs = [(self.times[run], self.values[run]) for run in self.runs if len(run)]
        return [np.interp(np.arange(times[0], times[-1] + 0.5), times, values) for times, values in runs]

    def regress(self, design: Array) -> tuple[Array, float]:
        """Each row's terms (row, column) by least squares on its run's changes, and the variance of a change."""
        terms, squares, freedom = np.zeros(design.shape), 0.0, 0.0
        for run in (run for run in self.runs if len(run) > 1):
            changes, steps = np.diff(self.values[run]), np.diff(np.c_[design[run], self.times[run]], axis=0)
            coefficients = solve_positive(steps.T @ steps + 1e-6 * np.eye(steps.shape[1]), steps.T @ changes)
            terms[run] = design[run] * coefficients[:-1]
            squares += ((changes - steps @ coefficients) ** 2).sum()
            freedom += max(len(changes) - design.shape[1], len(changes) / 4)
        return terms, max(squares / freedom if freedom else 1.0, LEAST_VARIANCE)

    def sample(
        self, like: Structure, prior: dict[str, tuple[float, float]], partials: Array, rng: np.random.Generator
    ) -> tuple[Array, float]:
        """Draws of the parameters of a structure `like` this one, and the log of the evidence for it."""
        centre, spread, least = np.r_[[(*prior[name], -np.inf) for name in Parameters._fields], partials].T
        like = replace(like, draws=centre[None])
        inputs, usual = like.inputs(self.rows, self.times), like.scales[0]

        def log_likelihood(normals: Array) -> Array:
            tried = replace(
                like, draws=np.maximum(centre + spread * normals, least), scales=np.full(len(normals), usual)
            )
            images, log_slopes = tried.transform.apply(self.values)
            records = tried.filter(tried.start(), images, inputs)[0]
            totals = records[..., LOG_LIKELIHOOD].sum(1) + log_slopes[:, self.later].sum(1)
            return np.asarray(np.nan_to_num(totals, nan=-1e12, neginf=-1e12))

        count = MOST_MEMBERS * (2 if len(self.values) * like.size**2 < SAMPLING_BUDGET else 1)
        normals, evidence = sample_posterior(log_likelihood, len(centre), count, rng)
        return np.maximum(centre + spread * normals, least), evidence

    def informed(self, structure: Structure) -> Structure:
        """With the scale and the constants that these rows show, for the sake of runs too short to show them."""
        images = structure.transform.apply(self.values)[0]
        records, after = structure.filter(structure.start(), images, structure.inputs(self.rows, self.times))
        squares = (records[..., INNOVATION] ** 2 * records[..., PRECISION])[:, self.later]
        scales = (squares.clip(max=25 * squares.mean(1, keepdims=True)).sum(1) + structure.scales) / (
            len(self.later) + 1
        )
        constants = structure.constants
        learned = np.stack([after.gaussians[:, constants, -1], after.gaussians[:, constants, constants]], 2)
        learned[~structure.system.shared[:, constants]] = np.nan
        if len(self.runs) == 1:
            learned[:, 1] = np.nan  # the drift is shrunk to 0, which counting the same rows twice would undo
        return replace(structure, scales=scales, confidence=1 + len(self.later) / 8, learned=learned)


def _fit_channel(
    values: Array, zero: float, rows: Rows, settings: Settings, rng: np.random.Generator
) -> tuple[Structure, float]:
    power, controls = Power.around(values, zero), rows.controls.shape[1]
    options, slopes = power.raised(PILOT_EXPONENTS).apply(values)
    first = _Readings(options[0], rows)
    periods, frequencies, powers = find_seasons(first.evenly_spaced(), settings.season, settings.calendar)
    design = np.c_[np.nan_to_num(rows.controls), waves(first.times, frequencies)]
    fits = [_Readings(images, rows).regress(design) for images in options]
    best = np.argmax(np.nanmean(slopes, 1) - np.log([variance for _, variance in fits]) / 2)
    pilot, images, log_slopes = power.raised(PILOT_EXPONENTS[[best]]), options[best], slopes[best]
    terms, variance = fits[best]
    unit = np.array([0.7 * variance + 1e-8 * powers.sum()])  # a change holds more than one step's surprise
    power = power.compounding(pilot.undo((images - terms.sum(1))[None])[0])
    whole = Structure(np.empty((1, 0)), unit, power, periods, frequencies, powers / unit, controls)

    major, minor = slice(SAMPLED_HARMONICS), terms[:, controls + 2 * SAMPLED_HARMONICS :].sum(1)
    like = replace(whole, periods=periods[major], frequencies=frequencies[major], strengths=whole.strengths[major])
    sampled = _Readings(pilot.undo((images - minor)[None])[0], rows).latest(SAMPLED_ROWS)
    draws, evidence = sampled.sample(like, PRIOR, PARTIALS_PRIOR, rng)
    count = max(len(sampled.later), 1)

    partials, variance = _burg(_Readings(images - terms.sum(1), rows).latest(SAMPLED_ROWS))
    cost, share, longer = LONG_CYCLE_COST + LAG_COST * len(partials), 0.0, draws
    promise = count * (np.nanmean(log_slopes) - (1 + np.log(2 * np.pi * variance)) / 2) if len(partials) else 0
    if len(partials) and promise - cost > evidence:
        like = replace(like, scales=np.array([variance]), strengths=like.strengths * unit / variance)
        prior = np.c_[np.arctanh(partials), np.tile([count**-0.5, -np.inf], (len(partials), 1))]
        longer, found = sampled.sample(like, LONG_CYCLE_PRIOR | {"exponent": (pilot.exponents[0], 0.4)}, prior, rng)
        longer[:, Parameters._fields.index("season")] += np.log(unit / variance)
        share, evidence = float(expit((found - cost - evidence) / 3)), max(found - cost, evidence)

    size = replace(whole, draws=longer).size
    members = int(np.clip(2 ** np.floor(np.log2(STEP_BUDGET / size**2)), 2, MOST_MEMBERS))
    scales, wanted = unit.repeat(members), round(share * members)
    draws = draws[evenly(len(draws), members - wanted)]
    if wanted:
        draws = np.r_[longer[evenly(len(longer), wanted)], pad_to(draws, longer.shape[1], 1, 0.0)]
        scales[:wanted] = variance
    return _Readings(values, rows).informed(replace(whole, draws=draws, scales=scales)), evidence / count


def _burg(readings: _Readings) -> tuple[Array, float]:
    """The partial autocorrelations that pay for themselves, about a straight line, and the variance left."""
    count = len(readings.later)
    if count < 8 * (len(PARTIALS_PRIOR) + 1):
        return np.zeros(0), 1.0
    line = np.polynomial.Polynomial.fit(readings.times[readings.later], readings.values[readings.later], 1)
    starts = np.flatnonzero(np.isinf(readings.rows.elapsed))
    dither = DITHER * np.random.default_rng(0).normal(size=len(readings.values))
    ahead = behind = np.insert(readings.values - line(readings.times) + dither, starts, np.nan)
    partials, variances = [], [np.nanmean(ahead**2)]
    for _ in range(min(MOST_LAGS, count // 8)):
        ahead, behind = ahead[1:], behind[:-1]
        if np.isfinite(ahead + behind).sum() < count / 4:
            break
        partial = 2 * np.nansum(ahead * behind) / np.nansum(ahead**2 + behind**2)
        partial *= -np.expm1(-count * partial**2 / 2)  # one that is within its own uncertainty is shrunk
        ahead, behind = ahead - partial * behind, behind - partial * ahead
        partials.append(np.clip(partial, -0.999999, 0.999999))
        variances.append(np.nanmean(ahead**2))
    order = int(np.argmin(count / 2 * np.log(variances) + np.arange(len(variances))))  # Akaike's criterion
    order = order and max(order, len(PARTIALS_PRIOR))
    return np.array(partials[:order]), float(variances[order])


def _fresh(rows: Rows) -> Rows:
    return replace(rows, elapsed=np.r_[np.inf, rows.elapsed[1:]])
