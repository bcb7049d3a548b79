"""Ordinary events that training never saw, or saw rarely. The truth stays in the interval, or the step is flagged."""

import numpy as np
import pandas as pd
import pytest
from references import rmse
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter.regression.conversions import likeliest_conversion

ROWS = 300


def flow(rows, rng):
    return 5 + lfilter([0.2], [1, -0.97], rng.normal(size=rows))


def meter(states, rng, unit):
    """With a low-flow cut-off and a full scale, neither of which training reaches."""
    return unit * np.where(states > 0.3, rng.normal(states, 0.1), 0).clip(max=9)


def ramp(rng):
    return ((np.arange(ROWS) - rng.integers(30, 100)) / rng.integers(1, 50)).clip(0, 1)


EVENTS = {
    "a stop": lambda usual, rng: usual * (1 - ramp(rng)),
    "a step": lambda usual, rng: usual + rng.uniform(-3, 3) * ramp(rng).round(),
    "a plateau at full scale": lambda usual, rng: usual + (9.4 - usual) * ramp(rng),
    "rare bursts": lambda usual, rng: usual + 3 * np.convolve(rng.random(ROWS) < 0.01, np.ones(8), "same").clip(0, 1),
    "a vibration": lambda usual, rng: usual + ramp(rng) * np.sin(np.arange(ROWS) * rng.uniform(0.5, 2.5)),
}


@pytest.fixture(scope="module", params=[1.0, 15.85], ids=["own unit", "another unit"])
def fitted(request):
    rng = np.random.default_rng(0)
    states = flow(1000, rng)
    return kb.KernelBayesFilter(rng=0).fit(states, meter(states, rng, request.param)), request.param


@pytest.mark.parametrize("event", EVENTS)
def test_the_truth_stays_inside_the_interval_or_the_step_is_flagged(fitted, event):
    model, unit = fitted
    for seed in range(4):
        rng = np.random.default_rng(seed)
        states = EVENTS[event](flow(ROWS, rng), rng)
        posterior = model.filter(meter(states, rng, unit))
        low, high = posterior.credible_interval(0.9).values[:, 0].T
        flags = posterior.diagnostics()[["outlier", "lost", "outside_training", "suspect_channels"]].to_array()
        assert ((low <= states) & (states <= high) | flags.values.any(0)).mean() > 0.75, seed
        assert np.median(abs(posterior.map().values[:, 0] - states)) < 0.5, seed


def test_a_leak_that_one_meter_sees_is_followed():
    def run(leak, rng):
        states = np.c_[flow(len(leak), rng), leak]
        return states, rng.normal(states @ [[1, 1, 1, 1], [0, 0, 0, -1]], 0.1)

    rng = np.random.default_rng(0)
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(*run((flow(1000, rng) - 5) / 8, rng))
    states, readings = run(((np.arange(ROWS) - 50) / 50).clip(0, 1), rng)
    assert rmse(model.filter(readings).mean()[150:, 1:], states[150:, 1:]) < 0.2


def test_a_speed_that_never_changed_in_training_may():
    def drive(rows, speed, rng):
        heading = np.cumsum(rng.normal(0, 0.15, rows))
        velocity = speed * np.c_[np.cos(heading), np.sin(heading)]
        return np.c_[velocity.cumsum(0), velocity], rng.normal(velocity.cumsum(0))

    rng = np.random.default_rng(0)
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(*drive(1000, 1, rng))
    for speed in (1, 0.5):
        speeds = np.hypot(*model.filter(drive(200, speed, rng)[1]).mean().values[60:, 2:].T)
        assert np.median(speeds) == pytest.approx(speed, abs=0.08)


def test_analogues_yield_under_new_steering():
    def run(rows, is_steered, rng):
        states, controls = np.zeros(rows), rng.normal(0, 0.02 if is_steered else 0.3, rows)
        goals = rng.choice([-2, 2], rows // 30 + 1).repeat(30)
        for t in range(1, rows):
            controls[t] += 0.3 * (goals[t] - states[t - 1]) if is_steered else -0.1 * states[t - 1]
            states[t] = rng.normal(states[t - 1] + controls[t], 0.1)
        return states, rng.normal(states), controls

    rng = np.random.default_rng(1)
    model = kb.KernelBayesFilter(rng=0).fit(*run(1200, True, rng))
    assert model.candidates_["share"].idxmax().startswith("analogue")
    assert model.evaluate(*run(300, False, rng))["rmse"] < 0.45  # a Kalman filter has 0.31


def test_classes_beside_a_continuous_state_move_whatever_their_order():
    centres, moves = np.array([0, 4.5, 1.5, 3]), 0.96 * np.eye(4) + 0.01

    def run(rows, rng):
        modes, level = np.zeros(rows, int), flow(rows, rng)
        for t in range(1, rows):
            modes[t] = rng.choice(4, p=moves[modes[t - 1]])
        return pd.DataFrame({"mode": modes, "level": level}), rng.normal(np.c_[centres[modes], level], [1, 0.3])

    rng = np.random.default_rng(0)
    model = kb.KernelBayesFilter("residual", discrete=["mode"], rng=0).fit(*run(1200, rng))
    states, readings = run(400, rng)
    exact = [np.full(4, 0.25)]
    for reading in readings[:, 0]:
        joint = exact[-1] @ moves * np.exp(-((reading - centres) ** 2) / 2)
        exact.append(joint / joint.sum())
    found, rows = model.filter(readings).class_probabilities("mode").values, (np.arange(400), states["mode"])
    assert np.log(found[rows]).mean() > np.log(np.array(exact[1:])[rows]).mean() - 0.08


def test_a_slope_is_taken_for_a_change_of_unit_only_where_that_is_likely():
    assert likeliest_conversion(2.541, 0.001) == pytest.approx(2.54)
    assert likeliest_conversion(3280, 0.001) == pytest.approx(1000 / 0.3048)
    assert likeliest_conversion(0.102, 0.01) == pytest.approx(0.1)
    arbitrary = 10 ** np.random.default_rng(0).uniform(-2, 2, 400)
    assert np.isfinite([likeliest_conversion(slope, 0.0003) for slope in arbitrary]).mean() < 0.06
