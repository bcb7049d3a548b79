"""Plain series with glitches, rare peaks, noisy cycles and changes of scale, through the public interface."""

import numpy as np
import pytest
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter.filters.series.seasons import find_seasons


def learn(series, controls=None):
    return kb.KernelBayesFilter(rng=0).fit(observations=series, controls=controls)


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def moments(posterior):
    return posterior.mean().to_numpy()[:, 0], posterior.std().to_numpy()[:, 0]


def coverage(posterior, truth):
    low, high = posterior.credible_interval(0.9).to_numpy()[:, 0].T
    return ((low <= truth) & (truth <= high)).mean()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("height", [100, -30])
def test_a_rare_peak_of_a_season_is_forecast_and_a_glitch_is_not(rng, height):
    signal = 10 + height * (np.arange(360) % 60 == 17)
    past = rng.normal(signal[:300], 1)
    past[160] = 9999
    mean, sd = moments(learn(past).forecast(past, 60))
    assert abs(mean - signal[300:]).max() < 2
    assert 0.7 < np.median(sd) < 1.6


@pytest.mark.parametrize("effect, recursion", [(80, [1]), (8000, [1]), (80, [1, -0.6])])
def test_a_rare_control_keeps_its_effect_beside_a_glitch(rng, effect, recursion):
    promoted = np.isin(np.arange(210), [30, 90, 150, 203]) * 1.0
    signal = 10 + lfilter([effect], recursion, promoted)
    past = rng.normal(signal[:200], 1)
    past[60] = -9999
    mean, _ = moments(learn(past, promoted[:200]).forecast(past, 10, promoted[:200], promoted[200:]))
    assert abs(mean - signal[200:]).max() < 2.5


def test_a_mistyped_control_does_not_hide_its_effect(rng):
    prices = rng.normal(10, 1, 110)
    sales = rng.normal(3 * prices, 0.5)
    typed = np.where(np.arange(100) == 2, 9999, prices[:100])
    mean, _ = moments(learn(sales[:100], typed).forecast(sales[:100], 10, typed, prices[100:]))
    assert rms(mean - 3 * prices[100:]) < 0.3


@pytest.mark.parametrize("rows, value", [([70], 9.9e37), ([70], 0), ([0], 9999), ([119], 570), ([40, 41], -999)])
def test_glitches_leave_a_forecast_as_it_was(rng, rows, value):
    past = rng.normal(50 + 0.1 * np.arange(120) + 6 * np.sin(np.arange(120) * np.pi / 6), 1)
    mean, sd = moments(learn(past).forecast(past, 12))
    past[rows] = value
    found_mean, found_sd = moments(learn(past).forecast(past, 12))
    assert rms(found_mean - mean) < 0.4
    np.testing.assert_allclose(found_sd, sd, rtol=0.3)


def test_the_latest_leap_of_a_growing_series_is_no_glitch(rng):
    """In proportion, it is like the leaps of the early years."""
    rates = np.r_[rng.normal(0.1, 0.3, 20), rng.normal(0.01, 0.06, 28), 0.05, 0.7]
    series = 100 * np.exp(rates.cumsum())
    mean, _ = moments(learn(series).forecast(series, 6))
    assert mean[-1] > series[-1]


def test_a_noisy_cycle_is_smoothed_nearly_as_well_as_by_its_true_model(rng):
    rows, recursion = 600, [1, -1.6, 0.85]
    signal = lfilter([1], recursion, rng.normal(0, 0.3, rows))
    series = rng.normal(signal, 1)
    shocks = sum(weight * np.eye(rows, k=-lag) for lag, weight in enumerate(recursion)) / 0.3
    exact = np.linalg.solve(shocks.T @ shocks + np.eye(rows), series)
    smoothed = learn(series).smooth(series)
    assert rms(moments(smoothed)[0] - signal) < 1.1 * rms(exact - signal)
    assert 0.82 < coverage(smoothed, signal) < 0.96


@pytest.mark.parametrize("calm, unit", [(0, 1), (0, 1e4), (1e-5, 1)])
def test_a_series_that_was_flat_learns_its_noise(rng, calm, unit):
    series = unit * np.r_[rng.normal(5, calm, 60), rng.normal(9, 1, 40)]
    mean, sd = moments(learn(series[:60]).forecast(series, 5))
    np.testing.assert_allclose(mean / unit, 9, atol=1)
    assert ((sd > 0.6 * unit) & (sd < 1.7 * unit)).all()


def test_zeros_at_night_do_not_widen_a_forecast_beyond_the_series(rng):
    hours = np.arange(24 * 10)
    power = np.sin((hours % 24 - 6) / 12 * np.pi).clip(0).round(9) * np.repeat(rng.uniform(40, 100, 10), 24)
    future = learn(power[:-24]).forecast(power[:-24], 24)
    mean, sd = moments(future)
    assert sd.max() < power.std()
    assert mean.min() > -5
    assert coverage(future, power[-24:]) > 0.7


def test_the_weather_of_a_few_days_is_seldom_taken_for_a_longer_season():
    day, found = np.sin((np.arange(24) - 6) / 12 * np.pi).clip(0), []
    for seed in range(30):
        power = np.outer(np.random.default_rng(seed).uniform(40, 100, 9), day).ravel()
        found.append(find_seasons([power], None, ()).periods)
    assert np.mean([24 in periods and not np.isin(periods, (48, 72)).any() for periods in found]) > 0.8


def test_a_shop_is_forecast_more_surely_while_it_is_closed(rng):
    rate = 30 * np.sin((np.arange(24 * 12) % 24 - 6) / 12 * np.pi).clip(0).round(9)
    visits = rng.poisson(rate[:-24]).astype(float)
    _, sd = moments(learn(visits).forecast(visits, 24))
    assert sd[:6].max() < 1.5
    assert sd[12] == pytest.approx(np.sqrt(30), rel=0.4)


def test_dry_spells_that_keep_to_no_season_do_not_inflate_a_forecast_of_rain(rng):
    rain = (lfilter([0.5], [1, -0.85], rng.normal(size=200)) - 0.4).clip(0) ** 1.5
    mean, sd = moments(learn(rain).forecast(rain, 24))
    assert abs(mean[-1] - rain.mean()) < rain.std()
    assert sd.max() < 2 * rain.std()


def test_intervals_of_short_series_allow_for_a_trend_that_turns(rng):
    """Each series' growth is drawn anew about every 15 rows. With a fixed drift, 74% are covered."""
    held = []
    for _ in range(40):
        growth = rng.normal(1, 1.5, 22)[(rng.random(22) < 1 / 15).cumsum()]
        series = 100 + rng.normal(growth, 0.7).cumsum()
        held.append(coverage(learn(series[:16]).forecast(series[:16], 6), series[16:]))
    assert 0.83 < np.mean(held) < 0.97


def test_paths_of_two_channels_stay_together(rng):
    walks = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 150).cumsum(0)
    ends = learn(walks).sample_paths(walks, 2000, rng=0, steps=12)[-1]
    assert np.corrcoef(ends.T)[0, 1] == pytest.approx(0.8, abs=0.13)
