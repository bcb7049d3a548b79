"""Readable scores, calibration on a new day, cross-validation, and the same on the command line."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from references import coverage, rmse, wander

import kbfilter as kb
from kbfilter.cli import main


def day(rows, seed, step=0.3):
    """Two states in very different units, each with a sensor of its own."""
    (near, a), (far, b) = wander(rows, seed, step=step), wander(rows, seed + 100, step=step)
    return pd.DataFrame({"x_near": near, "x_far": 1000 * far}), pd.DataFrame({"y_a": a, "y_b": b})


def fitted():
    return kb.KernelBayesFilter("gaussian", rng=0).fit(*day(800, 0))


def test_scores_are_by_state_and_name_the_channel_behind_the_worst_stretch():
    model, (states, readings) = fitted(), day(400, 1)
    report, posterior = model.evaluate(states, readings), model.filter(readings)
    scores = report["state_scores"].to_pandas()
    errors = [rmse(posterior.mean()[:, [j]], states.iloc[:, j]) for j in (0, 1)]
    np.testing.assert_allclose(scores["rmse"], errors, rtol=1e-4)
    assert scores["coverage"].between(0.84, 0.96).all() and scores["spread"].between(0.85, 1.2).all()
    assert model.score(states, readings) == pytest.approx(posterior.log_density(states).mean())
    readings.loc[200:219, "y_b"] += 2
    worst = model.evaluate(states, readings).isel(stretch=0)
    assert abs(worst["stretch_start"] - 200) <= 5
    assert worst["stretch_surprise"].sel(channel="y_b") > 4 > 2 > worst["stretch_surprise"].sel(channel="y_a")


@pytest.mark.parametrize("delay", [0, 0.1])
def test_a_sparse_truth_is_scored_only_beside_its_own_times(delay):
    model = fitted()
    states, readings = (table.rename_axis("time") for table in day(400, 1))
    sparse = states[::20].set_axis(states.index[::20] + delay)
    report = model.evaluate(sparse, readings)
    rows = np.arange(20 if delay else 0, 400, 20)  # nothing is known before the first truth
    assert list(report["row"]) == list(rows)
    whole = model.evaluate(states, readings)
    np.testing.assert_allclose(report["row_nll"].mean(), whole["row_nll"][rows].mean(), atol=0.05)


def test_calibrating_on_a_harder_day_mends_the_error_bars():
    def drifting(seed):
        states, readings = day(600, seed)
        return states, readings + np.c_[wander(600, seed + 7, 0.9, 0.2)[0], wander(600, seed + 8, 0.9, 0.2)[0]]

    model, (states, readings) = fitted(), drifting(2)
    assert coverage(model.filter(readings), states) < 0.6
    assert model.calibrate(*drifting(1)) is model
    assert 0.83 < coverage(model.filter(readings), states) < 0.97


def test_each_fold_is_scored_by_a_model_that_never_saw_it():
    states, readings = day(300, 0)
    model = kb.KernelBayesFilter("gaussian", rng=0)
    by_time = model.cross_validate(states, readings, folds=2)
    by_run = model.cross_validate([states[:150], states[150:]], [readings[:150], readings[150:]], folds=2)
    alone = kb.KernelBayesFilter("gaussian", rng=0).fit(states[:150], readings[:150])
    assert (by_time.attrs["by"], by_run.attrs["by"]) == ("time", "run") and "not fitted" in repr(model)
    for report in (by_time, by_run):
        assert report["nll"].sel(fold=1) == pytest.approx(-alone.score(states[150:], readings[150:]))


def modes(labels, codes):
    readings = np.random.default_rng(0).normal(codes, 0.1)
    return pd.DataFrame({"mode": np.array(labels)[codes]}), readings


@pytest.mark.parametrize("labels", [["idle", "run", "fault"], [0, 1, 2]])
def test_rows_of_a_class_that_one_fold_holds_are_counted_and_not_scored(labels):
    codes = np.arange(300) // 10 % 2
    codes[270:285] = 2
    report = kb.KernelBayesFilter("chain", discrete=["mode"], rng=0).cross_validate(*modes(labels, codes), folds=3)
    assert list(report["new_class_rows"]) == [0, 0, 15] and list(report["rows"]) == [100, 100, 85]
    assert (report["nll"] < 0.2).all()
    assert (report["state_scores"].sel(state_metric="accuracy") > 0.95).all()


def test_a_fold_that_holds_only_a_new_class_has_no_scores():
    model = kb.KernelBayesFilter("chain", discrete=["mode"], rng=0)
    codes = np.r_[np.full(100, 2), np.arange(200) // 10 % 2]
    report = model.cross_validate(*modes(["idle", "run", "fault"], codes), folds=3)
    assert list(report["rows"]) == [0, 100, 100] and list(report["nll"].isnull()) == [True, False, False]


def test_a_fold_whose_training_rows_are_of_one_class_has_no_scores():
    model = kb.KernelBayesFilter("chain", discrete=["mode"], rng=0)
    codes = np.r_[np.zeros(200, int), np.arange(100) // 10 % 2]
    report = model.cross_validate(*modes(["fine", "fault"], codes), folds=3)
    assert list(report["rows"]) == [100, 100, 0] and list(report["nll"].isnull()) == [False, False, True]
    with pytest.raises(kb.InputError, match="no fold can be scored"):
        model.cross_validate(*modes(["idle", "run"], np.arange(200) // 100), folds=2)


def test_scikit_learn_can_search_the_settings():
    selection = pytest.importorskip("sklearn.model_selection")
    search = selection.GridSearchCV(kb.KernelBayesFilter("gaussian", rng=0), {"power": [0.1, 1.0]}, cv=2)
    assert search.fit(*day(300, 0)).best_params_ == {"power": 1.0}


def test_one_bad_setting_does_not_end_a_search():
    selection = pytest.importorskip("sklearn.model_selection")
    search = selection.GridSearchCV(kb.KernelBayesFilter("residual", memory=(), atoms=32), {"power": [2, 1]}, cv=2)
    with pytest.warns(Warning, match="power must be above 0|non-finite"):
        assert search.fit(*day(60, 0)).best_params_ == {"power": 1}


def test_a_subclass_clones_fits_and_reopens(tmp_path):
    class Scaled(kb.KernelBayesFilter):
        def __init__(self, gain=1, **settings):
            super().__init__(**settings)
            self.gain = gain

    model = pytest.importorskip("sklearn.base").clone(Scaled(2, rule="residual", memory=(), atoms=32, power=1))
    assert (model.gain, model.atoms) == (2, 32) and not hasattr(model, "usage_")
    model.fit(*day(60, 0)).save(tmp_path / "model.nc")
    assert hasattr(model, "usage_") and kb.load(tmp_path / "model.nc").atoms == 32


def test_the_command_line_takes_tables_on_their_own_clocks(tmp_path, capsys, monkeypatch):
    def run(*arguments):
        assert not main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    states, readings = day(300, 0)
    tables = {"truth": states, "a": readings[["y_a"]], "b": readings[["y_b"]].set_axis(np.arange(300) + 0.2)}
    tables |= {"known": states[["x_near"]][10::50], "at": pd.DataFrame(index=[0, 10, 20.5])}
    for name, table in tables.items():
        table.rename_axis("time").to_csv(f"{name}.csv")
    run("fit", "truth.csv", "a.csv", "b.csv", "--rule", "gaussian", "-o", "model.nc")
    options = "--known", "known.csv", "--at", "at.csv", "--prior", "x_far=50"
    rows = pd.read_csv(io.StringIO(run("smooth", "model.nc", "a.csv", "b.csv", *options)), index_col="time")
    assert list(rows.index) == [0, 10, 20.5] and rows["mean_x_far"].iloc[0] == pytest.approx(50, abs=1)
    assert rows["mean_x_near"].iloc[1] == pytest.approx(states["x_near"][10], abs=1e-3)
    run("calibrate", "model.nc", "truth.csv", "a.csv", "b.csv", "-o", "new.nc")
    scores = json.loads(run("evaluate", "new.nc", "truth.csv", "a.csv", "b.csv", "--json", "--report", "page.html"))
    assert scores["states"]["x_near"]["rmse"] < 0.3 and len(scores["worst_stretches"]) == 5
    assert "x_far" in run("validate", "truth.csv", "a.csv", "b.csv", "--rule", "gaussian", "--folds", 2)
    monkeypatch.setattr("sys.stdin", io.StringIO("time,y_a,y_b\n0,0,\n1,0,\n0.4,,2\n"))
    live = pd.read_csv(io.StringIO(run("filter", "model.nc", "-", "--window", 1)))
    assert list(live["time"]) == [0, 1, 1] and live["mean_x_far"].iloc[2] > 1000
