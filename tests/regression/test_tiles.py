import numpy as np

from kbfilter.regression.products import Units
from kbfilter.regression.tiles import Tiles, Tiling
from kbfilter.regression.trend import fit_trend

FLAT = np.zeros(2, bool)


def ripples(points):
    east, north = points
    return np.array([np.sin(2 * east) * np.cos(north), east * north]), np.array([0.1 + 0.01 * east**2, 0.2 + 0 * east])


def test_tiles_follow_the_function_inside_their_box_and_are_exact_beyond_it():
    rng = np.random.default_rng(0)
    tiles = Tiles(ripples, Tiling.coarsest(ripples, rng.uniform(-2, 2, (2, 500)), np.ones(2), np.ones(2), FLAT))
    points = rng.uniform(-4, 4, (2, 2000)).astype(np.float32)
    (centre, spread), (true_centre, true_spread) = tiles(points), ripples(points)
    assert 0 < abs((centre - true_centre) / true_spread).max() < 0.15
    np.testing.assert_allclose(spread, true_spread, rtol=0.05)
    is_beyond = (abs(points) > 2.9).any(0)
    np.testing.assert_array_equal(centre[:, is_beyond], true_centre[:, is_beyond])


def test_tiles_carry_an_angle_across_its_seam():
    def bearing(points):
        return np.arctan2(points[1:], points[:1] - 6), np.full((1, points.shape[1]), 0.01)

    points = np.random.default_rng(0).uniform(-2, 2, (2, 5000)).astype(np.float32)
    tiles = Tiles(bearing, Tiling.coarsest(bearing, points, np.ones(2), np.ones(1), np.ones(1, bool)))
    np.testing.assert_allclose(np.exp(1j * tiles(points)[0]), np.exp(1j * bearing(points)[0]), atol=0.003)


def test_a_function_too_fine_for_its_noise_gets_no_tiles():
    points = np.random.default_rng(0).uniform(-2, 2, (2, 500))
    assert Tiling.coarsest(ripples, points, np.ones(2), np.full(2, 1e-3), FLAT) is None


def test_a_learned_trend_reads_nearly_the_same_from_its_tiles():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-2, 2, (2, 1200))
    targets = ripples(inputs)[0] + 0.1 * rng.normal(size=(2, 1200))
    trend = fit_trend(inputs, FLAT, np.arange(1200) % 4, targets, FLAT, units=Units.unknown(2, 2))[0]
    points = rng.uniform(-3, 3, (2, 2000)).astype(np.float32)
    (centre, spread), (exact_centre, exact_spread) = trend.tiled(np.ones(2))(points), trend(points)
    assert 0 < np.sqrt((((centre - exact_centre) / exact_spread) ** 2).mean()) < 0.05
    assert np.median(abs(np.log(spread / exact_spread))) < 0.02
