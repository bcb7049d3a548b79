"""Times as loggers write them. Each file is spelled from known dates, which must come back."""

import numpy as np
import pandas as pd
import pytest

import kbfilter as kb

HOURS = pd.date_range("2027-12-31 19:30", periods=9, freq="90min")
DAYS = pd.date_range("2027-12-27", periods=9)
MONTHS = pd.date_range("2027-08-01", periods=9, freq="MS")


@pytest.fixture
def read(tmp_path):
    def read(header, cells, **options):
        (tmp_path / "log.csv").write_text(f"{header},y\n" + "".join(f"{cell},1.5\n" for cell in cells))
        return kb.read_table(tmp_path / "log.csv", **options)

    return read


def times_of(table):
    return list(table.select_dtypes(["datetime", "datetimetz", "timedelta"]).iloc[:, 0])


@pytest.mark.parametrize(
    ("header", "layout", "dates"),
    [
        ("#YY,MM,DD,hh,mm", "%Y,%m,%d,%H,%M", HOURS),
        ("Day,Month,Year,Hour,Min,Sec", "%d,%b,%y,%H,%M,%S", HOURS),
        ("year,DOY,hhmm", "%Y,%j,%H%M", HOURS),
        ("year,month,day,time", "%Y,%m,%d,%H:%M", HOURS),
        ("YEAR,MO,DY,min", "%Y,%m,%d,3", DAYS),
        ("year,month", "%Y,%B", MONTHS),
        ("dteday,hr", "%F,%H", HOURS[1::2]),
        ("DAY,MST", "%m/%d/%Y,%H:%M", HOURS),
        ("day,sunrise,local", "%F,07:%d,%I:%M %p", HOURS),
        ("day,sunrise", "%F,07:%d", DAYS),
        ("date,time", "%Y%m%d,%H%M", HOURS),
        ("date,time", "%F,%H%M%S", HOURS),
        ("Date,", "%F,%H:%M", HOURS),
        ("time", "%Y%m", MONTHS),
        ("time", "%Y%m%d", DAYS),
        ("TIMESTAMP_START", "%Y%m%d%H%M", HOURS),
        ("time", "%Y-%m-%dT%H-%M-%S", HOURS),
        ("time", "%Y-%m-%d_%H-%M", HOURS),
        ("time", "%Y%m%d_%H%M%S", HOURS),
        ("time", "%Y%m%d:%H%M", HOURS),
        ("time", "%d/%b/%Y:%H:%M:%S", HOURS),
        ("time", "%d.%m.%Y %Hh%M", HOURS),
        ("time", "%F %T EST", HOURS),
        ("time", "%b-%y", MONTHS),
        ("time", "%YM%m", MONTHS),
        ("time", "%G-W%V", pd.date_range("2026-12-14", periods=6, freq="7D")),
    ],
)
def test_times_in_any_columns_and_spelling(read, header, layout, dates):
    assert times_of(read(header, [f"{date:{layout}}" for date in dates])) == list(dates)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2027-03-01 09:00 UTC+05:30", "2027-03-01 10:00 UTC-3"], ["2027-03-01 03:30Z", "2027-03-01 13:00Z"]),
        (["Mon Mar 01 2027 09:00:00 GMT+0100 (Central European Time)"], ["2027-03-01 08:00Z"]),
        (["Mon Mar  1 09:00:00 UTC 2027"], ["2027-03-01 09:00Z"]),
        (["2027-03-01T09:00:00-05", "2027-03-01T15:00:00Z"], ["2027-03-01 14:00Z", "2027-03-01 15:00Z"]),
        (["20-Feb-69", "20-Feb-99", "20-Feb-00"], ["1969-02-20", "1999-02-20", "2000-02-20"]),
        (["2027-12-31 23:00", "2027-12-31 24:00"], ["2027-12-31 23:00", "2028-01-01"]),
        (["13/3/2027", "13/3/2027 0:0:1.25"], ["2027-03-13", "2027-03-13 00:00:01.25"]),
        (["13.3.2027 12:05 am", "13.3.2027 12:05 p.m."], ["2027-03-13 00:05", "2027-03-13 12:05"]),
        (["2027Q4", "2028-Q1"], ["2027-10-01", "2028-01-01"]),
        (["46388.95833", "46389", "46389.04167"], ["2027-01-01 23:00", "2027-01-02", "2027-01-02 01:00"]),
    ],
)
def test_offsets_pivots_and_ends_of_days(read, cells, expected):
    assert times_of(read("time", cells)) == list(map(pd.Timestamp, expected))


def test_excels_days_are_told_by_their_name_format_or_steps(read):
    serials, days = [46388, 46389, 46390], list(pd.date_range("2027-01-01", periods=3))
    assert times_of(read("Date", serials)) == days
    assert times_of(read("time", serials, date_format="excel")) == days
    assert list(read("time", serials)["time"]) == serials
    for dates in (MONTHS, pd.bdate_range("2027-01-01", periods=20)):  # no counter keeps such steps
        assert times_of(read("time", (dates - days[0]).days + serials[0])) == list(dates)


