"""Every call on a soft sensor describes one posterior. A pump fills a tank, which has an unseen leak."""

import numpy as np
import pandas as pd
import pytest
from references import coverage, rmse
from scipy import stats
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter.embeddings import errors
from kbfilter.recovery import cloud

LEAK, KEPT = 0.3, 0.98  # the leak's standard deviation, and its correlation from row to row


def tank(rows, seed):
    rng = np.random.default_rng(seed)
    pump = lfilter([0.6], [1, -0.8], rng.normal(size=rows + 200))
    leak = lfilter([LEAK * np.sqrt(1 - KEPT**2)], [1, -KEPT], rng.normal(size=rows + 200))
    return (lfilter([0, 0.6], [1, -0.85], np.tanh(pump)) + leak)[200:], pump[200:]


LEVEL, PUMP = tank(900, 1)
SAMPLES = np.where(np.arange(900) % 20 == 10, LEVEL, np.nan)


@pytest.fixture(scope="module")
def model():
    return kb.KernelBayesFilter("decoder", rng=0).fit(*tank(3000, 0))


def test_the_default_runs_through_kernel_bayes_rule_and_the_recovery_layer(monkeypatch, tmp_path):
    model, calls = kb.KernelBayesFilter(rng=0).fit(*tank(1200, 0)), []

    def spy(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **more: calls.append(name) or real(*given, **more))

    spy(errors, "bayes_weights")
    spy(cloud, "pool_atoms")
    model.save(tmp_path / "model.nc")
    posterior = kb.load(tmp_path / "model.nc").filter(PUMP[:100])
    posterior.credible_box()
    assert model.candidates_["share"].idxmax().startswith("decoder") and set(calls) == {"bayes_weights", "pool_atoms"}
    early, late = posterior.embedding(60), posterior.embedding(90)
    assert len(late.weights) > 500 and abs(late.weights - early.weights).sum() > 0.02
    assert late.weights @ late.points == pytest.approx(posterior.mean()[90].values)


def test_one_mistyped_sample_does_not_spoil_the_rows_after_it(model):
    known = np.where(np.arange(200) == 100, LEVEL[:200] + 10, np.nan)
    told, untold = (model.filter(PUMP[:200], known_states=own).isel(time=slice(101, None)) for own in (known, None))
    assert coverage(told, LEVEL[101:200]) > 0.85
    assert rmse(told.mean(), untold.mean()) < LEAK


def test_samples_of_the_truth_remove_what_they_can_of_the_leak(model):
    ages = np.arange(20)
    filtered, smoothed = (call(PUMP, known_states=SAMPLES) for call in (model.filter, model.smooth))
    best = LEAK * np.sqrt(np.mean(1 - KEPT ** (2 * ages)))  # of a filter that knew the tank
    assert rmse(filtered.mean()[30:], LEVEL[30:]) < 1.4 * best < 0.8 * rmse(model.filter(PUMP).mean()[30:], LEVEL[30:])
    assert rmse(smoothed.mean()[30:], LEVEL[30:]) < 0.8 * rmse(filtered.mean()[30:], LEVEL[30:])
    assert 0.82 < coverage(filtered, LEVEL) < 0.98 and 0.82 < coverage(smoothed, LEVEL) < 0.98
    np.testing.assert_allclose(filtered.mean()[10::20, 0], LEVEL[10::20], atol=1e-4)


def test_a_true_start_helps_and_is_then_forgotten(model):
    told, untold = [], []
    for first in range(0, 800, 80):
        level, pump = LEVEL[first : first + 10], PUMP[first : first + 10]
        told.append(rmse(model.filter(pump, prior=stats.norm(level[0], 0.01)).mean(), level))
        untold.append(rmse(model.filter(pump).mean(), level))
    assert np.mean(told) < 0.4 * np.mean(untold)
    ends = [model.filter(PUMP, prior=prior).mean()[-1].item() for prior in (LEVEL[:1, None], None)]
    assert ends[0] == pytest.approx(ends[1], abs=0.2 * LEAK)


def test_paths_have_the_smoothers_marginals_and_the_leaks_persistence(model):
    smoothed, paths = model.smooth(PUMP[:300]), model.sample_paths(PUMP[:300], 400, rng=0).values[50:, :, 0]
    low, high = smoothed.credible_interval(0.8).values[50:, 0].T[..., None]
    assert ((low <= paths) & (paths <= high)).mean() == pytest.approx(0.8, abs=0.04)
    offsets = paths - smoothed.mean().values[50:]
    assert stats.spearmanr(offsets[:-15].ravel(), offsets[15:].ravel())[0] == pytest.approx(KEPT**15, abs=0.15)
    through = model.sample_paths(PUMP[:100], 5, rng=0, known_states=SAMPLES[:100]).values[10::20, :, 0]
    assert abs(through - LEVEL[10:100:20, None]).max() < 1e-3


def test_a_forecast_is_the_filter_on_empty_rows_and_fades_to_the_training_states(model):
    ahead, empty = model.forecast(PUMP[:200], 80), model.filter(np.r_[PUMP[:200], np.full(80, np.nan)])
    np.testing.assert_allclose(ahead.mean(), empty.mean()[200:], atol=1e-5)
    assert ahead.std()[0].item() < 2 * LEAK and ahead.std()[-1].item() == pytest.approx(LEVEL.std(), rel=0.35)
    pumps = model.forecast(PUMP[:200], 3, of="observations")
    kept = 0.8 ** np.arange(1, 4)
    np.testing.assert_allclose(pumps.mean()[:, 0], kept * PUMP[199], atol=0.15)
    np.testing.assert_allclose(pumps.std()[:, 0], np.sqrt(1 - kept**2), rtol=0.15)


