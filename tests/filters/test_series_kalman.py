"""The compiled passes, against one Gaussian over all the rows that is conditioned by dense algebra."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import norm
from statsmodels.tsa.arima_process import arma_acovf

from kbfilter.embeddings.belief import Rows
from kbfilter.filters.series.channel import Draws, Pass
from kbfilter.filters.series.kalman import SCALE
from kbfilter.filters.series.power import Power
from kbfilter.filters.series.sampler import sample_posterior
from kbfilter.filters.series.structure import DIFFUSE, Parameters, Structure

ROWS, PERIOD = 30, 7.5
GAPS = [0, 11, 12, 27, 28, 29]
NOISE, LEVEL, CYCLE, SLOPE, DAMPING, DRIFT, SEASON, CHANGE, EFFECT = 0.4, 0.2, 0.3, 0.1, 0.8, 0.05, 2.0, 0.6, 1.5
TURNING = 0.7
PARTIALS, WEIGHTS = [0.6, -0.3], [0.78, -0.3]


@pytest.fixture(scope="module")
def problem():
    """A pass, with the covariance of each part of the series over time, from the model's own equations."""
    rng, times = np.random.default_rng(0), np.arange(ROWS)
    values, controls = rng.normal(0, 0.5, ROWS), rng.normal(size=ROWS)
    values[GAPS] = np.nan
    logs = np.log([NOISE, LEVEL, CYCLE, SLOPE, DAMPING / (1 - DAMPING), DRIFT, SEASON, CHANGE, EFFECT])
    draws = np.r_[Parameters(*logs, exponent=1, forgetting=-30, settled=-1), np.arctanh(PARTIALS)][None]
    seasons = np.array([[PERIOD], [1 / PERIOD], [1.0]])
    structure = Structure(draws, np.ones(1), Power.around(values, 0), *seasons, controls=1, confidence=1e9)
    structure = replace(structure, turning=np.array([TURNING]))
    rows = Rows(values[:, None], controls[:, None], np.r_[0.0, np.ones(ROWS - 1)], times)

    apart, earlier, sums = abs(times - times[:, None]), np.minimum.outer(times, times), np.tri(ROWS, k=-1)
    recursion = [1, -WEIGHTS[0], -WEIGHTS[1]]
    stationary, later = arma_acovf(recursion, [1], ROWS)[apart], lfilter([1], recursion, np.eye(ROWS)[:, 1:], 0)
    response = later @ controls[1:]  # up to the first row, the controls are unknown shocks
    slopes = SLOPE / (1 - DAMPING**2) * DAMPING**apart
    ramps = (times[:, None] - np.array(GAPS[1:])).clip(0)  # the drift may turn at each gap after the first reading
    parts = {
        "level": DIFFUSE
        + LEVEL * earlier
        + sums @ slopes @ sums.T
        + DRIFT * np.outer(times, times)
        + TURNING * ramps @ ramps.T,
        "season 7.5": (SEASON + CHANGE / PERIOD * earlier) * np.cos(2 * np.pi * apart / PERIOD),
        "controls": EFFECT * np.outer(controls, controls),
        "cycle": CYCLE * stationary + EFFECT * (np.outer(response, response) + stationary - later @ later.T),
    }
    one = Pass(structure, structure.start(), values[None], structure.inputs(rows, times), outlier=np.inf)
    return one, parts


def conditioned(one, parts, end=ROWS, part=None):
    """The mean and the covariance of the series, with its noise at the gaps alone, given the rows before `end`."""
    values, signal = one.images[0], sum(parts.values())
    seen = np.flatnonzero(np.isfinite(values[:end]))
    gains = np.linalg.solve((signal + NOISE * np.eye(ROWS))[np.ix_(seen, seen)], parts.get(part, signal)[seen]).T
    return gains @ values[seen], signal - gains @ signal[seen] + NOISE * np.diag(np.isnan(values))


@pytest.mark.parametrize("lag", [0, 3, None])
def test_beliefs_are_the_exact_conditionals(problem, lag):
    one, parts = problem
    means, variances = (one.filtered() if lag == 0 else one.smoothed(lag))[:, 0]
    for t in range(1, ROWS):
        mean, covariance = conditioned(one, parts, ROWS if lag is None else t + lag + 1)
        np.testing.assert_allclose([means[t], variances[t]], [mean[t], covariance[t, t]], atol=1e-5)


def test_components_are_the_exact_conditionals(problem):
    one, parts = problem
    found = one.components()
    for name in parts:
        np.testing.assert_allclose(found[name], conditioned(one, parts, part=name)[0], atol=1e-5)


def test_paths_have_the_exact_joint_distribution(problem):
    one, parts = problem
    rng, (mean, covariance) = np.random.default_rng(1), conditioned(one, parts)
    paths = one.paths(Draws.correlated(np.eye(1), 8000, ROWS, rng)[0], rng)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (paths - mean).T)
    np.testing.assert_allclose(white @ white.T / len(paths), np.eye(ROWS), atol=0.07)


def test_the_scale_follows_the_surprises(problem):
    structure = replace(problem[0].structure, confidence=1.0)
    structure = replace(structure, draws=np.where(structure.draws == -30, -3.0, structure.draws))
    values = np.random.default_rng(2).normal(size=(1, 400)) * np.repeat([1, 10], 200)
    rows = replace(Rows.empty(400, 1, 1), controls=np.zeros((400, 1)))
    scales = Pass(structure, structure.start(), values, structure.inputs(rows, np.arange(400.0))).records[0, :, SCALE]
    assert 50 < scales[300:].mean() / scales[100:200].mean() < 200


@pytest.mark.parametrize("exponent", [0.0, 0.3, 1.0])
def test_a_power_is_undone_everywhere_and_reports_its_slope(exponent):
    power = Power.around(np.array([1.0, 4, 2, 9, 3, 5]), 0.0).raised(np.array([exponent]))
    values = np.linspace(-5.01, 50, 200)
    images, log_slopes = power.apply(values)
    np.testing.assert_allclose(power.undo(images)[0], values, atol=1e-9)
    np.testing.assert_allclose((power.apply(values + 1e-7)[0] - images) / 1e-7, np.exp(log_slopes), rtol=1e-4)


def test_the_sampler_finds_a_known_posterior_and_its_evidence():
    reading, spread = np.array([1.5, -1.0, 0.0]), 0.1
    draws, evidence = sample_posterior(
        lambda tried: norm.logpdf(reading, tried, spread).sum(1), 3, 512, np.random.default_rng(0)
    )
    np.testing.assert_allclose(draws.mean(0), reading / (1 + spread**2), atol=0.03)
    np.testing.assert_allclose(draws.std(0), spread, rtol=0.2)
    assert evidence == pytest.approx(norm.logpdf(reading, 0, np.hypot(1, spread)).sum(), abs=0.4)
