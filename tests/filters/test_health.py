"""Bad days: each fault is named and discounted, and nothing healthy is taken for one."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from references import rmse, wander
from scipy import stats

import kbfilter as kb
from kbfilter.data.batches import read_batch
from kbfilter.data.training import Declared, read_training
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.health.screen import Screen
from kbfilter.filters.retired.whitening import whiten
from kbfilter.models.readings import ReadingSensor
from kbfilter.models.sensor import SensorBank

TRAINING, STATES = wander(1500, 0)[0], wander(4000, 1)[0]
SPELL, LATE, AFTER = slice(200, 700), slice(450, 700), slice(850, None)


def examples_of(states, readings):
    return read_training(read_batch(states=states, observations=readings).runs, Declared())[1]


def rows_of(examples, readings):
    count = len(readings)
    standard = examples.observation_space.standardise(readings.reshape(count, -1))
    return Rows(standard, np.zeros((count, 0)), np.r_[np.inf, np.ones(count - 1)], np.arange(count))


def four(states, rng):
    return rng.normal(np.outer(states, [1, -1, 2, 1]), [0.4, 0.4, 0.8, 0.4])


def covered(posterior, truth):
    low, high = posterior.credible_box(0.9).values[:, 0].T
    return (low <= truth) & (truth <= high)


def spoiled(fault, readings, channel):
    readings, rng = readings.copy(), np.random.default_rng(3)
    spell = readings[SPELL, channel]
    readings[SPELL, channel] = {"frozen": spell[0], "noisy": rng.normal(spell, 2), "shifted": spell + 2}[fault]
    return readings


def gappy(readings, share, rng):
    return np.where(rng.random(readings.shape) < share, np.nan, readings)


def resting(states):
    return np.where(np.arange(len(states)) % 2000 > 500, 0.23, states)


def swinging(count, pace):
    return np.sin(pace * np.arange(count) / 15) + 0.5 * np.sin(pace * np.arange(count) / 6.3)


HEALTHY = {
    "a new place": (TRAINING, STATES + 30, four),
    "a faster walk": (TRAINING, 10 * STATES, lambda x, rng: rng.normal(x, 0.2)),
    "faster swings": (swinging(1500, 1), swinging(4000, 4), lambda x, rng: rng.normal(x, 0.02)),
    "a curved sensor in a new place": (
        TRAINING,
        STATES + 6,
        lambda x, rng: rng.normal(np.c_[x, x, x, 2 * np.tanh(x / 2)], 0.2),
    ),
    "rounded readings at rest": (TRAINING, resting(STATES), lambda x, rng: rng.normal(5 * x, 0.1).round()),
    "higher counts": (TRAINING, STATES + 1.5, lambda x, rng: rng.poisson(np.exp(np.add.outer(x, [-3, 1, 4])))),
    "a held sensor": (TRAINING, STATES, lambda x, rng: rng.normal(x, 0.3)[np.arange(len(x)) // 10 * 10]),
    "a long stay at full scale": (TRAINING, STATES + 3, lambda x, rng: rng.normal(x, 0.2).clip(max=1.2)),
    "noise that is the signal": (TRAINING, STATES, lambda x, rng: rng.normal(0, np.exp(x / 2))),
    "missing cells": (TRAINING, STATES, lambda x, rng: gappy(four(x, rng), 0.3, rng)),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_readings_pass_untouched(case):
    (training, states, sensor), rng = HEALTHY[case], np.random.default_rng(2)
    examples = examples_of(training, sensor(training, rng))
    screen, rows = Screen.fit(examples), rows_of(examples, sensor(states, rng))
    assert screen.run(screen.start(), rows)[0].rows is rows


def test_readings_that_are_the_state_are_never_doubted():
    assert Screen.fit(examples_of(TRAINING, 3 * TRAINING + 1)) is None


@pytest.fixture(scope="module")
def bad_day():
    """A screen, and rows with every fault and some gaps."""
    rng = np.random.default_rng(4)
    examples, readings = examples_of(TRAINING, four(TRAINING, rng)), four(STATES[:1000], rng)
    parts = [spoiled(fault, readings, k) for k, fault in enumerate(("frozen", "noisy", "shifted"))]
    return Screen.fit(examples), rows_of(examples, gappy(np.concatenate(parts), 0.03, rng))


def test_each_fault_is_named_while_it_lasts(bad_day):
    screen, rows = bad_day
    seen = screen.run(screen.start(), rows)[0]
    for channel, named in enumerate(seen.diagnostics()["suspect_channel"].reshape(3, -1)):
        assert (named[LATE] == channel).mean() > 0.9
        assert (named[: SPELL.start] == -1).all() and (named[AFTER] == -1).all()
    added = 2**2 / (TRAINING.var() + 0.4**2)
    assert np.median(seen.rows.extra_noise[1000:][LATE, 1]) == pytest.approx(added, rel=0.3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sets(st.integers(1, 2999), max_size=6))
def test_the_verdicts_do_not_depend_on_how_rows_are_cut(bad_day, cuts):
    screen, rows = bad_day
    whole, state = screen.run(screen.start(), rows)[0].rows, screen.start()
    for part in np.split(np.arange(len(rows)), sorted(cuts)):
        seen, state = screen.run(state, rows[part])
        np.testing.assert_array_equal(seen.rows.observations, whole.observations[part])
        np.testing.assert_array_equal(
            0 if seen.rows.extra_noise is None else seen.rows.extra_noise, whole.extra_noise[part]
        )


@pytest.fixture(scope="module", params=["residual", "gaussian"])
def model(request):
    return kb.KernelBayesFilter(rule=request.param, rng=0).fit(*wander(1500, 0, noise=0.4))


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_a_frozen_reading_is_as_good_as_none(model, method):
    frozen = spoiled("frozen", wander(800, 5, noise=0.4)[1][:, None], 0)
    missing = frozen.copy()
    missing[SPELL] = np.nan
    found, expected = (
        getattr(model, method)(readings).isel(time=slice(300, None, 10)) for readings in (frozen, missing)
    )
    np.testing.assert_allclose([found.mean(), found.std()], [expected.mean(), expected.std()], atol=0.02)


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_boxes_hold_through_grown_noise_and_narrow_after_it(model, method):
    states, readings = wander(1000, 5, noise=0.4)
    posterior = getattr(model, method)(spoiled("noisy", readings[:, None], 0))
    during, after = posterior.isel(time=LATE), posterior.isel(time=slice(900, None))
    assert covered(during, states[LATE]).mean() > 0.8 and not during.diagnostics()["lost"].any()
    assert during.std().median() > 1.7 * after.std().median()


def test_paths_leave_a_frozen_reading(model):
    frozen = spoiled("frozen", wander(720, 5, noise=0.4)[1][:, None], 0)
    assert model.sample_paths(frozen, 30, rng=0)[LATE].std() > 0.7


def test_a_tracker_saved_during_a_fault_carries_on_and_the_result_keeps_its_suspects(model, tmp_path):
    readings = spoiled("noisy", wander(720, 5, noise=0.4)[1][:, None], 0)[:520]
    tracker = model.start()
    tracker.extend(readings[:500])
    tracker.save(tmp_path / "tracker.nc")
    kb.load(tmp_path / "tracker.nc").extend(readings[500:]).save(tmp_path / "result.nc")
    resumed, whole = kb.load(tmp_path / "result.nc"), model.filter(readings).isel(time=slice(500, None))
    xr.testing.assert_allclose(resumed.mean(), whole.mean())
    assert (resumed.diagnostics()["suspect_channel"] == 0).all()


def test_a_shifted_channel_does_not_drag_the_estimate():
    rng, states = np.random.default_rng(6), STATES[:720]
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(TRAINING, four(TRAINING, rng))
    means = model.filter(spoiled("shifted", four(states, rng), 0)).mean()
    assert rmse(means[LATE], states[LATE]) < 0.25  # three channels alone allow 0.23; the shift would add 0.5


def test_extra_noise_gives_the_likelihood_of_the_summed_variance():
    examples = examples_of(*wander(1500, 0, noise=0.4))
    bank, scale = SensorBank.fit(examples), examples.observation_space.scale[0]
    states, reading = np.linspace(-2, 2, 9), np.array([[0.5]])
    responses = bank.respond(examples.space.standardise(states[:, None]).T.astype(np.float32))
    logs = bank.log_likelihood(
        responses, examples.observation_space.standardise(reading), 9, np.array([[4 / scale**2]])
    )
    np.testing.assert_allclose(logs[0] - np.log(scale), stats.norm.logpdf(0.5, states, np.hypot(2, 0.4)), atol=0.1)


def test_a_noisy_reading_is_not_whitened():
    rows = Rows(np.ones((2, 2)), np.zeros((2, 0)), np.ones(2), np.arange(2), np.array([[0.0, 0], [3, 0]]))
    white = whiten(rows, np.array([0.5, 0.5]))
    np.testing.assert_array_equal(white.observations[1], [1, np.nan, np.nan, 0.5])
    np.testing.assert_array_equal(white.extra_noise[1], [3, 0, 0, 0])


def test_only_a_control_far_beyond_training_is_flagged_and_widens_the_forecast():
    states, readings = wander(600, 7)
    controls = np.c_[np.random.default_rng(7).uniform(-1, 1, 600), np.zeros(600)]
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(states, readings, controls)
    near, far, unmoved = (
        model.forecast(readings[:30], 3, controls[:30], np.array([plan, [0, 0], [0, 0]]))
        for plan in ([2, 0], [20, 0], [0, 1])
    )
    assert not near.diagnostics()["outside_training"].any()
    for strange in (far, unmoved):
        assert strange.diagnostics()["outside_training"].all() and (strange.std() > 1.5 * near.std()).all()


def test_a_given_transition_knows_its_controls():
    states, readings = wander(300, 7)
    transition = kb.GaussianModel(lambda x, u: 0.95 * x + u, 0.09)
    model = kb.KernelBayesFilter(transition=transition, rule="gaussian", rng=0).fit(states, readings, np.zeros(300))
    ahead = model.forecast(readings[:30], 1, np.zeros(30), [0.3])
    assert not ahead.diagnostics()["outside_training"].any() and ahead.std().item() < 0.45


def test_a_long_stay_at_the_fringe_is_flagged():
    rng = np.random.default_rng(8)
    model = kb.KernelBayesFilter(rule="analogue", rng=0).fit(TRAINING, rng.normal(np.tanh(TRAINING / 2), 0.1))
    states = np.r_[STATES[:300], np.full(200, 6)]
    flags = model.filter(rng.normal(np.tanh(states / 2), 0.1)).diagnostics()["outside_training"]
    assert not flags[:300].any() and flags[400:].mean() > 0.8


def test_ten_rows_claim_little():
    states, readings = wander(150, 9, noise=0.5)
    models = [kb.KernelBayesFilter(rng=0).fit(*wander(10, seed, noise=0.5)) for seed in range(6)]
    assert np.mean([covered(model.filter(readings), states) for model in models]) > 0.85


def test_whole_numbers_are_counts_only_where_that_scores_better():
    rng = np.random.default_rng(10)
    rounded = rng.normal(60 + 15 * TRAINING, 8).round().clip(0)  # as noisy as a count, on average
    bursts = rng.poisson(rng.gamma(2, 20 * np.exp(TRAINING / 2)))
    bank = SensorBank.fit(examples_of(TRAINING, np.c_[rounded, bursts, rng.poisson(np.exp(TRAINING))]))
    assert [part.channels.tolist() for part in bank.parts if isinstance(part, ReadingSensor)] == [[0]]


def test_rows_are_scored_at_their_own_states_in_little_memory():
    readings = TRAINING[:600, None] + np.random.default_rng(11).normal(size=(600, 40))
    examples = examples_of(TRAINING[:600], readings)
    bank, points, rows = SensorBank.fit(examples), examples.states.T, examples.rows.observations
    alone = [bank.log_likelihood(bank.respond(points[:, [k]]), rows[[k]], 1).item() for k in (0, 333, 599)]
    tracemalloc.start()
    paired, (_, peak) = bank.paired_log_likelihood(points, rows), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert paired[[0, 333, 599]] == pytest.approx(alone, abs=0.05)
    assert peak < 20e6  # every row at every state would take 115 MB