def test_the_likelihood_is_near_the_pumps_own_and_the_alarm_hears_a_strange_one(model):
    exact = stats.norm.logpdf(PUMP[1:], 0.8 * PUMP[:-1], 0.6).mean()
    usual, chatter = (model.filter(pump).diagnostics() for pump in (PUMP, 2.5 * (-1.0) ** np.arange(100)))
    assert usual["log_likelihood"][1:].mean() == pytest.approx(exact, abs=0.1)
    assert usual["lost"].mean() < 0.01 and chatter["lost"][20:].all()


def test_live_steps_are_the_batch_with_samples_and_between_steps(model):
    tracker, batch = model.start(), model.filter(PUMP[:40], known_states=SAMPLES[:40])
    live = [tracker.step(pump, known_state=level) for pump, level in zip(PUMP[:40], SAMPLES, strict=False)]
    np.testing.assert_allclose([step.mean().item() for step in live], batch.mean()[:, 0], atol=1e-5)
    np.testing.assert_allclose([step.std().item() for step in live], batch.std()[:, 0], atol=1e-5)


def test_inputs_may_be_controls_with_no_sensor(model, tmp_path):
    level, pump = tank(3000, 0)
    driven = kb.KernelBayesFilter(rng=0).fit(level, controls=pump)
    driven.save(tmp_path / "model.nc")
    driven, as_readings = kb.load(tmp_path / "model.nc"), rmse(model.filter(PUMP).mean(), LEVEL)
    posterior = driven.filter(controls=PUMP)
    assert rmse(posterior.mean(), LEVEL) < 1.1 * as_readings
    assert driven.evaluate(LEVEL, controls=PUMP)["rmse"] == pytest.approx(rmse(posterior.mean(), LEVEL))
    planned = driven.forecast(steps=20, controls=PUMP[:100], future_controls=PUMP[100:120])
    np.testing.assert_allclose(planned.mean(), posterior.mean()[100:120], atol=1e-5)
    assert driven.start().step(control=PUMP[0]).mean().item() == pytest.approx(posterior.mean()[0].item(), abs=1e-5)
    assert driven.sample_paths(count=3, controls=PUMP[:50]).shape == (50, 3, 1)
    with pytest.raises(kb.InputError, match="no model of the sensor"):
        driven.forecast(steps=1, controls=PUMP[:9], future_controls=PUMP[9:10], of="observations")


def test_readings_between_steps_count():
    def log(times, seed):
        level = np.sin(times / 9) + np.sin(times / 23 + seed)
        readings = np.random.default_rng(seed).normal(level, 0.1)
        return pd.DataFrame({"time": times, "level": level}), pd.DataFrame({"time": times, "gauge": readings})

    model = kb.KernelBayesFilter("decoder", rng=0).fit(*log(np.arange(1200.0), 0))
    found = []
    for times in (np.arange(300.0), np.r_[0, np.arange(300) + np.random.default_rng(0).uniform(0.1, 0.8, 300)]):
        truth, readings = log(times, 1)
        posterior = model.filter(readings)
        found.append(rmse(posterior.mean()[20:], truth["level"][20:]))
        assert coverage(posterior, truth["level"]) > 0.8
    assert found[1] < 2 * found[0]


def test_later_rows_undo_a_sensor_that_is_late_and_a_lag_sees_no_further_than_it_may():
    def late(rows, seed):
        rng = np.random.default_rng(seed)
        states = rng.normal(size=rows + 3)
        return states[3:], rng.normal(states[:-3], 0.1)

    model, (states, readings) = kb.KernelBayesFilter("decoder", rng=0).fit(*late(1000, 0)), late(300, 1)
    found = {lag: model.smooth(readings, lag=lag) for lag in (0, 2, 3, None)}
    np.testing.assert_allclose(found[0].mean(), model.filter(readings).mean(), atol=1e-6)
    assert rmse(found[2].mean(), states) > 0.9 and coverage(found[2], states) > 0.83
    for lag in (3, None):
        assert rmse(found[lag].mean()[:-3], states[:-3]) < 0.16  # the sensor's noise is 0.1
        assert coverage(found[lag], states) > 0.85 and found[lag].std().median() < 0.3


@pytest.mark.parametrize("kernel", [None, kb.LaplaceKernel(0.7)])
def test_the_belief_has_two_modes_where_the_sign_is_hidden_and_kernels_are_the_users(kernel):
    rng = np.random.default_rng(0)
    sizes = rng.uniform(1, 3, 900)
    states, readings = sizes * rng.choice([-1, 1], 900), rng.normal(sizes, 0.02)
    model = kb.KernelBayesFilter("auto" if kernel else "decoder", kernel=kernel, state_kernel=kernel, rng=0)
    posterior = model.fit(states[:800], readings[:800]).filter(readings[800:])
    at_truth, between = (posterior.log_density(points[:, None]).median() for points in (states[800:], 0 * states[800:]))
    assert at_truth > between + np.log(3)
    if kernel:
        assert posterior.embedding(5).kernel == kb.LaplaceKernel(0.7 * states[:800].std())
        assert model.fitted.ensemble.lead.embedding.features.kernel == kernel
