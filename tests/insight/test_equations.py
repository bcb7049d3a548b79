from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import kbfilter as kb

QUICK = kb.PublishedRule("iw", 0.5, 0.5, 0.01, 0.01)  # the equations are the same under every rule


def quick_fit(*data, **settings):
    return kb.KernelBayesFilter(QUICK, atoms=50, rng=0, **settings).fit(*data)


def assert_law(model, target, expected):
    """Exactly these terms, each within four of its own standard errors."""
    found = model.equations_.xs(target)
    assert set(found.index) == set(expected)
    for term, coefficient in expected.items():
        assert found.loc[term, "coefficient"] == pytest.approx(coefficient, abs=4 * found.loc[term, "sd"] + 1e-9)
        assert found.loc[term, "sd"] < 0.1 * abs(coefficient)


def test_lorenz_reads_as_lorenz():
    rng, path = np.random.default_rng(0), [np.array([1.0, 1, 25])]
    for _ in range(1500):
        x, y, z = path[-1]
        path.append(rng.normal(path[-1] + 0.01 * np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]), 0.05))
    states = pd.DataFrame(path, columns=list("xyz"))
    model = quick_fit(states, pd.DataFrame({"x": rng.normal(states["x"], 1)}))
    assert_law(model, "x", {"x": 0.9, "y": 0.1})
    assert_law(model, "y", {"x": 0.28, "y": 0.99, "x*z": -0.01})
    assert_law(model, "z", {"z": 1 - 0.08 / 3, "x*y": 0.01})
    assert_law(model, "x (reading)", {"x": 1})
    assert model.equations_.attrs["unexplained"]["x (reading)"] == pytest.approx(1 / (1 + states["x"].var()), rel=0.1)


def test_angles_in_degrees_and_a_range():
    rng = np.random.default_rng(0)
    controls = pd.DataFrame({"speed": rng.uniform(0.5, 1.5, 1500), "turn": rng.normal(8, 10, 1500)})
    heading = rng.normal(controls["turn"], 1).cumsum()
    before = np.radians(np.r_[0, heading[:-1]])
    east, north = (rng.normal(controls["speed"] * wave(before), 0.02).cumsum() for wave in (np.cos, np.sin))
    states = pd.DataFrame({"east": east, "north": north, "heading": heading % 360})
    readings = {"compass": rng.normal(heading + 20, 2) % 360, "range": rng.normal(np.hypot(east - 5, north), 0.02)}
    model = quick_fit(
        states, pd.DataFrame(readings), controls, periodic={"heading": 360}, periodic_observations={"compass": 360}
    )
    assert_law(model, "east", {"east": 1, "cos(heading)*speed": 1})
    assert_law(model, "heading", {"heading": 1, "turn": 1})
    assert_law(model, "compass", {"heading": 1, "1": 20})
    assert_law(model, "range*range", {"1": 25, "east": -10, "east*east": 1, "north*north": 1})


def test_delays_are_found_and_named():
    rng = np.random.default_rng(0)
    valve = lfilter([0.4], [1, -0.9], rng.normal(size=1200))
    level = lfilter([1], [1, -0.8], rng.normal(0.5 * np.roll(valve, 7), 0.05))
    frames = {"level": level}, {"gauge": rng.normal(2 * np.roll(level, 3), 0.1)}, {"<b>valve": valve}
    model = quick_fit(*(pd.DataFrame(frame)[10:] for frame in frames))
    assert_law(model, "level", {"level": 0.8, "<b>valve[-7]": 0.5})
    assert_law(model, "gauge", {"level[-3]": 2})
    assert "<b>valve reaches level 7 rows late" in str(model.explain())
    page = model.explain()._repr_html_()
    assert "&lt;b&gt;valve" in page and "<b>" not in page


def test_standard_errors_match_the_scatter_between_logs():
    """The sensor's error is slow, which makes the textbook standard error four times too small."""
    scores = []
    for seed in range(12):
        state, error = lfilter([1], [1, -0.9], np.random.default_rng(seed).normal(size=(2, 600)))
        found = quick_fit(state + 50, 3 * state + 0.3 * error).equations_.xs("y0")
        scores.append((found["coefficient"] - pd.Series({"1": -150, "x0": 3})) / found["sd"])
    assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 1.5


def test_explain_gives_the_noise_and_the_members(growth):
    sections = growth[0].explain().sections
    assert float(sections["Noise"][0].split()[6]) == pytest.approx(1, abs=0.15)
    assert sections["Members of the mix"][0].startswith("100%") and "modes" in sections["Members of the mix"][0]


def test_a_model_without_its_training_rows_says_so(growth, tmp_path):
    model, test = growth
    model.save(tmp_path / "whole.nc")
    pd.testing.assert_frame_equal(kb.load(tmp_path / "whole.nc").equations_, model.equations_)
    model.save(tmp_path / "bare.nc", training_rows=False)
    bare = kb.load(tmp_path / "bare.nc")
    for call in (lambda: bare.equations_, lambda: bare.check(test.observations, test.controls)):
        with pytest.raises(kb.InputError, match="fit it again"):
            call()


@pytest.mark.parametrize("name", ["model-default", "fitted-decoder-classes", "fitted-chain", "fitted-series"])
def test_an_older_model_explains_what_it_can(name):
    sections = kb.load(Path(__file__).parents[1] / f"fixtures/format-2/{name}.nc").explain().sections
    assert sections["Equations"][0].startswith("None") and sections["Members of the mix"]
