import numpy as np
import pandas as pd
import pytest
from references import coverage, gaussian_logs, kalman, rmse

import kbfilter as kb
from kbfilter import simulators

SYSTEM = simulators.linear()
TEST = SYSTEM.simulate(500, 1)
KNOWN = kb.GaussianModel(SYSTEM.drift, 0.09)


def divergence(model):
    exact = gaussian_logs(TEST.states, *kalman(TEST.observations))
    return (exact - model.filter(TEST.observations.to_numpy()).log_density(TEST.states.to_numpy())).mean()


def test_the_true_model_gives_the_true_posterior(tmp_path):
    sensor = kb.GaussianModel(lambda x: x[:, :1], 0.49)
    model = kb.KernelBayesFilter(transition=KNOWN, sensor=sensor, rng=0).fit_simulator([0, 0], 1000)
    assert divergence(model) < 0.02
    model.save(tmp_path / "model.nc")
    with pytest.raises(kb.InputError, match="transition="):
        kb.load(tmp_path / "model.nc", sensor=sensor)
    assert divergence(kb.load(tmp_path / "model.nc", transition=KNOWN, sensor=sensor)) == divergence(model)


def test_simulators_alone_suffice():
    model = kb.KernelBayesFilter(transition=kb.Simulator(SYSTEM.move), sensor=kb.Simulator(SYSTEM.sensor.sense), rng=0)
    assert divergence(model.fit_simulator([0, 0], 5000)) < 0.02


@pytest.mark.parametrize(("rule", "transition"), [("auto", KNOWN), ("kbr", KNOWN), ("iw", kb.Simulator(SYSTEM.move))])
@pytest.mark.slow
def test_unordered_pairs_with_given_motion(rule, transition):
    states, readings, _ = SYSTEM.simulate(800, 0)
    order = np.argsort(states["velocity"])
    model = kb.KernelBayesFilter(rule, transition=transition, rng=0).fit(
        states.iloc[order], readings.iloc[order], ordered=False
    )
    posterior = model.filter(TEST.observations)
    assert rmse(posterior.mean(), TEST.states) < 1.1 * rmse(kalman(TEST.observations)[0], TEST.states)
    assert 0.84 < coverage(posterior, TEST.states) < 0.98


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, u, rng: x * np.nan, "returned NaN"), (lambda x, u, rng: x[:, :1], r"shape \(1, 2\), not \(1, 1\)")],
)
def test_a_faulty_simulator_gets_a_clear_error(function, message):
    with pytest.raises(kb.InputError, match=message):
        kb.KernelBayesFilter(transition=kb.Simulator(function), sensor=kb.Simulator(SYSTEM.sensor.sense)).fit_simulator(
            [0, 0]
        )


@pytest.fixture(scope="module")
def series():
    """y_t = 1.6 y_{t−1} − 0.9 y_{t−2} + N(0, 1), daily."""
    from scipy.signal import lfilter

    values = lfilter([1], [1, -1.6, 0.9], np.random.default_rng(0).normal(size=2300))
    dated = pd.Series(values, pd.date_range("2020-01-01", periods=2300), name="level")
    return kb.KernelBayesFilter(rng=0).fit(observations=dated[:2000]), dated[2000:]


def test_a_plain_series_forecasts_like_its_own_recursion(series):
    model, recent = series
    future, path = model.forecast(recent, steps=3), list(recent.iloc[-2:])
    for _ in range(3):
        path.append(1.6 * path[-1] - 0.9 * path[-2])
    np.testing.assert_allclose(future.mean()[:, 0], path[2:], atol=0.35)
    np.testing.assert_allclose(future.std()[:, 0], np.sqrt(np.cumsum(np.square([1, 1.6, 1.66]))), rtol=0.1)
    assert future.time[0] == recent.index[-1] + pd.Timedelta(days=1)


def test_a_plain_series_fills_its_gaps(series):
    model, recent = series
    is_gap = np.arange(300) % 10 == 5
    filled = model.smooth(recent.mask(is_gap)).mean().to_numpy()[:, 0]
    assert np.std((filled - recent)[~is_gap]) < 0.05  # there is no noise to remove
    assert np.std((filled - recent)[is_gap]) < 0.55  # 0.48 at best; 1 from the past alone


def test_forecasts_of_a_noisily_measured_map_keep_their_coverage(tmp_path):
    """The delayed logistic map settles on a loop, so the noise on its readings never reaches later values."""
    values = [0.3, 0.3]
    for _ in range(2400):
        values.append(2.1 * values[-1] * (1 - values[-2]))
    readings = np.array(values[200:]) + np.random.default_rng(0).normal(0, 0.01, len(values) - 200)
    kb.KernelBayesFilter(rng=0).fit(observations=readings[:1000]).save(tmp_path / "model.nc")
    tracker, errors, covered = kb.load(tmp_path / "model.nc").start(), [], []
    tracker.extend(readings[1000:1040])
    for t in range(1040, 2160, 11):
        future, truth = tracker.forecast(16), readings[t : t + 16]
        low, high = future.credible_interval(0.9).to_numpy()[:, 0].T
        errors.append(future.mean().to_numpy()[:, 0] - truth)
        covered.append((low < truth) & (truth < high))
        tracker.extend(readings[t : t + 11])
    assert np.std(errors) < 0.014  # 0.01 at best
    assert 0.86 < np.mean(covered) < 0.94
