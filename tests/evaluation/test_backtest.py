import json

import numpy as np
import pandas as pd
import pytest

import kbfilter as kb
from kbfilter.cli import main


@pytest.fixture(scope="module")
def quarterly():
    rng = np.random.default_rng(0)
    values = np.tile([4.0, -1, 0, -3], 30) + rng.normal(0, 0.5, 120).cumsum()
    series = pd.Series(values, pd.date_range("1990", periods=120, freq="QS", name="time"), name="sales")
    return kb.KernelBayesFilter(rng=0).fit(observations=series[:100]), series


def test_a_backtest_scores_the_forecasts_that_a_user_would_have_made(quarterly):
    model, series = quarterly
    report = model.evaluate(observations=series, steps=6, start="2015")
    values, ends = series.to_numpy(), range(100, 115)
    truth = np.array([values[end : end + 6] for end in ends])
    futures = [model.forecast(series[:end], 6) for end in ends]
    forecasts = {
        "kbfilter": [future.mean()[:, 0] for future in futures],
        "naive": [[values[end - 1]] * 6 for end in ends],
        "seasonal naive": [np.resize(values[end - 4 : end], 6) for end in ends],
    }
    assert list(report["time"].values) == list(series.index[99:114].values)
    for name, found in forecasts.items():
        errors, scores = np.array(found) - truth, report["horizon_scores"].sel(estimator=name)
        np.testing.assert_allclose(scores.sel(metric="rmse"), np.sqrt((errors**2).mean(0)), rtol=1e-5)
        np.testing.assert_allclose(
            scores.sel(metric="mase"), abs(errors).mean(0) / series[:100].diff(4).abs().mean(), 1e-5
        )
    draws = np.array([future.sample(4000, rng=0)[..., 0] for future in futures])
    crps = abs(draws - truth[..., None]).mean() - abs(draws[..., ::2] - draws[..., 1::2]).mean() / 2
    assert report["crps"] == pytest.approx(crps, rel=0.02)
    low, high = np.array([future.credible_interval(0.9)[:, 0] for future in futures]).transpose(2, 0, 1)
    assert report["coverage"] == pytest.approx(((low < truth) & (truth < high)).mean(), abs=0.03)
    assert len(kb.plots.backtest(report).lines) == 3


def test_the_naive_intervals_hold_on_a_walk_with_gaps():
    rng = np.random.default_rng(1)
    runs = [np.where(rng.random((400, 1)) < 0.2, np.nan, rng.normal(size=(400, 1)).cumsum(0)) for _ in range(3)]
    scores = (
        kb.KernelBayesFilter(rng=0)
        .fit(observations=runs[0])
        .evaluate(observations=runs[1:], steps=2, start=100)["scores"]
    )
    np.testing.assert_allclose(scores.sel(metric="coverage"), 0.9, atol=0.06)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"steps": 200}, "fewer steps"),
        ({"steps": 0}, "steps"),
        ({"start": "soon"}, "start"),
        ({"smooth": True}, "smooth"),
    ],
)
def test_an_impossible_backtest_says_why(quarterly, arguments, message):
    with pytest.raises(kb.InputError, match=message):
        quarterly[0].evaluate(observations=quarterly[1], **arguments)


def test_the_command_line_backtests_a_series(quarterly, tmp_path, capsys):
    table, model, page = (str(tmp_path / name) for name in ("sales.csv", "model.nc", "report.html"))
    quarterly[1].to_csv(table)
    main(["fit", table, "-o", model, "--series", "--observe", "sales", "--season", "4"])
    capsys.readouterr()
    main(["evaluate", model, table, "--steps", "2", "--start", "2017-01-01", "--json", "--report", page])
    scores = json.loads(capsys.readouterr().out)
    assert 0.3 < scores["rmse"] < scores["baselines"]["seasonal naive"]["rmse"] < scores["baselines"]["naive"]["rmse"]
    assert (scores["origins"], list(scores["horizons"])) == (11, ["1", "2"])
    assert "<img" in (tmp_path / "report.html").read_text()


def test_mase_shows_that_a_series_became_harder_after_the_start():
    rng = np.random.default_rng(0)
    series = np.cumsum(np.r_[rng.normal(size=100), 10 * rng.normal(size=100)])
    report = kb.KernelBayesFilter(rng=0).fit(observations=series[:100]).evaluate(observations=series, start=100)
    assert report["scores"].sel(estimator="naive", metric="mase") == pytest.approx(10, rel=0.2)