@pytest.mark.parametrize(
    "numbers",
    [
        range(202_301, 202_321),
        range(180_003, 182_003, 100),
        range(1_801_010_100, 1_801_010_200),
        [1000, 1001, 1002, 1050, 1051],
        np.arange(45_000, 45_001, 0.01).round(2),
    ],
)
def test_counters_stay_numbers(read, numbers):
    assert list(read("time", numbers)["time"]) == list(numbers)


@pytest.mark.parametrize(
    ("layout", "dates"),
    [
        ("%y%m%d", DAYS),
        ("%Y%j", DAYS),
        ("%G%V", pd.date_range("2027-12-06", periods=8, freq="7D")),
        ("%H%M%S", pd.date_range("1900-01-01 09:59:57", periods=8, freq="s")),
    ],
)
def test_figures_that_may_be_dates_are_asked_about(read, layout, dates):
    cells = [f"{date:{layout}}" for date in dates]
    with pytest.raises(kb.InputError, match=f"--date-format {layout} or --date-format numbers"):
        read("time", cells)
    assert times_of(read("time", cells, date_format=layout)) == list(dates)
    assert list(read("time", cells, date_format="numbers")["time"]) == list(map(int, cells))


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%d/%m/%Y %H:%M"])
@pytest.mark.parametrize(("header", "between"), [("time", " "), ("date,time", ",")])
def test_a_given_format_takes_any_time_of_day(read, layout, header, between):
    table = read(header, [f"01/02/2027{between}{hour}:00" for hour in (23, 24)], date_format=layout)
    assert list(table["time"]) == [pd.Timestamp("2027-02-01 23:00"), pd.Timestamp("2027-02-02")]


def test_a_clock_alone_runs_past_midnight(read):
    assert times_of(read("local", ["23:58", "23:59", "00:00", *(f"00:{k:02}" for k in range(2, 12))]))[:4] == [
        pd.Timedelta(minutes=minutes) for minutes in (1438, 1439, 1440, 1442)
    ]
    assert times_of(read("hour,min", ["23,59", "0,0", "0,1"]))[-1] == pd.Timedelta(minutes=1441)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("pace", ["5:31", "5:12", "5:40", "5:33"]),
        ("Y,M,D", ["1,2,3", "2,2,4"]),
        ("h,m", ["1,20", "2,30"]),
        ("date,time", [f"2027-03-13,{seconds}" for seconds in (0, 10, 20, 120)]),
    ],
)
def test_readings_that_only_resemble_times_are_left_alone(read, header, cells):
    assert read(header, cells).select_dtypes(["datetime", "timedelta"]).empty


def test_a_clock_without_its_colon_or_zeros(read):
    table = read("date,time", [f"2027-03-13,{figures}" for figures in (930, 945, 1000, 1015)])
    assert times_of(table) == list(pd.date_range("2027-03-13 09:30", periods=4, freq="15min"))


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("time", ["2027-03-13", "14/03/2027", "2027-03-15"], "line 3, column time"),
        ("time", ["2027-03-13 10:00", "2027-03-13 10:61"], "line 3, column time"),
        ("time", ["2027-03-13 10:00", "2027-03-13 24:30"], "line 3, column time"),
        ("time", ["2027-03-13 10:00Z", "2027-03-13 11:00"], "line 3.*no offset"),
        ("time", ["2027-10-31 02:30 CEST", "2027-10-31 02:30 CET"], "--zone"),
        ("time", ["Jan 15", "Jan 16", "Jan 17"], "--date-format"),
        ("time", [*range(202_701, 202_714), *range(202_801, 202_813)], "line 14, column time"),
        ("year,month,day", [f"2027,2,{day}" for day in range(1, 30)], "line 30, column year.*make no date"),
    ],
)
def test_a_cell_that_breaks_the_format_is_named(read, header, cells, message):
    with pytest.raises(kb.InputError, match=message):
        read(header, cells)


AUTUMN = pd.date_range("2027-10-30 23:00Z", periods=12, freq="20min").tz_convert("Europe/Berlin")


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, 3), slice(5), slice(7, None), slice(None, None, -1)])
def test_a_zone_tells_the_two_passes_of_the_autumn_hour_apart(read, rows):
    assert times_of(read("time", AUTUMN[rows].tz_localize(None), zone="Europe/Berlin")) == list(AUTUMN[rows])


def test_each_run_has_its_own_autumn(read):
    cells = [f"{label},{time:%F %T}" for time in AUTUMN for label in "ab"]
    assert times_of(read("sequence,time", cells, zone="Europe/Berlin")) == list(AUTUMN.repeat(2))


def test_zones_and_formats_that_cannot_be(read):
    with pytest.raises(kb.InputError, match="date format %Q"):
        read("date", [20270328], date_format="%Q")
    with pytest.raises(kb.InputError, match=r"line 2.*skipped"):
        read("time", ["2027-03-28 02:30"], zone="Europe/Berlin")
    with pytest.raises(kb.InputError, match="no time zone 'Mars'"):
        read("time", ["2027-03-28 02:30"], zone="Mars")
    assert times_of(read("time", ["2027-03-28 02:30"], zone="+01:00")) == [pd.Timestamp("2027-03-28 01:30Z")]
