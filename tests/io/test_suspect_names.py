"""The suspect channel's name, in every form that a result takes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from references import wander

import kbfilter as kb
from kbfilter.cli import main, pieces

NAMES = ["a", "=débit, inlet", "c"]
ONSET = 60


def log(rows, seed):
    states = wander(rows, seed)[0]
    return states, pd.DataFrame(np.random.default_rng(seed).normal(states[:, None], 0.3, (rows, 3)), columns=NAMES)


@pytest.fixture(scope="module")
def model():
    return kb.KernelBayesFilter("gaussian", rng=0).fit(*log(500, 0))


@pytest.fixture(scope="module")
def readings():
    readings = log(120, 1)[1]
    readings.iloc[ONSET:, 1] += 3
    return readings.iloc[:, [1, 0, 2]]  # in another order than the model's


@pytest.fixture(scope="module")
def expected(model, readings):
    return model.filter(readings).diagnostics()["suspect_name"].values.tolist()


def test_the_shifted_channel_is_named(model, readings, expected):
    assert set(expected[:ONSET]) == {""} and set(expected[ONSET + 40 :]) == {NAMES[1]}
    assert model.filter(readings).isel(time=-1).marginal(0).summary()["suspect_name"].item() == NAMES[1]
    assert model.start().extend(readings).diagnostics()["suspect_name"].values.tolist() == expected


@pytest.mark.parametrize("name", ["result.nc", "result.zarr"])
def test_saved_and_lazy_results_keep_it(model, readings, expected, tmp_path, name):
    fleet = xr.DataArray([readings] * 2, {"channel": list(readings)}, ("track", "time", "channel"))
    for tracks in (fleet, fleet.chunk(track=1)):
        model.filter(tracks).save(tmp_path / name)
        for found in (xr.load_dataset(tmp_path / name), kb.load(tmp_path / name).diagnostics()):
            assert found["suspect_name"].values.tolist() == [expected] * 2


def test_the_command_line_writes_it_piece_by_piece(model, readings, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.nc")
    readings.to_csv("run.csv", index=False)
    assert main(["filter", "model.nc", "run.csv", "-o", "out.csv"]) == 0
    monkeypatch.setattr(pieces, "PIECE_ROWS", ONSET)  # so the first piece names no channel
    for name in ("out.nc", "out.zarr"):
        assert main(["filter", "model.nc", "run.csv", "-o", name]) == 0
        assert xr.load_dataset(name)["suspect_name"].values.tolist() == expected
    cells = pd.read_csv("out.csv", keep_default_na=False)["suspect_name"]
    assert list(cells) == [name and f"'{name}" for name in expected]  # text, and not a formula
    assert main(["plot", "out.csv", "--kind", "diagnostics"]) == 0


def test_an_older_result_has_only_the_position():
    found = kb.load(Path(__file__).parents[1] / "fixtures/format-2/result.zarr").diagnostics()
    assert "suspect_channel" in found and "suspect_name" not in found
