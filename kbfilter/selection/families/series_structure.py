"""Fit the structural filter: from each channel's first guesses, draw its parameters from their posterior."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from kbfilter.core.arrays import Array, evenly, pad_to
from kbfilter.filters.series.kalman import INNOVATION, LEVEL, LOG_LIKELIHOOD, PRECISION, SLOPE
from kbfilter.filters.series.sampler import sample_posterior
from kbfilter.filters.series.structural import MOST_MEMBERS, StructuralFilter
from kbfilter.filters.series.structure import OUTLIER, Parameters, Structure
from kbfilter.models.examples import Examples
from kbfilter.selection.families.series_cycle import Cycle, burg, through_noise
from kbfilter.selection.families.series_outliers import without_idle_controls
from kbfilter.selection.families.series_pilot import Pilot, fit_pilot
from kbfilter.selection.families.series_readings import Readings, as_one_start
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
# A flat series has shown no wandering level, so whatever it does later is taken mostly for noise.
FLAT_PRIOR = PRIOR | {"noise": (3.5, 1.6)}
LONG_CYCLE_COST = 6.0  # nats; its prior is set from the same rows, so it must pay clearly
MOST_ROWS = 20_000  # the latest
SAMPLED_ROWS, SAMPLED_HARMONICS = 1200, 14  # the draws see no more; weaker harmonics are subtracted first
STEP_BUDGET, SAMPLING_BUDGET = 30_000, 300_000  # in cells of covariance: for all members' row, and for one draw's run
# Chosen by the CRPS and the interval score on M1, and within the training parts of M3 and Tourism; see `_turning`.
TURNING_ROWS, STEEPEST_TURN = 30.0, 8.0

Prior = dict[str, tuple[float, float]]


class StructuralFit(NamedTuple):
    member: StructuralFilter
    score: float  # the mean log density of a training row given the rows before it, in standard units
    trusted: Examples  # the rows that it saw, without their glitches


def fit_structural(examples: Examples, settings: Settings) -> StructuralFit:
    rows, space = as_one_start(examples.rows[-MOST_ROWS:]), examples.space
    blank = StructuralFilter((), np.eye(space.size), space, examples.observation_space)
    rng, zeros = np.random.default_rng(settings.seed), space.standardise(np.zeros(space.size))
    channels, score = [], 0.0
    observations, controls = rows.observations.copy(), rows.controls.copy()
    for values, zero, trusted_values in zip(blank.readings(rows).T, zeros, observations.T, strict=True):
        readings = without_idle_controls(Readings(values, rows))
        pilot = fit_pilot(readings, zero, settings)
        structure, own = _fit_channel(Readings(values, pilot.trusted.rows), pilot, rng)
        channels.append(structure)
        score += own
        trusted_values[np.isnan(pilot.trusted.values)] = np.nan
        controls[np.isnan(readings.rows.controls)] = np.nan
    rows = replace(rows, observations=observations, controls=controls)
    states = np.where(np.isnan(observations).any(1, keepdims=True), np.nan, examples.states[-MOST_ROWS:])
    found = replace(blank, channels=tuple(channels))
    surprises = np.nan_to_num([one.surprises for one in found.passes(found.start(None), rows)[0]])
    products = surprises @ surprises.T + np.diag(1e-6 + (surprises**2).mean(1))
    correlation = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    return StructuralFit(replace(found, correlation=correlation), score, replace(examples, states=states, rows=rows))


def _fit_channel(readings: Readings, pilot: Pilot, rng: np.random.Generator) -> tuple[Structure, float]:
    """The structure, and the mean log density of a row."""
    periods, frequencies, powers = pilot.harmonics
    controls = readings.rows.controls.shape[1]
    unit = np.array([0.7 * pilot.variance + 1e-8 * powers.sum()])  # a change holds more than one step's surprise
    power = pilot.power.compounding(pilot.power.undo(pilot.rest.values[None])[0])
    whole = Structure(np.empty((1, 0)), unit, power, periods, frequencies, powers / unit, controls, week=pilot.week)

    major, minor = slice(SAMPLED_HARMONICS), pilot.terms[:, controls + 2 * SAMPLED_HARMONICS :].sum(1)
    like = replace(whole, periods=periods[major], frequencies=frequencies[major], strengths=whole.strengths[major])
    images = pilot.power.apply(readings.values)[0]
    sampled = Readings(pilot.power.undo(images - minor)[0], readings.rows).latest(SAMPLED_ROWS)
    glitch_rate = 1 - np.isfinite(pilot.trusted.values).sum() / max(np.isfinite(readings.values).sum(), 1)
    effect = pilot.terms[:, :controls].var(0).max(initial=1e-300)  # a control has variance 1
    prior = (FLAT_PRIOR if pilot.trusted.is_flat else PRIOR) | {"effect": _effect_prior(effect / unit[0])}
    draws, evidence = _sample(sampled, like, prior, PARTIALS_PRIOR, glitch_rate, rng)
    count = max(len(sampled.later), 1)

    share, longer, variance = 0.0, draws, unit[0]
    if cycle := _promising_cycle(pilot, count, evidence):
        variance = cycle.variance
        like = replace(like, scales=np.array([variance]), strengths=like.strengths * unit / variance)
        prior = LONG_CYCLE_PRIOR | {
            "exponent": (pilot.power.exponents[0], 0.4),
            "effect": _effect_prior(effect / variance),
        }
        spread = count**-0.5
        if cycle.shocks:
            prior |= {"noise": (cycle.shocks[0], 0.5), "level": (cycle.shocks[1], 1.5)}
            spread *= 3  # noise hides part of what the rows say
        partials = np.c_[cycle.partials, np.tile([spread, -np.inf], (len(cycle.partials), 1))]
        longer, found = _sample(sampled, like, prior, partials, glitch_rate, rng)
        longer[:, Parameters._fields.index("season")] += np.log(unit / variance)
        found -= LONG_CYCLE_COST + cycle.cost
        share, evidence = float(expit((found - evidence) / 3)), max(found, evidence)

    size = replace(whole, draws=longer).size
    members = int(np.clip(2 ** np.floor(np.log2(STEP_BUDGET / size**2)), 2, MOST_MEMBERS))
    scales, wanted = unit.repeat(members), round(share * members)
    draws = draws[evenly(len(draws), members - wanted)]
    if wanted:
        draws = np.r_[longer[evenly(len(longer), wanted)], pad_to(draws, longer.shape[1], 1, 0.0)]
        scales[:wanted] = variance
    structure = replace(whole, draws=draws, scales=scales)
    return _informed(_reaching(structure, pilot.peak), readings, pilot.trusted), evidence / count


def _effect_prior(effect: float) -> tuple[float, float]:
    """The usual one, moved up to the pilot's largest `effect`, a squared coefficient in units of a step's variance."""
    mean, spread = PRIOR["effect"]
    return max(mean, float(np.log(effect))), spread


def _promising_cycle(pilot: Pilot, count: int, evidence: float) -> Cycle | None:
    """A cycle whose likelihood on `count` rows could beat the `evidence` for the usual prior."""
    rest = pilot.rest.latest(SAMPLED_ROWS)
    if (long := burg(rest)) is None:
        return None
    log_slope = np.nanmean(pilot.power.apply(pilot.trusted.values)[1])
    promise = count * (log_slope - (1 + np.log(2 * np.pi * long.variance)) / 2) - LONG_CYCLE_COST - evidence
    cycle, gain = (promise > 0 and through_noise(rest, long)) or (long, 0.0)
    return cycle if promise + gain > cycle.cost else None


def _sample(
    readings: Readings, like: Structure, prior: Prior, partials: Array, glitch_rate: float, rng: np.random.Generator
) -> tuple[Array, float]:
    """Draws of the parameters of a structure `like` this one, and the log of the evidence for it.

    Each reading's density is (1 − ε)·p + ε·g, where p is the filter's, ε is the `glitch_rate`, and g is a Cauchy
    density as wide as the series. So a reading that no parameters explain favours none of them.
    """
    centre, spread, least = np.r_[[(*prior[name], -np.inf) for name in Parameters._fields], partials].T
    like = replace(like, draws=centre[None])
    inputs, later = readings.inputs(like), readings.later
    with np.errstate(divide="ignore"):
        as_glitch = np.log(glitch_rate / np.pi) - np.log1p(readings.values[later] ** 2)

    def log_likelihood(normals: Array) -> Array:
        draws = np.maximum(centre + spread * normals, least)
        tried = replace(like, draws=draws, scales=like.scales.repeat(len(normals)))
        images, log_slopes = tried.transform.apply(readings.values)
        logs = (tried.filter(tried.start(), images, inputs)[0][..., LOG_LIKELIHOOD] + log_slopes)[:, later]
        if glitch_rate:
            logs = np.logaddexp(np.log1p(-glitch_rate) + np.nan_to_num(logs, nan=-1e12), as_glitch)
        return np.asarray(np.nan_to_num(logs.sum(1), nan=-1e12, neginf=-1e12))

    def indifferent(normals: Array) -> Array:
        """A flat series says nothing of the parameters, though its likelihood would favour the most rigid."""
        return log_likelihood(0 * normals[:1]).repeat(len(normals))

    count = MOST_MEMBERS * (2 if len(readings.values) * like.size**2 < SAMPLING_BUDGET else 1)
    normals, evidence = sample_posterior(indifferent if readings.is_flat else log_likelihood, len(centre), count, rng)
    return np.maximum(centre + spread * normals, least), evidence


def _reaching(structure: Structure, peak: float) -> Structure:
    """With a prior on the seasons under which a `peak` of that height is no outlier when a run first meets it."""
    if not peak:
        return structure
    draws, column = structure.draws.copy(), Parameters._fields.index("season")
    needed = (1.5 * peak / OUTLIER) ** 2 / (structure.scales * structure.strengths.sum())
    draws[:, column] = np.maximum(draws[:, column], np.log(needed))
    return replace(structure, draws=draws, is_peaked=True)


def _informed(structure: Structure, readings: Readings, trusted: Readings) -> Structure:
    """With the scale and the constants that the readings show, for the sake of runs too short to show them."""
    inputs, later = readings.inputs(structure), trusted.later
    records, _ = structure.filter(structure.start(), structure.transform.apply(trusted.values)[0], inputs)
    squares = (records[..., INNOVATION] ** 2 * records[..., PRECISION])[:, later]
    scales = (squares.clip(max=25 * squares.mean(1, keepdims=True)).sum(1) + structure.scales) / (len(later) + 1)
    _, after = structure.filter(structure.start(), structure.transform.apply(readings.values)[0], inputs)
    constants = structure.constants
    learned = np.stack([after.gaussians[:, constants, -1], after.gaussians[:, constants, constants]], 2)
    learned[~structure.system.shared[:, constants]] = np.nan
    if len(readings.runs) == 1:
        learned[:, 1] = np.nan  # the drift is shrunk to 0, which counting the same rows twice would undo
    growth = after.gaussians[:, structure.drift, -1] + after.gaussians[:, SLOPE, -1]
    turning = _turning(structure, growth**2 / scales, len(later) + 1)
    return replace(structure, scales=scales, confidence=1 + len(later) / 8, learned=learned, turning=turning)


def _turning(structure: Structure, growth: Array, count: int) -> Array:
    """(member,) the variance of the drift's shock in a forecast. It and `growth`, g², are in units of a step's.

    A short series cannot show how often its trend turns, so the model alone is too sure of the trend. After `count`
    rows n, the variance is w · g² / (1 + g² / STEEPEST_TURN) / (1 + (n / TURNING_ROWS)²), where w is the share of the
    trend in a step's variance. So a trend that has kept to a straight line is still trusted.
    """
    share = structure.system.wander[:, LEVEL] + structure.system.wander[:, SLOPE]
    return np.asarray(share * growth / (1 + growth / STEEPEST_TURN) / (1 + (count / TURNING_ROWS) ** 2))
