"""netCDF files from other programs, and results that other programs have edited."""

import datetime

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from references import wander

import kbfilter as kb


def table_of(tmp_path, variables, coords=None):
    dataset = xr.Dataset(variables, coords)
    encoding = {name: {"_FillValue": None} for name in dataset.variables}
    dataset.to_netcdf(tmp_path / "table.nc", engine="h5netcdf", encoding=encoding)
    return kb.read_table(tmp_path / "table.nc")


@pytest.mark.parametrize(
    ("values", "attrs", "expected"),
    [
        (np.array([1, 9.969209968386869e36, 3]), {}, [1, np.nan, 3]),
        (np.int16([10, -32767, 30]), {"scale_factor": 0.5}, [5, np.nan, 15]),
        (np.uint8([1, 255, 3]), {}, [1, 255, 3]),
        (np.float32([1, -5, 3]), {"valid_min": 0}, [1, np.nan, 3]),
        (np.int16([10, 99, 30]), {"scale_factor": 0.5, "valid_range": np.int16([0, 60])}, [5, np.nan, 15]),
        (np.int16([10, 99, 30]), {"scale_factor": 0.5, "valid_max": 20.0}, [5, np.nan, 15]),
    ],
)
def test_fill_values_and_valid_ranges(tmp_path, values, attrs, expected):
    np.testing.assert_array_equal(table_of(tmp_path, {"y": ("time", values, attrs)})["y"], expected)


@pytest.mark.parametrize(("dim", "name"), [("TIME", "TIME"), ("t", "t"), ("obs", "JULD"), ("obs", "time")])
def test_time_is_found_under_any_name_and_in_any_place(tmp_path, dim, name):
    stamps = (dim, [0, 1, 3], {"units": "days since 2026-01-01"})
    table = table_of(tmp_path, {"y": (("depth", dim), [[1, 2, 3], [4, 5, 6]]), name: stamps}, {"depth": [5, 9]})
    assert list(table["time"].dt.day) == [1, 2, 4] and list(table["y_9"]) == [4, 5, 6]


@pytest.mark.parametrize("calendar", ["noleap", "360_day"])
def test_a_models_calendar_keeps_its_even_steps(tmp_path, calendar):
    stamps = ("time", [57, 58, 59, 60], {"units": "days since 2024-01-01", "calendar": calendar})
    assert list(table_of(tmp_path, {"y": ("time", np.ones(4))}, {"time": stamps})["time"].diff()[1:]) == [1, 1, 1]


@pytest.fixture(scope="module")
def model():
    states, readings = wander(300, 0)
    attrs = {"units": "m", "standard_name": "depth", "valid_range": [-50.0, 50.0]}
    places = xr.DataArray(np.c_[states + 9, 3 * states[::-1]], {"axis": ["a", "b"]}, ("time", "axis"), attrs=attrs)
    return kb.KernelBayesFilter("residual", rng=0).fit(places, readings)


def test_attributes_go_only_where_they_are_true(model):
    summary = model.filter([0.0, 1.0]).summary()
    assert summary["state_sd"].attrs == {"units": "m"}
    assert summary["state_mean"].attrs == {"units": "m", "standard_name": "depth"}


@pytest.mark.parametrize("name", ["result.nc", "result.zarr"])
@pytest.mark.parametrize(
    ("start", "zone"),
    [
        ("2026-10-25", dateutil.tz.gettz("Europe/Rome")),
        ("2026-10-25", dateutil.tz.tzoffset(None, -12600)),
        ("2026-10-25", datetime.timezone(datetime.timedelta(hours=1), "MEZ")),
        ("1400-01-01", None),
        ("2500-01-01", None),
    ],
)
def test_any_date_that_saves_also_loads(model, tmp_path, name, start, zone):
    times = pd.date_range(start, periods=5, freq="h", tz=zone, unit="s")
    model.filter(pd.Series(0.0, times)).save(tmp_path / name)
    assert [t.isoformat() for t in kb.load(tmp_path / name).time.to_index()] == [t.isoformat() for t in times]


