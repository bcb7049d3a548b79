import numpy as np
import pandas as pd
import pytest
from scipy.linalg import solve_discrete_are
from scipy.signal import lfilter

import kbfilter as kb

KEEP, PUSH, NOISE = 0.9, 0.3, 0.5


def kalman_rmse(meters, motion_variance):
    """The steady error of the exact filter."""
    predicted = solve_discrete_are([[KEEP]], [[1.0]], [[motion_variance]], [[NOISE**2 / meters]]).item()
    return (1 / predicted + meters / NOISE**2) ** -0.5


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    drive = rng.normal(0, 1, 1200)
    state = lfilter([1], [1, -KEEP], rng.normal(drive, PUSH))
    readings = {"a": rng.normal(state, NOISE), "twin": rng.normal(state, NOISE), "hum": rng.normal(size=1200)}
    return state, pd.DataFrame(readings), pd.DataFrame({"drive": drive})


def test_importance_matches_the_exact_filters(log):
    model = kb.KernelBayesFilter("gaussian", rng=0)
    found = model.importance(*log)
    whole = kalman_rmse(2, PUSH**2)
    one_meter = kalman_rmse(1, PUSH**2) / whole
    expected = [one_meter, one_meter, 1, kalman_rmse(2, 1 + PUSH**2) / whole]
    assert list(found["channel"].values) == ["a", "twin", "hum", "drive"]
    np.testing.assert_allclose(found["rmse_ratio"], expected, atol=0.08)
    np.testing.assert_allclose(found["nll_gain"], np.log(expected), atol=0.08)
    bars = kb.plots.importance(found)
    assert bars.get_yticklabels()[0].get_text() == "hum" and "not fitted" in repr(model)


def test_a_group_may_take_every_channel(log):
    state, readings, _ = log
    model = kb.KernelBayesFilter("gaussian", rng=0)
    ratio = model.importance(state, readings, channels={"all": list(readings)})["rmse_ratio"].item()
    assert ratio == pytest.approx(state.std() / kalman_rmse(2, 1 + PUSH**2), rel=0.15)
    with pytest.raises(kb.InputError, match="no channel 'b'"):
        model.importance(state, readings, channels=["b"])


def test_a_learning_curve_tells_a_simple_sensor_from_a_hard_one(log):
    model = kb.KernelBayesFilter("gaussian", rng=0)
    flat = model.learning_curve(*log, points=2)
    np.testing.assert_allclose(flat["rows"], [600, 1200], atol=4)
    np.testing.assert_allclose(flat["rmse"], kalman_rmse(2, PUSH**2), rtol=0.1)
    assert "unlikely to help" in flat.attrs["verdict"]
    falling = model.learning_curve(*kb.simulators.terrain().simulate(600, 0), points=3)
    assert falling["rmse"][-1] < 0.8 * falling["rmse"][0]
    np.testing.assert_allclose(kb.plots.learning_curve(falling).lines[0].get_ydata(), falling["rmse"])
