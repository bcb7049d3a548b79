"""A plain series across a change of the clocks, and past rows that only mark an event."""

import numpy as np
import pandas as pd
import pytest

import kbfilter as kb


def learn(series):
    return kb.KernelBayesFilter(rng=0).fit(observations=series)


def means(posterior):
    return posterior.mean().to_numpy()[:, 0]


def office(times, hours):
    signal = 10 + 8.0 * ((hours >= 8) & (hours < 18))
    return pd.Series(np.random.default_rng(0).normal(signal, 0.3), times), signal


def with_events(series, *stamps):
    return pd.concat([series, pd.Series(np.nan, pd.DatetimeIndex(stamps, tz=series.index.tz))]).sort_index()


@pytest.mark.parametrize("first", ["2023-03-18", "2023-03-22", "2023-10-21", "2023-10-25"])
def test_a_day_follows_the_local_clock_whether_it_changes_in_training_or_later(first):
    times = pd.date_range(first, periods=24 * 10, freq="h", tz="Europe/Berlin")
    series, signal = office(times, times.hour)
    future = learn(series[:168]).forecast(series[:168].tz_convert("UTC"), 72)
    assert abs(means(future) - signal[168:]).max() < 0.7


def test_a_day_that_ignored_summer_time_in_training_goes_on_doing_so():
    times = pd.date_range("2023-03-22", periods=24 * 10, freq="h", tz="Europe/Berlin")
    series, signal = office(times, times.tz_convert("UTC").hour)
    assert abs(means(learn(series[:168]).forecast(series[:168], 72)) - signal[168:]).max() < 0.7


@pytest.fixture(scope="module")
def logged():
    """The clocks go forward on the seventh day."""
    times = pd.date_range("2023-03-20", periods=24 * 8, freq="h", tz="Europe/Berlin")
    series, _ = office(times, times.hour)
    return learn(series[:120]), series


@pytest.mark.parametrize("window", [None, 7200])
def test_a_live_run_follows_the_clocks_as_a_batch_does(logged, window, tmp_path):
    model, series = logged
    tracker = model.start(window=window)
    tracker.extend(series[:143])
    live = [tracker.step(value, time=time).mean().item() for time, value in series[143:150].items()]
    tracker.save(tmp_path / "tracker.nc")
    live += list(means(kb.load(tmp_path / "tracker.nc").extend(series[150:])))
    np.testing.assert_allclose(live, means(model.filter(series))[143:], rtol=1e-6)


EVENTS = ["2023-03-19 23:23", "2023-03-21 12:20", "2023-03-21 12:55", "2023-03-24 23:10", "2023-03-24 23:55"]


def test_events_change_no_fit_forecast_or_backtest(logged):
    model, series = logged
    past, marked = series[:120], with_events(series[:120], *EVENTS)
    expected, found = model.forecast(past, 12), learn(marked).forecast(marked, 12)
    assert found.time.to_index().equals(series.index[120:132])
    np.testing.assert_allclose(means(found), means(expected), rtol=1e-5)
    reports = [model.evaluate(observations=own, steps=3, start="2023-03-24 12:00") for own in (past, marked)]
    np.testing.assert_allclose(reports[0]["scores"], reports[1]["scores"], rtol=1e-4)


def test_an_event_gets_the_result_of_the_step_before_it(logged):
    model, series = logged
    marked = with_events(series[:60], *EVENTS[1:3])
    for call in (model.filter, model.smooth):
        expected = pd.Series(means(call(series[:60])), series.index[:60]).reindex(marked.index, method="ffill")
        np.testing.assert_allclose(means(call(marked)), expected, atol=1e-3)
    tracker = model.start()
    tracker.extend(marked[:35])
    live = [tracker.step(value, time=time).mean().item() for time, value in marked[35:42].items()]
    np.testing.assert_allclose(live, means(model.filter(marked))[35:42], rtol=1e-6)


def test_an_empty_row_on_the_grid_is_still_a_step(logged):
    model, series = logged
    past = series[:106].mask(np.arange(106) >= 100)  # from 04:00 to 09:00
    assert means(model.filter(past))[-1] == pytest.approx(18, abs=0.7)
    assert model.forecast(past, 1).time.to_index()[0] == series.index[106]


@pytest.mark.parametrize("frequency, event", [("MS", "2022-12-20"), ("B", "2020-02-22")])
def test_an_event_does_not_shift_a_calendar(frequency, event):
    times = pd.date_range("2020", periods=38 + 2 * (frequency == "B"), freq=frequency)
    marked = with_events(pd.Series(np.random.default_rng(0).normal(size=len(times) - 2), times[:-2]), event)
    assert list(learn(marked).forecast(marked, 2).time.to_index()) == list(times[-2:])


def test_an_event_does_not_move_a_nonlinear_series():
    values = [0.3]
    for _ in range(199):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    series = pd.Series(values, pd.date_range("2024", periods=200, freq="h"))
    past = series[:-2] + np.random.default_rng(0).normal(0, 0.002, 198)
    marked = with_events(past, past.index[-1] + pd.Timedelta("41min"))
    np.testing.assert_allclose(means(learn(past).forecast(marked, 2)), values[-2:], atol=0.04)
