import os

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import kbfilter as kb


@pytest.fixture(scope="module")
def fleet(growth):
    _, test = growth
    return [
        xr.DataArray(part.to_numpy().reshape(8, 50), {"track": list("abcdefgh")}, ("track", "time"))
        for part in test[1:]
    ]


def test_chunked_tracks_stay_lazy_and_are_never_split_over_time(growth, fleet):
    model, _ = growth
    lazy = model.filter(*(part.chunk(track=3, time=7) for part in fleet)).mean()
    assert lazy.chunks == ((3, 3, 2), (50,), (1,))
    xr.testing.assert_equal(lazy.compute(scheduler="sync"), model.filter(*fleet).mean())
    xr.testing.assert_equal(lazy.compute(num_workers=1), lazy.compute(num_workers=3))


@pytest.mark.slow
def test_workers_write_zarr_even_if_one_dies(growth, fleet, tmp_path):
    model, _ = growth
    marker = tmp_path / "died"

    def fatal_once(block):
        if "f" in block["track"] and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    chunked = fleet[0].chunk(track=1)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(**options) as cluster, Client(cluster):
        model.filter(chunked.map_blocks(fatal_once, template=chunked), fleet[1]).save(tmp_path / "fleet.zarr")
    assert marker.exists()
    eager = model.filter(*fleet)
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "fleet.zarr")["state_box"], eager.credible_box())
    stored = kb.Posterior.from_dataset(eager.to_dataset())
    np.testing.assert_allclose(kb.load(tmp_path / "fleet.zarr").credible_box(), stored.credible_box())


@pytest.mark.parametrize("name", ["fleet.zarr", "fleet.nc", "fleet.csv"])
def test_a_lazy_fleet_saves_what_an_eager_one_does(growth, fleet, tmp_path, name):
    model, _ = growth
    times = pd.date_range("2026-03-29", periods=6, freq="h", tz="Europe/Lisbon")
    eager = [part[:3, :6].assign_coords(time=times).rename(time="Time") for part in fleet]
    grid = None if name.endswith("csv") else {"level": np.linspace(-20, 20, 5)}
    model.filter(*(part.chunk(track=(1, 2)) for part in eager)).save(tmp_path / name, grid=grid)
    model.filter(*eager).save(tmp_path / f"eager-{name}", grid=grid)
    if name.endswith("csv"):
        assert (tmp_path / name).read_text() == (tmp_path / f"eager-{name}").read_text()
    else:
        xr.testing.assert_allclose(kb.load(tmp_path / name).summary(), kb.load(tmp_path / f"eager-{name}").summary())
        assert str(kb.load(tmp_path / name).time.to_index().tz) == "Europe/Lisbon"


def test_a_lazy_grid_covers_every_track_and_labels_must_agree(growth, fleet, tmp_path):
    model, _ = growth
    readings, controls = (part[:2, :6].chunk(track=1) for part in fleet)
    model.filter(readings, controls).save(tmp_path / "fleet.zarr", grid=7)
    saved = xr.load_dataset(tmp_path / "fleet.zarr")
    assert saved["grid_value"].min() < saved["state_box"].min() < saved["state_box"].max() < saved["grid_value"].max()
    with pytest.raises(kb.InputError, match="different track"):
        model.filter(readings, controls[::-1]).mean()