@pytest.mark.parametrize(
    ("edit", "states", "steps"),
    [
        (lambda data: data.sel(state=["b", "a"]), ["b", "a"], [0, 1, 2]),
        (lambda data: data.sel(state_other=["b", "a"]).transpose(), ["a", "b"], [0, 1, 2]),
        (lambda data: data.sel(state=["b"], time=[2, 0]), ["b"], [2, 0]),
        (lambda data: data.isel(time=1), ["a", "b"], [1]),
    ],
)
def test_an_edited_result_loads_by_label(model, tmp_path, edit, states, steps):
    posterior = model.filter([0.0, 1.0, 2.0])
    edit(posterior.to_dataset()).to_netcdf(tmp_path / "edited.nc", engine="h5netcdf")
    loaded, expected = kb.load(tmp_path / "edited.nc"), posterior.marginal(*states).isel(time=steps)
    xr.testing.assert_allclose(loaded.mean(), expected.mean(), atol=0.02)
    xr.testing.assert_allclose(loaded.covariance(), expected.covariance(), rtol=0.05, atol=0.01)


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data.sel(state_other=["a"]),
        lambda data: data.assign_coords(state=["p", "q"]),
        lambda data: data.isel(atom=slice(5)),
    ],
)
def test_an_edit_that_breaks_the_density_is_refused(model, tmp_path, edit):
    edit(model.filter([0.0, 1.0]).to_dataset()).to_netcdf(tmp_path / "edited.nc", engine="h5netcdf")
    with pytest.raises(kb.InputError, match="damaged"):
        kb.load(tmp_path / "edited.nc")


def test_a_result_keeps_its_kernel(tmp_path):
    kernel = kb.LaplaceKernel([0.3, 7.0])
    kb.recover(kb.Embedding(np.random.default_rng(0).normal(size=(30, 2)), kernel=kernel)).save(tmp_path / "result.nc")
    loaded = kb.load(tmp_path / "result.nc").embedding(0).kernel
    assert type(loaded) is kb.LaplaceKernel and loaded.bandwidth == pytest.approx([0.3, 7])


@pytest.mark.parametrize(("unit", "step"), [("s", "1s"), ("sec", "1s"), ("min", "1min"), ("hr", "1h"), ("d", "24h")])
def test_abbreviated_units_of_time(tmp_path, unit, step):
    table = table_of(tmp_path, {"y": ("t", [1, 2])}, {"t": ("t", [0, 1], {"units": f"{unit} since 2026-01-01"})})
    assert list(table["time"]) == list(pd.date_range("2026-01-01", periods=2, freq=step))


@pytest.mark.parametrize(("units", "values"), [("mm since midnight", [0, 1, 4]), ("days since rain", [3, 0, 1])])
def test_a_reading_since_something_is_no_time(tmp_path, units, values):
    table = table_of(tmp_path, {"wet": ("time", values, {"units": units})})
    assert table.to_dict("list") == {"time": [0, 1, 2], "wet": values}


@pytest.mark.parametrize("attrs", [{"units": "days since 2000-01-01", "calendar": "360_day"}, {"units": "seconds"}])
def test_numeric_times_keep_their_units_and_calendar(model, tmp_path, attrs):
    stamps = ("time", [58.0, 59.0, 60.0], attrs)
    readings = xr.DataArray(np.ones(3), {"time": stamps}, name="y0")
    posterior = model.filter(readings)
    posterior.save(tmp_path / "result.nc")
    from_file = model.filter(table_of(tmp_path, {"y0": readings}))
    for result in (posterior, posterior.isel(time=[1]), kb.load(tmp_path / "result.nc"), from_file):
        assert result.mean()["time"].attrs == attrs and 59 in result.mean()["time"]
    assert model.forecast(readings, 2).mean()["time"].attrs == attrs
    assert model.filter([0.0]).mean()["time"].attrs == {}
