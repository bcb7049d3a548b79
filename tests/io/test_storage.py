import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from references import wander

import kbfilter as kb
from kbfilter.io import files

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ["depth / m", "=Δ speed"]


@pytest.fixture(scope="module")
def model():
    states, readings = wander(400, 0)
    return kb.KernelBayesFilter(bounds={0: (-9, None)}, rng=3).fit(
        pd.DataFrame(np.c_[states, states[::-1]], columns=NAMES), readings
    )


@pytest.fixture(scope="module")
def posterior(model):
    times = pd.date_range("2026-01-01 00:00:00.000001", periods=30, freq="1500us", unit="us")
    return model.filter(pd.Series(wander(30, 1)[1], times))


def test_a_summary_round_trips_through_plain_xarray(posterior, tmp_path):
    posterior.summary().to_netcdf(tmp_path / "summary.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "summary.nc"), posterior.summary())


@pytest.mark.parametrize("name", ["result.nc", "result.zarr"])
def test_a_result_reopens_whole(posterior, tmp_path, name):
    for _ in range(2):
        posterior.save(tmp_path / name, grid=20)
    plain, loaded = xr.load_dataset(tmp_path / name), kb.load(tmp_path / name)
    assert list(plain["state"].values) == NAMES and json.loads(plain.attrs["settings"])["seed"] == 3
    assert plain["marginal_density"].shape == (30, 2, 20) and plain.attrs["kbfilter_version"] == kb.__version__
    xr.testing.assert_allclose(loaded.summary(0.5), posterior.summary(0.5))
    np.testing.assert_allclose(loaded.embedding(5).mean(), posterior.embedding(5).mean(), atol=0.1)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_step_takes_at_most_8_kb(posterior):
    assert posterior.to_dataset().nbytes / len(posterior) < 8000


def test_a_model_reopens_with_its_settings(model, tmp_path):
    model.save(tmp_path / "model.nc")
    loaded = kb.load(tmp_path / "model.nc")
    assert repr(loaded) == repr(model) and loaded.bounds == {0: [-9, None]}
    xr.testing.assert_identical(loaded.filter([0.1, 0.5]).summary(), model.filter([0.1, 0.5]).summary())


def test_users_text_stays_text_in_a_csv(model, tmp_path):
    model.filter(pd.DataFrame({"sequence": "=1+1", "y": [0.1, 0.2]}))[0].save(tmp_path / "result.csv")
    table = pd.read_csv(tmp_path / "result.csv")
    assert "mean_=Δ speed" in table and not any(name.startswith("=") for name in table)
    assert list(table["sequence"]) == ["'=1+1"] * 2


@pytest.mark.parametrize("name", ["result.nc", "result.zarr"])
def test_later_pieces_keep_finer_times_and_longer_labels(tmp_path, name):
    times = np.array(["2026-01-01", "2026-01-02", "2026-01-02T00:00:00.000001", "2026-01-02"], "M8[us]")
    whole = xr.Dataset(
        {"flag": ("time", [True, False, True, True])}, {"time": times, "sequence": ("time", ["a", "a", "a", "longer"])}
    )
    files.write(
        tmp_path / name, [whole.isel(time=[0, 1]).assign_coords(sequence=("time", ["a", "a"])), whole.isel(time=[2, 3])]
    )
    xr.testing.assert_equal(files.open_dataset(tmp_path / name), whole)


@pytest.mark.parametrize("name", ["result.nc", "result.zarr", "result.csv"])
def test_a_failed_write_leaves_the_earlier_file(posterior, tmp_path, name):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def pieces():
        yield posterior.isel(time=[0]).to_dataset()
        raise OSError("No space left on device")

    posterior.save(tmp_path / name)
    before = contents()
    with pytest.raises(OSError, match="No space"):
        files.write(tmp_path / name, pieces())
    assert contents() == before


def test_the_scratch_folder_is_private_without_the_mode_that_windows_turns_into_an_acl(tmp_path, monkeypatch):
    modes, mkdir = [], os.mkdir

    def watched(path, mode=0o777):
        modes.append(mode)
        mkdir(path, mode)

    monkeypatch.setattr(os, "mkdir", watched)
    with files.replacing(tmp_path / "result.csv") as fresh:
        fresh.write_text("time\n")
        assert os.name == "nt" or fresh.parent.stat().st_mode & 0o077 == 0
    assert modes == [0o777] and [path.name for path in tmp_path.iterdir()] == ["result.csv"]


def test_a_folder_that_is_not_a_store_is_never_replaced(posterior, tmp_path):
    (tmp_path / "photos.zarr").mkdir()
    with pytest.raises(kb.InputError, match="not a result"):
        posterior.save(tmp_path / "photos.zarr")


def test_one_changed_byte_is_caught_but_an_edit_by_xarray_is_not_damage(posterior, tmp_path):
    posterior.save(path := tmp_path / "result.nc")
    whole = path.read_bytes()
    for at in np.random.default_rng(0).integers(len(whole) - 30, size=20):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(kb.InputError, match="checksum"):
            kb.load(path)
    path.write_bytes(whole)
    xr.Dataset(attrs={"ci_prob": 0.5}).to_netcdf(path, mode="a", engine="h5netcdf")
    assert len(kb.load(path)) == len(posterior)


def test_bad_files_get_a_clear_error(model, tmp_path):
    model.save(path := tmp_path / "model.nc")
    whole, dataset = path.read_bytes(), xr.load_dataset(path)
    faults = {
        "damaged": lambda: path.write_bytes(whole[: len(whole) // 2]),
        "not a kbfilter model": lambda: xr.Dataset({"a": 1}).to_netcdf(path, engine="h5netcdf"),
        "format version 99": lambda: dataset.assign_attrs(kbfilter_format=99).to_netcdf(path, engine="h5netcdf"),
        "checksum": lambda: dataset.assign(float64=dataset["float64"] + 1).to_netcdf(path, engine="h5netcdf"),
        "no file": path.unlink,
    }
    for message, spoil in faults.items():
        spoil()
        with pytest.raises(kb.InputError, match=message):
            kb.load(path)


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def test_files_of_every_released_format_still_open(folder):
    """Never regenerate these. A new format gets a new folder."""
    expected = pd.read_csv(folder / "result.csv")
    for name in ("result.nc", "result.zarr"):
        np.testing.assert_allclose(kb.load(folder / name).credible_box()[:, 0, 1], expected["box_x0_upper"], atol=1e-4)
    for path in folder.glob("model-*.nc"):
        recorded = pd.read_csv(path.with_suffix(".csv"))
        np.testing.assert_allclose(
            kb.load(path).filter(recorded["reading"].to_numpy()).mean()[:, 0], recorded["mean"], atol=0.05
        )
    assert kb.load(folder / "tracker.nc").step(0.5).time == len(expected)
