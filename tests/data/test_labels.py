"""Labels and codes are used as given, or refused by name."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from references import wander

import kbfilter as kb
from kbfilter.data.batches import read_batch
from kbfilter.data.training import Declared, read_training

STATES, READINGS = wander(300, 0)
EVERY_TENTH = np.arange(300) % 10 == 0


def training(declared=None, **roles):
    return read_training(
        read_batch(**{"states": STATES, "observations": READINGS, **roles}).runs, declared or Declared()
    )


@pytest.mark.parametrize("code", [-99, 0])
def test_a_missing_code_holds_in_every_role(code):
    coded = np.where(EVERY_TENTH, code, STATES + 50)
    _, examples, _ = training(Declared(missing=[code]), states=coded, observations=coded, controls=coded)
    for values in (examples.states, examples.rows.observations, examples.rows.controls):
        np.testing.assert_array_equal(np.isnan(values[:, 0]), EVERY_TENTH)


def test_a_code_that_may_be_a_true_value_must_name_its_columns():
    with pytest.raises(kb.InputError, match="true value of u0"):
        training(Declared(missing=0), controls=1.0 * EVERY_TENTH)
    assert np.isfinite(training(Declared(missing={"y0": 0}), controls=1.0 * EVERY_TENTH)[1].rows.controls).all()


@pytest.mark.parametrize("hold", [lambda array: array, lambda array: array.to_dataset(name="pose")])
def test_several_dimensions_are_matched_by_label(hold):
    values = np.random.default_rng(0).normal(size=(300, 2, 3))
    array = xr.DataArray(values, {"side": ["l", "r"], "axis": list("xyz")}, ("TIME", "side", "axis"))
    columns = training(observations=hold(array))[0].observations.columns
    shuffled = hold(array.transpose("axis", "TIME", "side").sel(axis=list("zxy")))
    np.testing.assert_array_equal(columns.read(read_batch(observations=shuffled).runs[0]), values.reshape(300, 6))


def test_columns_that_are_numbered_are_matched_by_number():
    frame = pd.DataFrame(np.c_[READINGS, STATES])
    columns = training(observations=frame)[0].observations.columns
    np.testing.assert_array_equal(columns.read(read_batch(observations=frame[[1, 0]]).runs[0]), frame)


def test_a_column_of_dates_is_the_time_under_any_name():
    frame = pd.DataFrame({"Day": pd.date_range("2026-01-01", periods=300), "y": READINGS})
    assert training(observations=frame)[0].clock.seasons[0] == 7
    with pytest.raises(kb.InputError, match="row 1 has Day"):
        training(observations=frame[::-1].reset_index(drop=True))


def test_future_controls_must_be_for_the_forecasts_own_dates():
    days = pd.bdate_range("2026-01-05", periods=300, tz="Asia/Tokyo")
    states, drive = pd.Series(STATES, days), pd.Series(STATES[::-1], days)
    tracker = kb.KernelBayesFilter("residual", rng=0).fit(states, READINGS, drive).start()
    tracker.extend(states[:20], drive[:20])
    expected = tracker.forecast(6, drive[20:26].to_numpy()).mean()
    for plan in (drive[20:26], drive[20:26].tz_convert("UTC"), drive[20:26].reset_index(drop=True)):
        xr.testing.assert_equal(tracker.forecast(6, plan).mean(), expected)
    for plan in (drive[19:25], drive[21:27], drive[20:32:2], drive[20:26][::-1], drive[20:26].tz_localize(None)):
        with pytest.raises(kb.InputError, match="from 2026-02-02"):
            tracker.forecast(6, plan)


def test_a_rare_regime_is_kept_and_glitches_are_not():
    states = np.resize(STATES, 3000)
    states[[*range(500, 504), *range(2000, 2004)]] += 300
    states[[100, 101, 900]] += 300
    assert training(states=states, observations=states)[2].set_aside == {
        "rows with a wild state": 3,
        "wild readings": 3,
    }


@pytest.mark.parametrize("size", [40, 4000])
def test_far_readings_are_kept_where_a_class_or_a_control_marks_them(size):
    rng, is_marked = np.random.default_rng(0), np.isin(np.arange(2000), [200, 700, 1100, 1500])
    readings, steady = rng.normal(size * is_marked), np.resize(STATES, 2000)
    by_class = training(Declared(discrete=[0]), states=1 * is_marked, observations=readings)
    by_control = training(states=steady, observations=readings, controls=np.roll(is_marked, -1))
    assert by_class[2].set_aside == by_control[2].set_aside == {}
    assert training(states=steady, observations=readings)[2].set_aside == {"wild readings": 4}


def test_a_surge_that_the_sensor_saw_is_kept_and_a_missing_code_in_every_column_is_not():
    states = np.resize(STATES, 2000) + 30 * np.isin(np.arange(2000), [200, 1300])
    readings = np.random.default_rng(0).normal(states, 0.1)
    states[[500, 900]] = readings[[500, 900]] = -999
    assert training(states=states, observations=readings)[2].set_aside == {
        "rows with a wild state": 2,
        "wild readings": 2,
    }


def test_controls_can_be_angles():
    _, examples, _ = training(Declared(periodic_controls={1: 360}), controls=np.c_[STATES, np.resize([1, 361], 300)])
    assert list(examples.control_angles) == [False, True] and np.ptp(examples.rows.controls[:, 1]) < 1e-9
