"""Sparse products find laws that hold beyond the data, and leave out inputs that play no part."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from kbfilter.regression.basis import Basis
from kbfilter.regression.products import Units
from kbfilter.regression.trend import fit_trend

ROWS = 1200


def fitted(inputs, target, angles=(), is_angle=False, units=None):
    is_turned = np.isin(np.arange(len(inputs)), angles)
    units = units or Units.unknown(1, len(inputs))
    folds = np.arange(ROWS) * 4 // ROWS
    return fit_trend(inputs, is_turned, folds, target[None], np.array([is_angle]), 64, 0, units)[0]


def slow(rng, keep=0.99):
    return lfilter([(1 - keep**2) ** 0.5], [1, -keep], rng.normal(size=ROWS))


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.permutations(range(5)), st.floats(0.3, 2))
def test_a_product_of_three_inputs_holds_far_beyond_the_data(order, size):
    def law(x):
        return size * x[order[0]] * x[order[1]] * x[order[2]] - x[order[3]]

    rng = np.random.default_rng(0)
    inputs, far = rng.normal(size=(5, ROWS)), rng.normal(0, 5, (5, 200))
    trend = fitted(inputs, law(inputs) + rng.normal(0, 0.05, ROWS))
    assert np.std(trend(far)[0][0] - law(far)) < 0.02 * np.std(law(far))


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_error_is_not_credited_to_the_place(seed):
    rng = np.random.default_rng(seed)
    place, speed, heading = slow(rng, 0.999), rng.normal(1, 0.5, ROWS), rng.uniform(-np.pi, np.pi, ROWS)
    trend = fitted(np.array([place, speed, heading]), speed * np.cos(heading) + 0.05 * slow(rng), angles=[2])
    centre, spread = trend(np.array([[500.0], [3.0], [1.0]]))
    assert centre.item() == pytest.approx(3 * np.cos(1), abs=0.15) and spread.item() < 0.2


def test_a_reading_of_a_coordinate_is_exact_far_away():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, ROWS))
    units = Units(np.array([[0.001, 0.001]]), np.array([np.nan]))  # kilometres against metres
    trend = fitted(inputs, inputs[0] + rng.normal(0, 0.3, ROWS), units=units)
    assert trend(np.array([[1e5], [0]]))[0].item() == pytest.approx(1e5, abs=0.1)


def test_a_range_holds_beyond_the_data():
    def distance(x):
        return np.hypot(x[0] - 1, x[1] + 0.5)

    rng = np.random.default_rng(0)
    inputs, far = rng.normal(size=(2, ROWS)), rng.normal(0, 6, (2, 100))
    units = Units(np.full((1, 2), np.nan), np.zeros(1))
    trend = fitted(inputs, distance(inputs) + rng.normal(0, 0.03, ROWS), units=units)
    np.testing.assert_allclose(trend(far)[0][0], distance(far), rtol=0.02, atol=0.05)


def test_a_bearing_is_known_at_headings_that_training_never_saw():
    rng = np.random.default_rng(0)
    place, heading = rng.normal(size=ROWS), rng.uniform(-1, 1, ROWS)
    bearing = np.arctan2(3, place) - heading + rng.normal(0, 0.02, ROWS)
    trend = fitted(np.array([place, heading]), bearing, angles=[1], is_angle=True)
    assert np.exp(1j * trend(np.array([[0.0], [3.0]]))[0].item()) == pytest.approx(
        np.exp(1j * (np.pi / 2 - 3)), abs=0.05
    )


def test_a_curve_stops_counting_where_it_was_never_seen():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1, ROWS))
    centre, spread = fitted(inputs, np.sin(3 * inputs[0]) + rng.normal(0, 0.05, ROWS))(np.array([[0.3, 20]]))
    assert centre[0, 0] == pytest.approx(np.sin(0.9), abs=0.03)
    assert spread[0, 0] < 0.07 and spread[0, 1] > 0.5


def test_bumps_are_gaussian_kernels():
    rng = np.random.default_rng(0)
    centres, points, rates = rng.normal(size=(9, 2)), rng.normal(0, 2, (2, 50)), np.array([0.5, 2.0])
    basis = Basis(np.zeros(2, bool), np.zeros(2), np.ones(2), rates, centres)
    expected = np.exp(-((((centres[:, None] - points.T) * rates) ** 2).sum(2)))
    np.testing.assert_allclose(basis(points)[3:], expected, atol=1e-11)
