"""Plain series, through the public interface."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter.filters.series.seasons import find_seasons


def learn(series, controls=None, **options):
    return kb.KernelBayesFilter(rng=0, **options).fit(observations=series, controls=controls)


def rms(errors):
    return float(np.sqrt(np.mean(np.square(np.asarray(errors)))))


def means(posterior):
    return posterior.mean().to_numpy()[:, 0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def monthly():
    """A line and a season, under noise of spread 1."""
    months = np.arange(180)
    parts = {"level": 10 + 0.1 * months, "season": 3 * np.sin(months * np.pi / 6) + 2 * (months % 12 == 4) - 1 / 6}
    signal = sum(parts.values())
    series = pd.Series(
        signal + np.random.default_rng(1).normal(size=180), pd.date_range("2000", periods=180, freq="MS")
    )
    return learn(series[:156]), series, signal, parts


def test_a_season_is_forecast_about_as_well_as_its_noise_allows(monthly):
    model, series, signal, _ = monthly
    future = model.forecast(series[:156], 24)
    assert rms(means(future) - signal[156:]) < 0.5
    assert ((future.std() > 0.85) & (future.std() < 1.5)).all()


def test_filtering_and_smoothing_remove_noise(monthly):
    model, series, signal, _ = monthly
    smoothed = model.smooth(series)
    assert rms(means(smoothed) - signal) < rms(means(model.filter(series)) - signal) < 0.65
    assert 0.5 < rms((means(smoothed) - signal) / smoothed.std()[:, 0]) < 1.3


def test_components_are_recovered_and_add_up(monthly):
    model, series, _, parts = monthly
    found = model.components(series)
    for name, truth in parts.items():
        assert rms(found.sel(component=name)[:, 0] - truth) < 0.35
    assert found.sel(component="trend").mean() == pytest.approx(0.1, abs=0.02)
    np.testing.assert_allclose(found.drop_sel(component="trend").sum("component")[:, 0], series)
    assert len(kb.plots.components(found)) == found.sizes["component"]


def test_a_saved_tracker_carries_on_as_one_run_would(monthly, tmp_path):
    model, series, *_ = monthly
    tracker = model.start()
    tracker.extend(series[:100])
    tracker.save(tmp_path / "tracker.nc")
    np.testing.assert_array_equal(
        means(kb.load(tmp_path / "tracker.nc").extend(series[100:])), means(model.filter(series))[100:]
    )


def test_a_prior_places_the_first_row(monthly, rng):
    model, series, *_ = monthly
    first = model.filter(series[:1] * np.nan, prior=rng.normal(15, 0.5, (4000, 1)))
    assert means(first)[0] == pytest.approx(15, abs=0.1)
    assert 0.5 < first.std().item() < np.hypot(0.5, 1.1)  # with the noise of the missing reading


def test_future_paths_give_a_total_its_spread(rng):
    walk = rng.normal(size=400).cumsum()
    model = learn(walk)
    paths = model.sample_paths(walk, 2000, rng=0, steps=12)
    assert paths.sum("time").std() == pytest.approx(np.linalg.norm(np.arange(1, 13)), rel=0.2)
    np.testing.assert_allclose(paths.std("sample"), model.forecast(walk, 12).std(), rtol=0.08)


@pytest.mark.parametrize("periods, rows", [((7,), 100), ((52,), 300), ((7, 30), 500), ((24, 168), 900)])
def test_seasons_are_found_from_the_data_alone(rng, periods, rows):
    seasons = sum(3 * rng.normal(size=period)[np.arange(rows) % period] for period in periods)
    found = find_seasons([seasons + rng.normal(size=rows) + 0.2 * rng.normal(size=rows).cumsum()], None, ())
    for period in periods:  # a season may be found within a longer one
        assert (found.periods % period == 0).any()
    assert found.periods.max() <= np.lcm.reduce(periods)


@pytest.mark.parametrize("recursion", [[1], [1, -1], [1, -1.95, 0.95], [1, -1.4, 0.7]])
def test_no_season_is_found_in_noise_or_in_a_cycle_that_drifts(rng, recursion):
    runs = lfilter([1], recursion, rng.normal(size=(8, 250)))
    assert sum(len(find_seasons([run], None, ()).periods) > 0 for run in runs) <= 1


def test_a_given_season_is_used_though_too_few_cycles_show_it(rng):
    values = 5 * np.sin(np.arange(60) * np.pi / 10) ** 3 + rng.normal(0, 0.3, 60)
    assert rms(means(learn(values[:40], season=20).forecast(values[:40], 20)) - values[40:]) < 0.7


def test_a_long_season_is_forecast_across_gaps(rng):
    hours = np.arange(168 * 6)
    signal = np.exp(np.sin(hours * np.pi / 12)) * np.where(hours % 168 < 120, 10, 4) - 10
    past = np.where(rng.random(840) < 0.1, np.nan, signal[:840] + rng.normal(size=840))
    assert rms(means(learn(past).forecast(past, 168)) - signal[840:]) < 0.7


def test_steady_growth_goes_on_multiplying(rng):
    signal = 100 * 1.02 ** np.arange(120) * (1 + 0.3 * np.sin(np.arange(120) * np.pi / 6))
    past = signal[:96] * np.exp(rng.normal(0, 0.02, 96))
    np.testing.assert_allclose(means(learn(past).forecast(past, 24)), signal[96:], rtol=0.05)


@pytest.mark.parametrize("shape", [lambda t: t % 17, lambda t: 1.05**t, lambda t: np.sin(t / 3.1), lambda t: 0 * t])
def test_an_exact_series_is_continued(shape):
    values = shape(np.arange(80.0))
    np.testing.assert_allclose(means(learn(values[:59]).forecast(values[:59], 21)), values[59:], rtol=0.01, atol=0.02)


def test_a_wild_reading_is_ignored_and_a_shift_is_followed(rng):
    values = rng.normal(size=200)
    model = learn(values)
    assert abs(means(model.forecast(np.r_[values, 25], 1))[0]) < 1
    assert abs(means(model.forecast(np.r_[values, values[:8] + 25], 1))[0] - 25) < 1.5


@pytest.mark.parametrize("recursion", [[1], [1, -0.8]])
def test_controls_act_at_once_or_linger(rng, recursion):
    controls = rng.normal(size=170)
    values = lfilter([2], recursion, controls) + rng.normal(0, 0.2, 170)
    model, past = learn(values[:50], controls[:50]), (values[140:150], 20, controls[140:150])
    assert rms(means(model.forecast(*past, controls[150:])) - values[150:]) < 0.4
    assert model.forecast(*past, np.full(20, np.nan)).std()[0] == pytest.approx(2, rel=0.25)


def test_a_long_autoregression_is_learned(rng):
    shocks = rng.normal(size=160)
    values = lfilter([1], [1, -0.3, 0, 0, 0, 0.6], shocks)
    report = learn(values[:110]).evaluate(observations=values, start=110)
    assert rms(report["error"][:, 0, 0] + shocks[110:]) < 0.6  # from the best forecast; 0.84 with two lags


def test_channels_keep_the_correlation_of_their_surprises(rng):
    walks = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 150).cumsum(0)
    model = learn(walks)
    for draws in (model.forecast(walks, 1).sample(2000, rng=0), model.sample_paths(walks, 2000, rng=0, steps=1)):
        assert np.corrcoef(draws[0].T)[0, 1] == pytest.approx(0.8, abs=0.12)


def test_short_runs_share_their_growth(rng):
    runs = [rng.normal(0, 20) + (1 + rng.normal(0, 1, (8, 1))).cumsum(0) for _ in range(40)]
    assert means(learn(runs).forecast(np.array([3.0, 3.0]), 10))[-1] == pytest.approx(13, abs=2)


def test_the_nonlinear_motion_is_sought_only_where_it_can_pay(monthly, rng):
    values = [0.3]
    for _ in range(260):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    readings = np.array(values) + rng.normal(0, 0.002, 261)
    assert learn(readings[:200]).evaluate(observations=readings[200:])["rmse"] < 0.03  # 0.25 by any linear model
    assert len(monthly[0].candidates_) == 1


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 3, 50, -4, 0.5]), min_size=4, max_size=30), st.sampled_from([1e-6, 1, 1e9])
)
def test_no_forecast_of_a_short_series_explodes(values, unit):
    series = unit * np.array(values, float)
    future = learn(series).forecast(series, 12)
    assert (abs(means(future) - series.mean()) <= 15 * np.ptp(series) + 1e-3).all()
    assert np.isfinite(future.credible_interval(0.9)).all()
