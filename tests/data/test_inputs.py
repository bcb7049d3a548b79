"""Data as people have it. Each case has one right answer."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from references import coverage, rmse, wander

import kbfilter as kb

STATES, READINGS = wander(800, 0)
NEW_STATES, NEW_READINGS = wander(200, 1)


def fit(*data, **settings):
    return kb.KernelBayesFilter(**{"rng": 0, **settings}).fit(*data)


def timed(values, times):
    return pd.Series(values, pd.Index(times, name="time"))


@pytest.fixture(scope="module")
def model():
    return fit(STATES, READINGS)


@pytest.fixture(scope="module")
def ten_hertz():
    return fit(timed(STATES, np.arange(800) / 10), READINGS)


def means(model, readings, *controls):
    return model.filter(readings, *controls).mean().to_numpy()


def test_missing_rows_anywhere_only_predict(model):
    readings = NEW_READINGS.copy()
    readings[[0, 1, 50, 51, 52, -1]] = np.nan
    summary = model.filter(readings).summary()
    np.testing.assert_array_equal(summary["observed_channels"], np.isfinite(readings))
    assert summary["state_sd"][0] == pytest.approx(STATES.std(), rel=0.05)
    assert (summary["state_sd"][49:53].diff("time") > 0).all()


def test_sensors_that_take_turns():
    def turns(readings):
        return np.where(np.arange(len(readings))[:, None] % 2 == [0, 1], np.c_[readings + 50, -3 * readings], np.nan)

    assert rmse(means(fit(STATES, turns(READINGS)), turns(NEW_READINGS)), NEW_STATES) < 0.26


def test_every_kind_of_missing_is_nan(model):
    expected = means(model, [0.5, np.nan, 0.2])
    masked = np.ma.array([0.5, 1e20, 0.2], mask=[0, 1, 0])
    for readings in (masked, [0.5, None, 0.2], pd.Series([0.5, pd.NA, 0.2], dtype="Float64"), [[0.5], [pd.NA], [0.2]]):
        np.testing.assert_array_equal(means(model, readings), expected)
    with pytest.raises(kb.InputError, match="row 1, column y0"):
        model.filter([0.5, np.inf])


def test_no_transition_spans_a_dropout_or_two_runs():
    ramp = np.array([0, 1, 2, np.nan, np.nan, 50, 51, 52, 53, 54, 55, 56])
    model = fit(ramp, np.nan_to_num(ramp), rule="residual")
    assert model.usage_.transitions == 8
    assert model.start([[2.0]]).extend([np.nan, np.nan]).mean()[1].item() == pytest.approx(3, abs=0.05)
    runs = np.split(STATES[:58], [50, 57])
    model = fit(runs, runs)
    assert model.usage_.transitions == 55
    assert [len(posterior) for posterior in model.filter(runs)] == [50, 7, 1]


def test_gaps_count_and_a_very_long_one_returns_to_the_prior(ten_hertz):
    gapped = means(ten_hertz, timed([1, 1, 1, np.nan], [0, 0.1, 0.2, 1.0]))
    np.testing.assert_allclose(gapped[-1], means(ten_hertz, [1, 1, 1] + [np.nan] * 8)[-1], atol=1e-6)
    np.testing.assert_allclose(means(ten_hertz, timed([2, 0.5], [0, 1e8]))[1], means(ten_hertz, [0.5])[0], atol=1e-6)


def test_jitter_is_one_step_and_other_rates_are_parts_of_steps(ten_hertz):
    jittered = np.cumsum(np.r_[np.full(10, 0.1), 0.137, 0.098, np.full(8, 0.1)])
    np.testing.assert_array_equal(
        means(ten_hertz, timed(NEW_READINGS[:20], jittered)), means(ten_hertz, NEW_READINGS[:20])
    )
    sparse = np.where(np.arange(191) % 10, np.nan, NEW_READINGS[:191])
    np.testing.assert_allclose(
        means(ten_hertz, timed(NEW_READINGS[::10], np.arange(20.0))), means(ten_hertz, sparse)[::10], atol=1e-5
    )
    whole = ten_hertz.filter(timed(np.full(60, np.nan), np.arange(60) * 0.1), prior=1.0).mean()[:, 0]
    for times in (np.arange(20) * 0.02, np.arange(20) * 0.14, np.random.default_rng(0).uniform(0.06, 0.3, 20).cumsum()):
        unseen = ten_hertz.filter(timed(np.full(20, np.nan), times), prior=1.0)
        np.testing.assert_allclose(unseen.mean()[:, 0], np.interp(times - times[0], whole.time, whole), atol=0.05)


def test_uneven_steps_are_learned():
    rng = np.random.default_rng(0)
    gaps, states = rng.uniform(0.1, 4, 3000), [0.0]
    for gap in gaps[1:]:
        states.append(states[-1] * np.exp(-gap / 5) + rng.normal(0, np.sqrt(1 - np.exp(-gap / 2.5))))
    model = fit(timed(states, gaps.cumsum()), rng.normal(states, 0.05))
    for gap in (0.3, 3.0, 12.0):
        after = model.filter(timed([1.0, np.nan], [0, gap])).isel(time=1)
        assert after.mean().item() == pytest.approx(np.exp(-gap / 5), abs=0.12)
        assert after.std().item() == pytest.approx(np.sqrt(1 - np.exp(-gap / 2.5)), rel=0.2)


def test_repeated_and_falling_times_are_refused_and_runs_are_grouped(model):
    for times in ([0, 1, 1], [0, 2, 1]):
        with pytest.raises(kb.InputError, match="row 2"):
            model.filter(timed([0, 0, 0], times))
    table = pd.DataFrame({"sequence": list("abab"), "time": [0, 0, 1, 1], "y": [1.0, -1.0, 1.2, -1.2]})
    first, second = model.filter(table)
    np.testing.assert_array_equal(first.mean(), means(model, [1.0, 1.2]))
    assert second.mean()["sequence"] == "b"


def test_a_control_pulse_lands_on_its_own_row():
    from scipy.signal import lfilter

    pulses = (np.arange(800) % 100 == 30) * 1.0
    states = STATES / 5 + lfilter([10], [1, -0.95], pulses)
    model = fit(states, np.random.default_rng(0).normal(states, 1), pulses)
    readings, pulse = np.r_[0, 0, np.full(6, np.nan)], np.eye(8)[4]
    for posterior in (
        model.filter(readings, pulse),
        model.smooth(readings, pulse),
        model.forecast(readings[:2], 6, pulse[:2], pulse[2:]),
    ):
        jumps = posterior.mean()[:, 0].diff("time")
        assert jumps.idxmax() == 4 and jumps.max() == pytest.approx(10, abs=0.5)
    assert model.filter(readings, np.full(8, np.nan)).std()[-1] > 3 * model.filter(readings, 0 * pulse).std()[-1]
    for call in (
        lambda: model.filter(readings),
        lambda: model.forecast(readings, 2, pulse),
        lambda: model.start().step(0.0),
    ):
        with pytest.raises(kb.InputError, match="controls"):
            call()


def test_zoned_dates_count_real_time_and_come_back(tmp_path):
    hours = pd.date_range("2026-03-01", periods=800, freq="h", tz="Europe/Paris")
    model = fit(pd.Series(STATES, hours), READINGS)
    assert model.usage_.transitions == 799
    across = hours[660:700]
    posterior = model.filter(pd.Series(NEW_READINGS[:40], across))
    np.testing.assert_array_equal(posterior.mean(), means(model, NEW_READINGS[:40]))
    posterior.save(tmp_path / "result.nc")
    tracker = model.start()
    tracker.step(0.0, time=across[0])
    tracker.save(tmp_path / "tracker.nc")
    for times in (
        posterior.mean().indexes["time"],
        kb.load(tmp_path / "result.nc").mean().indexes["time"],
        kb.load(tmp_path / "tracker.nc").forecast(39).mean().indexes["time"],
    ):
        assert times.equals(across[-len(times) :].as_unit(times.unit)) and str(times.tz) == "Europe/Paris"


def test_a_live_gap_equals_a_batch_gap(ten_hertz):
    times, tracker = [0, 0.1, 0.5, 0.6], ten_hertz.start()
    live = [tracker.step(y, time=time).mean().item() for y, time in zip(NEW_READINGS, times, strict=False)]
    np.testing.assert_allclose(live, means(ten_hertz, timed(NEW_READINGS[:4], times))[:, 0], atol=1e-6)
    with pytest.raises(kb.InputError, match="must increase"):
        tracker.step(0.0, time=0.6)
    assert tracker.step(0.0, time=0.7).time == 0.7


@pytest.mark.parametrize("holder", [dict, pd.Series, lambda row: pd.DataFrame([row])])
def test_a_live_row_keeps_its_own_time(ten_hertz, holder):
    times, tracker = [0, 0.1, 0.5, 0.6], ten_hertz.start()
    live = [tracker.step(holder({"time": t, "y": y})).mean().item() for y, t in zip(NEW_READINGS, times, strict=False)]
    np.testing.assert_allclose(live, means(ten_hertz, timed(NEW_READINGS[:4], times))[:, 0], atol=1e-6)


def test_time_is_always_first(model):
    for readings in (
        np.array([1.0, 2.0, 0.0]),
        np.array([[1.0], [2.0], [0.0]]),
        [[1], [2], [0]],
        xr.DataArray([1.0, 2, 0], dims="t"),
    ):
        np.testing.assert_array_equal(means(model, readings), means(model, [1, 2, 0]))
    assert means(model, []).shape == (0, 1)
    with pytest.raises(kb.InputError, match=r"\(time, 1\), got \(1, 3\)"):
        model.filter([[1, 2, 0]])
    wide = fit(STATES, np.c_[READINGS, -READINGS[::-1], READINGS[::-1] ** 2])
    np.testing.assert_allclose(means(wide, [[2, 0, 0], [2, 0, 0], [2, 0, 0]]), 1.9, atol=0.2)
    with pytest.raises(kb.InputError, match="800 of states, 799 of observations"):
        fit(STATES, READINGS[1:])


def test_columns_match_by_name():
    def frame(readings):
        return pd.DataFrame({"near": readings, "far": np.exp(readings / 2)[::-1]})

    model, new = fit(STATES, frame(READINGS)), frame(NEW_READINGS)
    np.testing.assert_array_equal(means(model, new[["far", "near"]].assign(note="ok")), means(model, new))
    np.testing.assert_array_equal(means(model, new.to_xarray()), means(model, new))
    with pytest.raises(kb.InputError, match="lack far"):
        model.filter(new[["near"]])


def test_xarray_tracks_and_attributes_reach_the_output():
    model = fit(xr.DataArray(STATES, dims="time", name="depth", attrs={"units": "m", "site": "pier"}), READINGS)
    fleet = xr.DataArray(NEW_READINGS.reshape(50, 4), {"track": list("abcd")}, ("time", "track"))
    posterior = model.filter(fleet)
    assert posterior.mean().dims == ("track", "time", "state") and posterior.map().attrs == {
        "units": "m",
        "site": "pier",
    }
    np.testing.assert_array_equal(posterior.sel(track="c").mean(), means(model, NEW_READINGS[2::4]))
    assert posterior.log_density(fleet).dims == ("track", "time")


def test_units_only_shift_and_scale(model):
    other = fit(1000 * STATES + 4_864_900, READINGS / 1000 - 77).filter(NEW_READINGS / 1000 - 77)
    np.testing.assert_allclose(
        (other.credible_box() - 4_864_900) / 1000, model.filter(NEW_READINGS).credible_box(), atol=2e-3
    )


def test_turning_the_angles_only_turns_the_result():
    def heading(turn):
        declared = {"periodic": {0: 360}, "periodic_observations": {0: 360}}
        model = fit(*((15 * part + turn + 180) % 360 - 180 for part in (STATES, READINGS)), **declared)
        return means(model, 15 * NEW_READINGS + turn)[:, 0] - turn

    assert abs((heading(180) - heading(0) + 180) % 360 - 180).mean() < 0.3


def test_small_types_equal_float64_and_are_left_alone():
    counts = np.random.default_rng(0).poisson(np.minimum(60 * np.exp(STATES / 3), 190))
    expected = means(fit(STATES.astype(np.float32).astype(float), counts.astype(float)), counts[:50].astype(float))
    small = counts.astype(np.uint8)
    small.flags.writeable = False
    np.testing.assert_array_equal(means(fit(STATES.astype(np.float32), small), small[:50]), expected)
    signed, flagged = (30 * READINGS).astype(np.int8), np.where(STATES > 1, -200.0, READINGS)
    np.testing.assert_array_equal(means(fit(STATES, signed), signed), means(fit(STATES, 1.0 * signed), 1.0 * signed))
    fit(STATES, flagged, missing=-200)
    assert flagged.min() == -200


@pytest.mark.parametrize("rule", ["auto", "iw"])
def test_constant_and_duplicate_columns(rule):
    def widened(readings):
        return np.c_[readings, readings, np.full(len(readings), 3.0)]

    new = widened(NEW_READINGS)
    new[50, 2] = 1000
    posterior = fit(np.c_[STATES, np.full(800, 7.0)], widened(READINGS), rule=rule).filter(new)
    assert rmse(posterior.mean(), np.c_[NEW_STATES, np.full(200, 7.0)]) < 0.27
    assert coverage(posterior.marginal(0), NEW_STATES) > 0.82


def test_a_state_that_never_changes():
    summary = fit(np.full(400, 5.0), wander(400, 0)[1]).smooth(NEW_READINGS[:30]).summary()
    np.testing.assert_allclose(summary["state_box"], 5, atol=1e-3)


def test_sparse_counts_and_a_target_at_rest():
    rng = np.random.default_rng(0)
    states = np.repeat(STATES[:400], 5)
    counts = rng.poisson(0.06 * np.exp(np.outer(states, [1, -1, 0.5, -0.5] * 3)))
    assert (counts == 0).mean() > 0.88
    report = fit(states[:1600], counts[:1600]).evaluate(states[1600:], counts[1600:])
    assert report["rmse"] < 1.05 * report["scores"].sel(estimator="kalman decoder", metric="rmse")
    assert report["coverage"] > 0.75


def test_wild_training_values_are_set_aside(model):
    states, readings = STATES.copy(), READINGS.copy()
    states[[100, 300]], states[500], readings[200] = [1e6, -4e3], np.nan, 1e6
    dirty = fit(states, readings)
    assert dirty.usage_.set_aside == {"rows with no whole state": 1, "rows with a wild state": 2, "wild readings": 1}
    assert (dirty.usage_.rows_used, dirty.usage_.transitions) == (797, 793)
    assert rmse(means(dirty, NEW_READINGS), means(model, NEW_READINGS)) < 0.02


@pytest.mark.slow
def test_five_hundred_channels():
    rng = np.random.default_rng(0)
    gains = rng.normal(0, 0.5, 500)
    train, new = (np.outer(states, gains) + rng.normal(size=(len(states), 500)) for states in (STATES, NEW_STATES))
    new[20, 7] = 1e6
    posterior = fit(STATES, train).filter(new)
    assert rmse(posterior.mean(), NEW_STATES) < 0.12 and coverage(posterior, NEW_STATES) > 0.8


def test_declared_sentinels_are_missing():
    def marked(readings, mark):
        return pd.DataFrame({"rssi": np.where(np.arange(len(readings)) % 3, readings, mark)})

    expected = means(fit(STATES, marked(READINGS, np.nan)), marked(NEW_READINGS, np.nan))
    for missing in ([-200, 100], {"rssi": [100, -200]}):
        np.testing.assert_array_equal(
            means(fit(STATES, marked(READINGS, -200), missing=missing), marked(NEW_READINGS, 100)), expected
        )


def test_ten_rows_give_a_wide_posterior_and_fewer_a_refusal():
    held = [coverage(fit(*wander(10, seed)).filter(NEW_READINGS), NEW_STATES) for seed in range(2, 10)]
    assert np.mean(held) > 0.7
    with pytest.raises(kb.InputError, match="at least 8 rows"):
        fit(STATES[:5], READINGS[:5])


def test_the_last_track_is_checked_before_any_work(model, monkeypatch):
    monkeypatch.setattr(kb.Tracker, "advance", lambda *_: pytest.fail("filtering began"))
    with pytest.raises(kb.InputError, match="sequence 999"):
        model.filter([np.zeros(5)] * 999 + [np.zeros((5, 2))])
