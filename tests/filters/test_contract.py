"""What holds for every rule and transition, on a problem with a control, an angle, a bound and missing cells."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kbfilter as kb

DECLARED = {"periodic": {"heading": 360}, "bounds": {"depth": (0, None)}, "periodic_observations": {"compass": 360}}


def drift(states, control):
    return np.column_stack([states[:, 0] + 20 * control[0], 0.4 + 0.8 * states[:, 1]])


def move(states, control, rng):
    moved = drift(states, control) + rng.normal(0, [8, 0.5], states.shape)
    return np.column_stack([moved[:, 0] % 360, abs(moved[:, 1])])


def sense(states, rng):
    return rng.normal(states, [25, 0.5])


def log_likelihood(states, reading):
    gaps = (reading - states + [180, 0]) % [360, 1e9] - [180, 0]
    gaps[:, 1] = reading[1] - states[:, 1]
    return -0.5 * np.nansum((gaps / [25, 0.5]) ** 2, axis=1)


def simulate(steps, seed):
    rng, states = np.random.default_rng(seed), [np.array([[0.0, 2.0]])]
    controls = rng.normal(0.5, 1, (steps, 1))
    for control in controls:
        states.append(move(states[-1], control, rng))
    path = np.concatenate(states[1:])
    readings = np.where(rng.random(path.shape) < 0.15, np.nan, sense(path, rng))
    return (
        pd.DataFrame(path, columns=["heading", "depth"]),
        pd.DataFrame(readings, columns=["compass", "gauge"]),
        controls,
    )


KNOWN_MOTION, SIMULATED_MOTION = kb.GaussianModel(drift, [64, 0.25]), kb.Simulator(move)
VARIANTS = {
    "auto": {},
    "memory": {"rule": "residual", "memory": [1.0], "power": 0.8},
    "analogue": {"rule": "analogue"},
    "decoder": {"rule": "decoder"},
    "kbr": {"rule": "kbr"},
    "iw": {"rule": "iw"},
    "kalman": {"rule": "kalman"},
    "simulated motion": {"transition": SIMULATED_MOTION},
    "known motion and sensor": {"transition": KNOWN_MOTION, "sensor": kb.GaussianModel(lambda x: x, [625, 0.25])},
    "likelihood": {"sensor": kb.Likelihood(log_likelihood)},
    "kernel Monte Carlo": {"rule": "iw", "transition": SIMULATED_MOTION, "atoms": 300},
}
STATES, READINGS, CONTROLS = simulate(150, 1)


@pytest.fixture(scope="module", params=VARIANTS)
def model(request):
    return kb.KernelBayesFilter(**VARIANTS[request.param], **DECLARED, rng=0).fit(*simulate(600, 0))


def heading_error(posterior):
    return np.sqrt(np.mean(((posterior.mean()[:, 0].to_numpy() - STATES["heading"] + 180) % 360 - 180) ** 2))


def test_it_tracks_within_the_state_space(model):
    posterior = model.filter(READINGS, CONTROLS)
    summary = posterior.summary()
    assert heading_error(posterior) < 24
    assert 0.78 < model.evaluate(STATES, READINGS, CONTROLS)["coverage"] < 0.995
    assert np.isfinite(summary[["state_mean", "state_cov", "state_map", "state_box"]].to_dataarray()).all()
    assert summary["state_box"].sel(state="depth").min() >= 0
    assert (
        0 <= summary["state_map"].sel(state="heading").min() <= summary["state_map"].sel(state="heading").max() <= 360
    )


def test_later_rows_never_change_earlier_ones(model):
    whole, start = model.filter(READINGS, CONTROLS), model.filter(READINGS[:60], CONTROLS[:60])
    xr.testing.assert_allclose(whole.mean()[:60], start.mean(), atol=1e-3)


def test_stepwise_equals_batch_across_saving(model, tmp_path):
    tracker, means = model.start(), []
    for t in range(20):
        if t == 10:
            tracker.save(tmp_path / "tracker.nc")
            tracker = kb.load(tmp_path / "tracker.nc", transition=model.transition, sensor=model.sensor)
        means.append(tracker.step(READINGS.iloc[t], CONTROLS[t]).mean())
    xr.testing.assert_allclose(xr.concat(means, "time"), model.filter(READINGS[:20], CONTROLS[:20]).mean(), atol=1e-2)


def test_a_gap_equals_missing_rows(model):
    readings, controls = READINGS[:30].copy(), CONTROLS[:30].copy()
    readings.iloc[10:17] = controls[10:17] = np.nan
    kept = np.r_[:10, 17:30]
    xr.testing.assert_allclose(
        model.filter(readings.iloc[kept], controls[kept]).mean(),
        model.filter(readings, controls).mean()[kept],
        atol=1e-3,
    )


def test_smoothing_helps_and_ends_where_filtering_does(model):
    filtered, smoothed = model.filter(READINGS, CONTROLS), model.smooth(READINGS, CONTROLS)
    assert heading_error(smoothed) < heading_error(filtered)
    xr.testing.assert_allclose(smoothed.isel(time=-1).covariance(), filtered.isel(time=-1).covariance(), rtol=1e-4)
    assert model.sample_paths(READINGS[:15], 5, CONTROLS[:15], rng=0).sel(state="depth").min() >= 0
    assert np.isfinite(model.most_probable_path(READINGS[:15], CONTROLS[:15])).all()


def test_a_forecast_follows_the_planned_controls(model):
    now = model.filter(READINGS, CONTROLS).mean()[-1, 0]
    future = model.forecast(READINGS, 3, CONTROLS, np.ones((3, 1)))
    assert abs((future.mean()[-1, 0] - now - 60 + 180) % 360 - 180) < 25


def test_a_prior_sets_row_zero(model):
    prior = np.random.default_rng(0).normal([90, 2], [5, 0.2], (500, 2))
    np.testing.assert_allclose(model.start(prior).step(None, [0.0]).mean()[0], [90, 2], rtol=0.15)


def test_nothing_observed_and_no_rows(model):
    blind = model.filter(np.full((20, 2), np.nan), CONTROLS[:20]).summary()
    assert np.isfinite(blind["state_cov"]).all() and not blind["observed_channels"].any()
    assert model.filter(READINGS[:0], CONTROLS[:0]).summary()["state_box"].shape == (0, 2, 2)


def test_a_wild_reading_is_flagged_and_ignored(model):
    wild, blank = READINGS[:30].copy(), READINGS[:30].copy()
    wild.iloc[20], blank.iloc[20] = [np.nan, 1e6], np.nan
    posterior = model.filter(wild, CONTROLS[:30])
    assert posterior.diagnostics()["outlier"][20]
    assert abs(posterior.mean() - model.filter(blank, CONTROLS[:30]).mean())[20, 1] < 0.3


def test_a_tracker_resumes_in_another_process(growth, tmp_path):
    model, test = growth
    tracker = model.start()
    tracker.extend(test.observations[:50], test.controls[:50])
    tracker.save(tmp_path / "tracker.nc")
    test.table()[50:].to_pickle(tmp_path / "rest.pkl")
    script = (
        "import kbfilter as kb, pandas as pd; rest = pd.read_pickle('rest.pkl'); "
        "kb.load('tracker.nc').extend(rest[['y_sensor0']].values, rest[['u_drive0']].values).save('rest.nc')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model.filter(test.observations, test.controls).save(tmp_path / "whole.nc")  # saving rounds the last digits
    xr.testing.assert_equal(kb.load(tmp_path / "rest.nc").map(), kb.load(tmp_path / "whole.nc").map()[50:])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rule": "best"}, "must be one of"),
        ({"rule": "kalman", "transition": SIMULATED_MOTION}, "cannot take a transition"),
        ({"rule": "kbr", "sensor": kb.Likelihood(log_likelihood)}, "cannot draw"),
        ({"rule": "gaussian", "kernel": kb.LaplaceKernel()}, "needs one of the rules"),
        ({"kernel": kb.LaplaceKernel(), "transition": SIMULATED_MOTION}, "takes no transition"),
        ({"transition": move}, "must be a Simulator"),
        ({"transition": SIMULATED_MOTION, "memory": [1]}, "sees only the state"),
        ({"power": 2}, "at most 1"),
    ],
)
def test_impossible_combinations_are_refused_at_once(settings, reason):
    with pytest.raises(kb.InputError, match=reason):
        kb.KernelBayesFilter(**settings)
