"""The Kalman decoder that `evaluate` reports is told all that the filter is told."""

import numpy as np
import pandas as pd
import pytest
from references import MOTION, MOTION_NOISE, SENSOR_NOISE, kalman, rmse, rts, wander
from scipy import stats

import kbfilter as kb
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.filters.baselines import KalmanDecoder

STATIONARY = MOTION_NOISE / (1 - 0.97**2)
EXACT = KalmanDecoder(
    np.zeros(2), STATIONARY, np.r_[MOTION.T, np.zeros((1, 2))], MOTION_NOISE, np.eye(3, 1), np.array([SENSOR_NOISE])
)


def rows_of(readings, elapsed=1.0, known=None):
    count = len(readings)
    gaps = np.r_[np.inf, np.broadcast_to(elapsed, count - 1)]
    return Rows(np.reshape(readings, (count, 1)), np.zeros((count, 0)), gaps, np.arange(count), known=known)


def kalman_rmse(report):
    return report["scores"].sel(estimator="kalman decoder", metric="rmse").item()


@pytest.mark.parametrize(("method", "reference"), [(EXACT.filter, kalman), (EXACT.smooth, rts)])
def test_it_is_the_textbook_filter_and_smoother(method, reference):
    readings = np.random.default_rng(0).normal(size=30)
    readings[10:14] = np.nan
    found = method(rows_of(readings))
    means, covariances = reference(readings)
    np.testing.assert_allclose(found.mean(), means, atol=1e-9)
    np.testing.assert_allclose(found.covariance(), covariances, atol=1e-9)


def test_a_prior_and_known_states_condition_the_joint_gaussian_of_the_whole_path():
    count = 6
    readings = np.random.default_rng(0).normal(size=count)
    known = np.full((count, 2), np.nan)
    known[3, 1] = 0.4
    points = np.random.default_rng(1).normal([[1], [-1]], 0.5, (2, 50))
    # The path is linear in the first state and the later rows' noises.
    powers = [[np.linalg.matrix_power(MOTION, t - s) * (s <= t) for s in range(count)] for t in range(count)]
    paths = np.block(powers)
    sources = np.kron(np.eye(count), MOTION_NOISE)
    sources[:2, :2] = np.cov(points, bias=True)
    mean = paths[:, :2] @ points.mean(1)
    covariance = paths @ sources @ paths.T
    seen = [*range(0, 2 * count, 2), 7]
    noise = np.diag([*[SENSOR_NOISE] * count, 0])
    gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)] + noise)

    found = EXACT.smooth(rows_of(readings, known=known), Belief(points, np.full(50, 1 / 50)))
    np.testing.assert_allclose(found.mean().ravel(), mean + gain @ ([*readings, 0.4] - mean[seen]), atol=1e-6)
    np.testing.assert_allclose(found.variance().ravel(), (covariance - gain @ covariance[seen]).diagonal(), atol=1e-6)


def test_a_long_step_is_several_empty_rows_and_a_fresh_start_cuts_the_run():
    long = EXACT.smooth(rows_of([1.0, -1.0, 2.0], [3, np.inf]))
    means, covariances = rts([1.0, np.nan, np.nan, -1.0])
    np.testing.assert_allclose(long.mean()[:2], means[[0, 3]], atol=1e-9)
    np.testing.assert_allclose(long.covariance()[:2], covariances[[0, 3]], atol=1e-9)
    np.testing.assert_allclose(long.mean()[2:], kalman([2.0])[0], atol=1e-9)


def test_evaluate_smooths_it_too(linear):
    model, track = linear
    report = model.evaluate(*track, smooth=True)
    errors = rts(np.asarray(track.observations))[0] - np.asarray(track.states)
    assert kalman_rmse(report) == pytest.approx(np.sqrt((errors**2).sum(1).mean()), rel=0.02)


def test_evaluate_gives_it_the_prior_and_the_known_states():
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(*wander(400, 0))
    states, readings = wander(20, 1)
    assert kalman_rmse(model.evaluate(states, readings, known_states=states)) < 1e-6
    assert kalman_rmse(model.evaluate([2.0], [np.nan], prior=stats.norm(1.5, 0.1))) == pytest.approx(0.5)


def cart(times, seed):
    """Its place, a fix of sd 0.5, and the speed that brought it there."""
    rng = np.random.default_rng(seed)
    gaps = np.diff(times, prepend=times[0] - 1)
    speed = np.ravel(wander(len(times), seed, pull=0.8)[0])
    place = np.cumsum(rng.normal(speed * gaps, 0.02 * np.sqrt(gaps)))
    columns = {"place": place, "fix": rng.normal(place, 0.5), "speed": speed}
    return [pd.DataFrame({"time": times, name: values}) for name, values in columns.items()]


def test_it_beats_the_fixes_when_the_truth_is_on_a_slower_clock():
    truth, fixes, speeds = cart(np.arange(1200.0), 0)
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(truth[::8], fixes[::4], speeds)
    truth, fixes, speeds = cart(np.arange(400.0), 1)
    report = model.evaluate(truth, fixes[::4], speeds)
    assert kalman_rmse(report) < 0.5 * rmse(fixes["fix"][::4], truth["place"][::4])


def test_it_beats_the_fixes_when_the_steps_are_uneven():
    times = np.random.default_rng(0).uniform(0.2, 3, 600).cumsum()
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(*cart(times, 0))
    truth, fixes, speeds = cart(times, 1)
    assert kalman_rmse(model.evaluate(truth, fixes, speeds)) < 0.3 * rmse(fixes["fix"], truth["place"])
