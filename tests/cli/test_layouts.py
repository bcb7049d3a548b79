"""The options that say how a table is laid out, and what the model remembers of them."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
from references import rmse, wander

from kbfilter.cli import main

STATES, READINGS = wander(60, 0)
CLEAN = pd.DataFrame({"x_level": STATES, "y_gauge": READINGS}).round(3)
AUTUMN = pd.date_range("2027-10-30 20:00Z", periods=60, freq="15min").tz_convert("Europe/Berlin")
FIT = "fit log.csv -o model.nc --rule residual --atoms 32 --memory --power 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, table=None, status=0):
        if table is not None:
            table.to_csv("log.csv", index=False)
        monkeypatch.setattr(sys, "stdin", io.StringIO((tmp_path / "log.csv").read_text()))
        assert main(command.split()) == status
        return capsys.readouterr()

    return run


def result(output):
    return pd.read_csv(io.StringIO(output.out))


def test_a_model_remembers_the_clock_the_zone_and_the_missing_words(run):
    table = CLEAN.assign(day=AUTUMN.strftime("%F"), MEZ=AUTUMN.strftime("%H:%M")).astype(object)
    table.loc[3, "y_gauge"] = "MM"
    assert "--zone" in run(f"{FIT} --missing MM", table, status=2).err
    run(f"{FIT} --missing MM --zone Europe/Berlin")
    for source in ("log.csv", "-"):
        filtered = result(run(f"filter model.nc {source}", table[:26]))
        assert list(filtered["time"]) == [time.isoformat() for time in AUTUMN[:26]]
        assert list(filtered["observed_channels"][2:5]) == [1, 0, 1]


def test_parts_of_a_time_give_its_order_and_may_have_a_role(run):
    hours = pd.date_range("2027-03-01", periods=60, freq="h")
    table = CLEAN.assign(year=hours.year, month=hours.month, day=hours.day, hour=hours.hour)
    assert "sort the rows" in run(FIT, table[::-1], status=2).err
    assert "controls: hour" in run(f"{FIT} --control hour --time year,month,day,hour", table).out
    assert result(run("filter model.nc log.csv"))["time"].iloc[-1] == "2027-03-03T11:00:00"


def test_a_column_that_looks_like_times_is_mentioned(run):
    for seconds, sign in ((np.r_[:30, 50:80], "has gaps"), (-np.arange(60), "newest row")):
        assert sign in run(FIT, CLEAN.assign(timestamp=seconds), status=2).err
    assert not run(f"{FIT} --time=").err and not run("filter model.nc log.csv").err
    assert "note" in run(FIT, CLEAN.assign(timestamp=np.arange(60))).err
    assert "--time ticks" in run("filter model.nc log.csv", CLEAN.assign(ticks=np.r_[:30, 50:80])).err
    assert not run("filter model.nc log.csv", CLEAN.assign(row=np.arange(60), heat=READINGS[::-1])).err


def test_a_model_that_counted_numbers_goes_on_counting(run):
    assert "--date-format excel" in run(FIT, CLEAN.assign(time=46_000 + np.arange(60))).err
    later = CLEAN[:5].assign(time=np.arange(202_301, 202_306))
    assert list(result(run("filter model.nc log.csv", later))["time"]) == list(later["time"])


def test_tags_and_values_give_what_the_wide_table_does(run):
    wide = CLEAN.assign(time=np.arange(60) * 10)
    run(FIT, wide)
    expected = result(run("filter model.nc log.csv"))
    alarms = pd.DataFrame({"time": [13, 47], "tag": "alarm", "value": "HIGH"})
    long = pd.concat([wide.melt("time", var_name="tag"), alarms])
    run(f"{FIT} --long tag,value", long)
    pd.testing.assert_frame_equal(result(run("filter model.nc log.csv")), expected)
    pd.testing.assert_frame_equal(result(run("filter model.nc log.csv", wide)), expected)
    long.loc[long["tag"] == "x_level", "time"] += 1  # each tag on a clock of its own
    run(f"{FIT} --long tag,value", long)
    filtered = result(run("filter model.nc log.csv"))
    assert rmse(filtered["mean_x_level"], STATES) < 1.1 * rmse(expected["mean_x_level"], STATES)
