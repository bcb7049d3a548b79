"""Bad days and real events: each fault is named and weighed, and nothing healthy is taken for one."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from references import rmse, wander
from scipy import stats
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter.data.batches import read_batch
from kbfilter.data.training import Declared, read_training
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.ensemble import suspect_diagnostics
from kbfilter.filters.faults.diagnosis import FaultModel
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
    "a vibration": (TRAINING, np.minimum(np.arange(4000) / 500, 3) * np.sin(np.arange(4000) * 1.3), four),
    "glitches": (TRAINING, STATES, lambda x, rng: rng.normal(x, 0.3) + 50 * (np.arange(len(x)) % 1600 == 1550)),
    "missing cells": (TRAINING, STATES, lambda x, rng: gappy(four(x, rng), 0.3, rng)),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_readings_pass_untouched(case):
    (training, states, sensor), rng = HEALTHY[case], np.random.default_rng(2)
    examples = examples_of(training, sensor(training, rng))
    faults, rows = FaultModel.fit(examples), rows_of(examples, sensor(states, rng))
    believing, _, chances = faults.run(faults.start(), rows)[0]
    np.testing.assert_array_equal(believing.rows.observations, rows.observations)
    assert believing.rows.extra_noise is None
    assert chances is None or np.flatnonzero(chances.any(1)).max() < 30  # until a new pace has been learned


def test_readings_that_are_the_state_are_never_doubted():
    examples = examples_of(TRAINING, 3 * TRAINING + 1)
    faults, rows = FaultModel.fit(examples), rows_of(examples, np.r_[np.ones(100), np.tile([5, -5], 100)])
    assert faults.run(faults.start(), rows)[0].doubting.rows is rows


@pytest.fixture(scope="module")
def bad_day():
    """A model of faults, and rows with every fault and some gaps."""
    rng = np.random.default_rng(4)
    examples, readings = examples_of(TRAINING, four(TRAINING, rng)), four(STATES[:1000], rng)
    parts = [spoiled(fault, readings, k) for k, fault in enumerate(("frozen", "noisy", "shifted"))]
    return FaultModel.fit(examples), rows_of(examples, gappy(np.concatenate(parts), 0.03, rng))


def test_each_fault_is_named_while_it_lasts(bad_day):
    faults, rows = bad_day
    seen = faults.run(faults.start(), rows)[0].doubting
    for channel, named in enumerate(suspect_diagnostics(seen)["suspect_channel"].reshape(3, -1)):
        assert (named[LATE] == channel).mean() > 0.9
        assert (named[: SPELL.start] == -1).all() and (named[AFTER] == -1).all()
    added = 2**2 / (TRAINING.var() + 0.4**2)
    assert np.median(seen.rows.extra_noise[1000:][LATE, 1]) == pytest.approx(added, rel=0.3)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sets(st.integers(1, 2999), max_size=6))
def test_the_verdicts_do_not_depend_on_how_rows_are_cut(bad_day, cuts):
    faults, rows = bad_day
    whole, state = faults.run(faults.start(), rows)[0].doubting.rows, faults.start()
    for part in np.split(np.arange(len(rows)), sorted(cuts)):
        diagnosis, state = faults.run(state, rows[part])
        seen = diagnosis.doubting.rows
        np.testing.assert_array_equal(seen.observations, whole.observations[part])
        np.testing.assert_array_equal(0 if seen.extra_noise is None else seen.extra_noise, whole.extra_noise[part])


@pytest.fixture(scope="module", params=["residual", "gaussian"])
def model(request):
    return kb.KernelBayesFilter(rule=request.param, rng=0).fit(*wander(1500, 0, noise=0.4))


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_a_lone_reading_that_holds_may_be_stuck_or_at_rest(model, method):
    frozen = spoiled("frozen", wander(800, 5, noise=0.4)[1][:, None], 0)
    stuck, at_rest = frozen.copy(), frozen + np.random.default_rng(0).normal(0, 1e-6, frozen.shape)
    stuck[SPELL] = np.nan
    found, *rivals = (
        getattr(model, method)(readings[:700]).isel(time=slice(300, None, 10)) for readings in (frozen, stuck, at_rest)
    )
    for level in (-1.0, 0.0, 1.0):
        np.testing.assert_allclose(found.cdf([level]), sum(rival.cdf([level]) for rival in rivals) / 2, atol=0.03)
    np.testing.assert_allclose(found.map(), rivals[1].map(), atol=0.1)
    assert (found.diagnostics()["suspect_channel"] == 0).all()


@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_boxes_hold_through_grown_noise_and_narrow_after_it(model, method):
    states, readings = wander(1000, 5, noise=0.4)
    posterior = getattr(model, method)(spoiled("noisy", readings[:, None], 0))
    during, after = posterior.isel(time=LATE), posterior.isel(time=slice(900, None))
    assert covered(during, states[LATE]).mean() > 0.8 and not during.diagnostics()["lost"].any()
    assert during.std().median() > 1.7 * after.std().median()


def test_half_of_the_paths_leave_a_reading_that_holds(model):
    frozen = spoiled("frozen", wander(720, 5, noise=0.4)[1][:, None], 0)
    assert (model.sample_paths(frozen, 30, rng=0)[LATE].std("time") > 0.45).mean() == pytest.approx(0.5, abs=0.1)
    assert model.most_probable_path(frozen)[LATE].mean() == pytest.approx(frozen[500, 0], abs=0.2)


@pytest.mark.parametrize("channels", [2, 4])
def test_a_stuck_channel_that_others_contradict_stops_counting(channels, tmp_path):
    rng, states = np.random.default_rng(6), STATES[:800]
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(TRAINING, four(TRAINING, rng)[:, :channels])
    frozen = spoiled("frozen", four(states, rng)[:, :channels], 0)
    missing = frozen.copy()
    missing[SPELL, 0] = np.nan
    for method in (model.filter, model.smooth):
        np.testing.assert_allclose(method(frozen).mean()[LATE], method(missing).mean()[LATE], atol=0.05)
    tracker = model.start()
    parts = [tracker.extend(frozen[:206]).mean(), tracker.step(frozen[206]).mean()]
    tracker.save(tmp_path / "tracker.nc")
    tracker = kb.load(tmp_path / "tracker.nc")
    parts += [tracker.extend(rows).mean() for rows in np.split(frozen[207:], [10, 500, 523])]
    np.testing.assert_allclose(np.concatenate(parts), model.filter(frozen).mean(), atol=1e-9)


def test_a_stuck_channel_gets_no_sound_one_blamed():
    rng = np.random.default_rng(0)
    readings = [rng.normal(np.c_[x, np.sin(x), -x], 0.3) for x in (TRAINING, STATES)]
    examples = examples_of(TRAINING, readings[0])
    readings[1][40:, 0] = readings[1][40, 0]
    faults = FaultModel.fit(examples)
    suspects = faults.run(faults.start(), rows_of(examples, readings[1]))[0].doubting.suspects
    assert suspects[50:, 0].all() and suspects[:, 1:].mean() < 0.02


def test_a_stuck_fix_stops_counting_while_the_odometry_moves():
    rng = np.random.default_rng(0)
    speeds = rng.normal(0, 1, 1800) + np.sin(np.arange(1800) / 30)
    places = np.cumsum(rng.normal(speeds, 0.05))
    fixes = rng.normal(places, 0.5)
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(places[:1500], fixes[:1500], speeds[:1500])
    fixes[1600:] = fixes[1600]
    assert rmse(model.filter(fixes[1500:], speeds[1500:]).mean()[180:], places[1680:]) < 2


@pytest.mark.parametrize("blunder", ["glitch", "typo"])
def test_one_blunder_at_a_known_state_is_no_offset(model, blunder):
    (states, readings), known = wander(300, 5, noise=0.4), np.full(300, np.nan)
    known[20] = states[20] + 4 * (blunder == "typo")
    readings[20] += 4 * (blunder == "glitch")
    told, untold = (model.filter(readings, known_states=own).isel(time=slice(60, None)) for own in (known, None))
    assert covered(told, states[60:]).mean() > 0.85
    assert rmse(told.map(), states[60:]) < 1.1 * rmse(untold.map(), states[60:])
    assert blunder == "typo" or rmse(told.mean(), states[60:]) < 1.1 * rmse(untold.mean(), states[60:])


def test_one_known_state_allows_an_offset_and_two_prove_it(model):
    (states, readings), known = wander(300, 5, noise=0.4), np.full(300, np.nan)
    known[[20, 150]] = states[[20, 150]]
    posterior = model.filter(readings + 2.5, known_states=known)
    assert covered(posterior, states)[40:150].mean() > 0.8
    assert rmse(posterior.mean()[170:], states[170:]) < 0.6


@pytest.mark.parametrize("total", [np.sum, np.nansum])
def test_a_given_likelihood_gets_gaps_only_if_it_can_take_them(total):
    rng, gains = np.random.default_rng(0), np.array([1, -1])
    sensor = kb.Likelihood(lambda states, row: -total((row - states * gains) ** 2, 1) / (2 * 0.4**2))
    model = kb.KernelBayesFilter(sensor=sensor, rng=0).fit(TRAINING[:500], four(TRAINING[:500], rng)[:, :2])
    posterior = model.filter(spoiled("frozen", four(STATES[:300], rng)[:, :2], 0))
    assert posterior.diagnostics()["suspect_channels"][-1] == (total is np.nansum)


def test_a_twin_stands_in_for_a_channel_that_is_missing():
    states, celsius = wander(700, 3)
    both = np.c_[celsius, 1.8 * celsius + 32]
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(states[:600], both[:600])
    for kept in ([1, np.nan], [np.nan, 1]):
        np.testing.assert_allclose(model.filter(both[600:] * kept).mean(), model.filter(both[600:]).mean(), atol=1e-6)


def test_a_channel_that_never_moved_in_training_is_flagged_when_it_does():
    states, readings = wander(400, 3)
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(states, np.c_[readings, np.zeros(400)])
    flags = model.filter(np.c_[readings[:40], np.arange(40) >= 20]).diagnostics()["outside_training"]
    np.testing.assert_array_equal(flags, np.arange(40) >= 20)


@pytest.mark.parametrize("kept", [0.0, 0.9])
def test_readings_faster_than_the_truth_count_as_far_as_their_errors_are_new(kept):
    def logs(seconds, rng):
        times, pushes = np.arange(10 * seconds) / 10, rng.normal(size=(2, 10 * seconds))
        level = lfilter([0.07], [1, -0.995], pushes[0])
        error = lfilter([0.5 * np.sqrt(1 - kept**2)], [1, -kept], pushes[1])
        return pd.DataFrame({"time": times, "x": level})[::10], pd.DataFrame({"time": times, "y": level + error})

    rng = np.random.default_rng(1)
    model = kb.KernelBayesFilter(rule="gaussian", rng=0).fit(*logs(1000, rng))
    truth, sensor = logs(400, rng)
    posterior = model.filter(sensor, at=truth["time"].to_numpy())
    assert posterior.std().mean() == pytest.approx(rmse(posterior.mean(), truth["x"].to_numpy()), rel=0.25)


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
