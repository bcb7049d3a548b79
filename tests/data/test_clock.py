"""Calendars and jitter. pandas' own date ranges give the right answers."""

import datetime

import dateutil.tz
import numpy as np
import pandas as pd
import pytest

import kbfilter as kb
from kbfilter.data.clock import Clock, Moment
from kbfilter.data.sequences import Run, Table
from kbfilter.data.training import Declared, read_training


def dates(freq, start="2015-01-01", **options):
    return pd.DatetimeIndex(list(pd.date_range(start, periods=130, freq=freq, **options)))


def run_of(times):
    return Run({}, pd.Index(times, name="time"))


CALENDARS = {
    "days": (dates("D"), (7, 365.25)),
    "zoned days": (dates("D", "2015-07-01", tz="Europe/Oslo"), (7, 365.25)),
    "weekdays": (dates("B"), (5, 260.89)),
    "six-day weeks": (dates(pd.offsets.CustomBusinessDay(weekmask="1111110")), (6, 313.07)),
    "Sunday to Thursday": (dates(pd.offsets.CustomBusinessDay(weekmask="1111001")), (5, 260.89)),
    "three days a week": (dates(pd.offsets.CustomBusinessDay(weekmask="1010100")), (3, 156.54)),
    "office hours": (dates("bh"), (8, 40)),
    "hours": (dates("h"), (24, 168)),
    "weeks": (dates("W"), (52.18,)),
    "four weeks": (dates("28D"), (13.04,)),
    "thirty days": (dates("30D"), (12.18,)),
    "half months": (dates("SMS"), (24,)),
    "mid-months": (dates("MS") + pd.Timedelta(days=14, hours=12), (12,)),
    "month ends": (dates("ME"), (12,)),
    "last working days": (dates("BME"), (12,)),
    "third Fridays": (dates("WOM-3FRI"), (12,)),
    "quarter ends": (dates("QE"), (4,)),
    "years": (dates("YS", "1900"), ()),
    "periods": (pd.period_range("2015-01", periods=130, freq="M"), (12,)),
    "numbers": (pd.Index(np.arange(130) / 2), ()),
}


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("dropped", [[], [40, 41, 108]])
def test_a_calendar_is_learned_from_the_whole_series(name, dropped):
    times, seasons = CALENDARS[name]
    known = times[:110].delete(dropped)
    clock = Clock.fit([run_of(known)], is_series=True)
    assert clock.seasons == pytest.approx(seasons, abs=0.011)
    np.testing.assert_array_equal(clock.ticks(run_of(known)).shown, np.delete(np.arange(110), dropped))
    assert list(clock.following(known[-1:], None, 20)) == list(times[110:])


def test_a_hidden_state_moves_overnight():
    office = run_of(dates("bh"))
    assert Clock.fit([office]).ticks(office).shown[8] == 24


def test_one_saturday_is_a_step_and_many_are_refused():
    days = dates("B").union(pd.DatetimeIndex(["2015-02-07"]))
    clock = Clock.fit([run_of(days)])
    assert clock.seasons[0] == 5 and len(clock.ticks(run_of(days)).elapsed) == 131
    with pytest.raises(kb.InputError, match="row 2 falls on Saturday"):
        clock.ticks(run_of(dates("D")))


def test_a_run_may_keep_another_day_of_the_month():
    clock = Clock.fit([run_of(dates("MS"))])
    assert list(clock.following(dates("ME")[:4], None, 5)) == list(dates("ME")[4:9])


@pytest.mark.parametrize("delay", [0.3, 0.5, 0.7, 0.95])
def test_one_late_stamp_is_jitter_in_training_in_a_batch_and_live(delay):
    times = pd.Index(np.arange(12) + delay * (np.arange(12) == 5), name="time")
    clock = Clock.fit([run_of(times)])
    assert clock.step == 1 and not clock.uneven
    live = [len(clock.ticks_after(times[:row], run_of(times[[row]]), 1).elapsed) for row in range(1, 12)]
    assert live == list(np.diff(clock.ticks(run_of(times)).shown)) and sum(live) == 11 + (delay > 0.75)


@pytest.mark.parametrize("times", [[0, 1, 1.3, 2, 3], [0, 0.5, 1], [0, 1.5, 3]])
def test_extra_rows_and_other_rates_are_not_jitter(times):
    with pytest.raises(kb.InputError, match="even steps"):
        Clock("numbers", 1.0).ticks(run_of(times))


@pytest.mark.parametrize(
    "zone",
    [dateutil.tz.gettz("Asia/Tokyo"), dateutil.tz.tzlocal(), datetime.timezone(-datetime.timedelta(hours=3), "EST")],
)
def test_a_trackers_last_labels_keep_any_zone(zone):
    times = dates("h", tz=zone)[:3]
    assert [label.isoformat() for label in Moment.of(times).times()] == [label.isoformat() for label in times]


def test_the_pauses_between_bursts_take_no_room():
    rows = np.arange(4000)
    table = Table(np.random.default_rng(0).normal(size=(4000, 1)))
    times = pd.Index(rows // 10 * 1000 + rows % 10 + (rows % 10 > 6), name="time")
    _, examples, usage = read_training([Run({"states": table, "observations": table}, times)], Declared())
    assert len(examples.states) == 4400 and usage.transitions == 400 * 8
