"""Gaussian atoms against exact filters, and on problems that need each of their mechanisms."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import MOTION, coverage, grid_filter, kalman, rmse, rts
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter import simulators
from kbfilter.embeddings.mixture import Mixture
from kbfilter.filters.gaussian.reduction import merge


def fit(*data, **chosen):
    return kb.KernelBayesFilter("gaussian", rng=0, **chosen).fit(*data)


def wander(rng, rows, size, keep):
    return lfilter([(1 - keep**2) ** 0.5], [1, -keep], rng.normal(size=(rows + 300, size)), axis=0)[300:]


def test_with_the_true_model_it_is_the_kalman_filter_and_smoother():
    system = simulators.linear()
    given = {"transition": kb.GaussianModel(system.drift, 0.09), "sensor": kb.GaussianModel(lambda x: x[:, :1], 0.49)}
    model, readings = fit(*system.simulate(300, 0), **given), system.simulate(100, 1).observations.mask(lambda y: y > 2)
    for posterior, (means, covariances) in (
        (model.filter(readings), kalman(readings)),
        (model.smooth(readings), rts(readings)),
    ):
        np.testing.assert_allclose(posterior.mean()[40:], means[40:], atol=2e-3)
        np.testing.assert_allclose(posterior.covariance()[40:], covariances[40:], rtol=0.03, atol=2e-3)
    paths = model.sample_paths(readings, 1000, rng=0).to_numpy()[40:]
    np.testing.assert_allclose(paths.var(1).mean(0), covariances[40:].mean(0).diagonal(), rtol=0.05)
    assert np.std(paths[1:] - paths[:-1] @ MOTION.T) == pytest.approx(0.3, rel=0.07)
    np.testing.assert_allclose(model.most_probable_path(readings)[40:], means[40:], atol=2e-3)


def test_atoms_split_to_keep_two_modes():
    sensor = simulators.gaussian(lambda x: x**2, 0.3)
    system, grid = simulators.System({"x": 0}, lambda x, u: 0.9 * x + 0.03, 0.5, sensor), np.linspace(-6, 6, 300)
    test = system.simulate(300, 1)
    exact, ours = (
        grid_filter(system, test, grid),
        fit(*system.simulate(1500, 0)).filter(test.observations).density(grid),
    )
    assert (exact * np.log((exact + 1e-300) / ours.to_numpy())).sum(1).mean() * (grid[1] - grid[0]) < 0.08


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(2, 12), st.integers(1, 5))
def test_merging_keeps_the_mean_and_covariance(seed, count, most):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(count, 3, 3))
    atoms = rng.dirichlet(np.ones(count)), rng.normal(0, 3, (count, 3)), roots @ roots.mT
    before, after = (Mixture(*(part[None] for part in own)) for own in (atoms, merge(*atoms, np.zeros(3, bool), most)))
    assert after.components <= most
    np.testing.assert_allclose(after.mean(), before.mean(), atol=1e-9)
    np.testing.assert_allclose(after.covariance(), before.covariance(), atol=1e-9)


def test_a_light_far_mode_outlives_heavy_near_atoms():
    atoms = np.array([0.5, 0.4999, 1e-4]), np.array([[0.0], [1.0], [50.0]]), np.ones((3, 1, 1))
    weights, means, _ = merge(*atoms, np.zeros(1, bool), 2)
    assert means[weights.argmin()] == 50


def test_a_wandering_bias_is_tracked():
    """The state is quick, so a filter that knows of the slow bias can tell the two apart."""

    def run(seed):
        rng = np.random.default_rng(seed)
        states = wander(rng, 3000, 1, 0.5)
        return states, states + 1.5 * wander(rng, 3000, 1, 0.995) + rng.normal(0, 0.2, states.shape)

    (states, readings), model = run(1), fit(*run(0), memory=())
    posterior = model.filter(readings)
    assert rmse(posterior.mean(), states) < 0.62  # 0.53 at best, and 0.83 for a filter that takes the bias as white
    assert 0.83 < coverage(posterior, states) < 0.97


def test_noise_that_many_channels_share_is_cancelled():
    def run(seed):
        rng = np.random.default_rng(seed)
        states = wander(rng, 1000, 1, 0.5)
        return states, states * gains + 2 * rng.normal(size=(1000, 1)) + rng.normal(0, 0.5, (1000, 20))

    (gains,) = np.random.default_rng(0).normal(0.5, 0.3, (1, 20))
    states, readings = run(1)
    best = (1 + gains @ np.linalg.solve(4 + 0.25 * np.eye(20), gains)) ** -0.5  # from one row alone
    assert rmse(fit(*run(0)).filter(readings).mean(), states) < 1.05 * best


def test_wild_readings_barely_move_it():
    rng = np.random.default_rng(0)
    states = wander(rng, 2500, 2, 0.98)
    readings = states + 0.2 * rng.standard_t(1.5, states.shape)
    assert rmse(fit(states[:1500], readings[:1500]).filter(readings[1500:]).mean(), states[1500:]) < 0.35


def test_odometry_and_fixes_work_in_new_ground():
    system = simulators.odometry()
    model = fit(*system.simulate(1500, 0), periodic={"heading": 2 * np.pi})
    states, fixes, wheels = system.simulate(400, 1)
    errors = []
    for shift in (0, 1e4):
        means = model.filter(fixes + shift, wheels).mean().to_numpy()
        errors.append(rmse(means[100:, :2] - shift, states.to_numpy()[100:, :2]))
    assert errors[1] < 1.1 * errors[0] < 0.5 * np.nanstd(fixes - states.to_numpy()[:, :2]) * 2**0.5


def test_a_unit_vector_stays_one_and_gains_by_it():
    system = simulators.orientation()
    model, test = fit(*system.simulate(1500, 0)), system.simulate(400, 1)
    means = model.filter(*test[1:]).mean().to_numpy()
    np.testing.assert_allclose(np.linalg.norm(means[50:].reshape(-1, 3), axis=1), 1, atol=0.01)
    ensemble = model.fitted.ensemble
    free = replace(ensemble, members=tuple(replace(member, invariants=None) for member in ensemble.members))
    unconstrained = kb.KernelBayesFilter.restored(replace(model.fitted, ensemble=free)).filter(*test[1:]).mean()
    assert rmse(means[50:], test.states[50:]) < 0.9 * rmse(unconstrained[50:], test.states[50:])


def test_a_state_at_rest_is_averaged():
    rng = np.random.default_rng(0)
    places = [np.tile(rng.normal(size=2), (20, 1)) for _ in range(60)]
    model = fit(places, [rng.normal(place) for place in places])
    readings = rng.normal([0.4, -0.7], 1, (400, 2))
    last = model.filter(readings).isel(time=[-1])
    np.testing.assert_allclose(last.mean()[0], readings.mean(0), atol=0.08)
    np.testing.assert_allclose(last.std()[0], 400**-0.5, rtol=0.5)


def test_a_long_forecast_of_chaos_stays_on_the_scale_of_its_attractor():
    train, test = (simulators.lorenz().simulate(rows, rows) for rows in (1500, 50))
    future = fit(*train).forecast(test.observations, 300)
    assert (future.std()[100:] < 3 * train.states.std().to_numpy()).all()
    assert (abs(future.mean()[100:] - train.states.mean().to_numpy()) < 3 * train.states.std().to_numpy()).all()
