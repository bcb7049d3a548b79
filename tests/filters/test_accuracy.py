"""The default filter against exact answers, and against the kinds of data that it must work out for itself."""

import numpy as np
import pytest
from references import MOTION, coverage, gaussian_logs, grid_filter, kalman, rmse, rts, wander
from scipy import signal, stats

import kbfilter as kb
from kbfilter import simulators
from kbfilter.regression.basis import Basis
from kbfilter.regression.lengths import loss_and_slope
from kbfilter.regression.ridge import Design

pytestmark = pytest.mark.slow


def grid_divergence(posterior, exact, grid):
    ours = posterior.density(grid).to_numpy()
    return (exact * np.log((exact + 1e-300) / ours)).sum(1).mean() * (grid[1] - grid[0])


def test_filter_matches_kalman(linear):
    model, test = linear
    posterior, (means, covariances) = model.filter(test.observations), kalman(test.observations)
    assert rmse(posterior.mean(), means) < 0.07
    draws = (
        means + (np.random.default_rng(0).normal(size=(20, 600, 1, 2)) @ np.linalg.cholesky(covariances).mT)[:, :, 0]
    )
    assert np.mean([gaussian_logs(x, means, covariances) - posterior.log_density(x) for x in draws]) < 0.02


def test_log_likelihood_matches_kalman(linear):
    model, test = linear
    means, covariances = kalman(test.observations)
    spreads = np.sqrt((MOTION @ covariances @ MOTION.T)[:-1, 0, 0] + 0.09 + 0.49)
    exact = stats.norm.logpdf(test.observations.to_numpy()[1:, 0], (means @ MOTION.T)[:-1, 0], spreads)
    assert abs(model.filter(test.observations).diagnostics()["log_likelihood"][1:] - exact).mean() < 0.05


def test_smoother_matches_rts(linear):
    model, test = linear
    posterior = model.smooth(test.observations)
    assert rmse(posterior.mean(), test.states) < 1.03 * rmse(rts(test.observations)[0], test.states)
    assert 0.86 <= coverage(posterior, test.states) <= 0.94


def test_fixed_lag_matches_rts_on_the_rows_so_far(linear):
    model, test = linear
    readings = test.observations[:60]
    exact = [rts(readings[: t + 4])[0][t] for t in range(60)]
    assert rmse(model.smooth(readings, lag=3).mean(), exact) < 0.07


def test_paths_match_rts(linear):
    model, test = linear
    readings = test.observations[:40]
    (means, covariances), paths = rts(readings), model.sample_paths(readings, 800, rng=0).to_numpy()
    assert rmse(paths.mean(1), means) < 0.09
    np.testing.assert_allclose(paths.var(1).mean(0), np.diagonal(covariances.mean(0)), rtol=0.12)
    assert np.std(paths[1:] - paths[:-1] @ MOTION.T) == pytest.approx(0.3, rel=0.1)
    assert rmse(model.most_probable_path(readings), means) < 0.3  # the lattice's spacing is 0.4


def test_forecasts_match_kalman(linear):
    model, test = linear
    future = model.forecast(test.observations, steps=20)
    means, covariances = (part[-20:] for part in kalman(np.r_[test.observations.to_numpy()[:, 0], np.full(20, np.nan)]))
    for step, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
        exact = stats.multivariate_normal(mean, covariance, seed=0)
        points = exact.rvs(2000)
        assert (exact.logpdf(points) - np.log(future.isel(time=[step]).density(points)[0])).mean() < 0.06
    readings = model.forecast(test.observations, steps=20, of="observations")
    np.testing.assert_allclose(readings.std()[:, 0], np.sqrt(covariances[:, 0, 0] + 0.49), rtol=0.1)
    assert list(future.time) == list(range(600, 620))


@pytest.mark.parametrize("smooth", [False, True])
def test_two_modes_match_a_grid_filter(growth, smooth):
    (model, test), grid = growth, np.linspace(-35, 35, 400)
    posterior = (model.smooth if smooth else model.filter)(test.observations, test.controls)
    assert grid_divergence(posterior, grid_filter(simulators.growth(), test, grid, smooth), grid) < 0.05


def test_the_map_is_global(growth):
    model, test = growth
    posterior = model.filter(test.observations, test.controls)
    assert (posterior.modes()["mass"][:, 1] > 0.05).sum() > 50
    brute = posterior.density(np.linspace(-30, 30, 3000)).max("point")
    assert (np.exp(posterior.log_density(posterior.map())) >= 0.99 * brute).all()


def test_noise_that_depends_on_the_state():
    system, grid = simulators.volatility(), np.linspace(-6, 6, 200)
    test = system.simulate(300, 1)
    posterior = kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0)).filter(test.observations)
    assert grid_divergence(posterior, grid_filter(system, test, grid), grid) < 0.03


def test_counts():
    sensor = simulators.poisson(lambda x: np.exp(np.hstack([x, -x, 1 - x**2]) / 1.5))
    system, grid = simulators.System({"x": 0}, lambda x, u: 0.9 * x, 0.5, sensor), np.linspace(-6, 6, 200)
    test = system.simulate(300, 1)
    posterior = kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0)).filter(test.observations)
    assert grid_divergence(posterior, grid_filter(system, test, grid), grid) < 0.02


def test_ten_coordinates_come_close_to_the_kalman_filter():
    rng = np.random.default_rng(0)
    states = signal.lfilter([0.4], [1, -0.9], rng.normal(size=(1700, 10)), axis=0)
    readings = rng.normal(states, 0.3)
    report = kb.KernelBayesFilter(rng=0).fit(states[:1500], readings[:1500]).evaluate(states[1500:], readings[1500:])
    assert report["nll"] < report["scores"].sel(estimator="kalman decoder", metric="nll") + 0.25


def test_shared_noise_is_cancelled():
    def run(seed):
        states, _ = wander(2000, seed)
        shared, own = np.random.default_rng(seed + 9).normal(size=(2, 2000))
        return states, np.c_[states + 2 * shared + 0.2 * own, shared]

    states, readings = run(1)
    assert rmse(kb.KernelBayesFilter(rng=0).fit(*run(0)).filter(readings).mean(), states) < 0.3


def test_persistent_errors_do_not_make_it_overconfident():
    def run(seed):
        states, _ = wander(6000, seed)
        return states, states + signal.lfilter([0.15], [1, -0.97], np.random.default_rng(seed + 9).normal(size=6000))

    states, readings = run(1)
    assert coverage(kb.KernelBayesFilter(rng=0).fit(*run(0)).filter(readings), states) > 0.82


def test_a_slow_error_is_tracked_as_a_hidden_state():
    """The state is quick and the error slow, so differences of readings say far more than the readings do."""

    def run(seed):
        rng = np.random.default_rng(seed)
        states = signal.lfilter([1], [1, -0.5], rng.normal(size=1000))
        return states, states + signal.lfilter([0.4], [1, -0.97], rng.normal(size=1000))

    default, gaussian = (kb.KernelBayesFilter(rng=0, rule=rule).fit(*run(0)) for rule in ("auto", "gaussian"))
    assert "hidden errors" in gaussian.candidates_["share"].idxmax()
    assert default.candidates_["share"].filter(like="hidden errors").sum() > 1 / 3  # a decoder has the rest
    states, readings = run(1)
    for model in (default, gaussian):
        assert rmse(model.filter(readings).mean(), states) < 0.8  # 0.94 for a filter that takes the error as white


def test_particles_do_not_run_away_on_a_law_that_feeds_itself():
    """Far from the attractor, a whole step of Lorenz's learned products overshoots further each time."""
    model = kb.KernelBayesFilter(rng=0, rule="residual", atoms=512).fit(*simulators.lorenz().simulate(1500, 0))
    start = kb.Embedding(np.array([[60, 60, 100]]), np.ones(1), kb.GaussianKernel(0.1))
    assert abs(model.filter(np.full(30, np.nan), prior=start).mean()).max() < 120


def test_an_unlogged_velocity_is_found():
    train, test = (simulators.ranges().simulate(rows, rows) for rows in (2000, 500))
    position = ["east", "north"]
    free, fixed = (
        kb.KernelBayesFilter(rng=0, **given).fit(train.states[position], train.observations)
        for given in ({}, {"memory": (), "rule": "residual", "atoms": 2048})  # particles, which have no hidden errors
    )
    assert "memory" in repr(free) and "memory" not in repr(fixed)
    scores = [model.filter(test.observations).log_density(test.states).mean() for model in (free, fixed)]
    assert scores[0] > scores[1] + 0.3


@pytest.mark.parametrize("rule", ["auto", "analogue", "iw"])
def test_a_teleported_target_is_found_again(rule):
    system = simulators.terrain(channels=6)
    first, second = system.simulate(100, 1), system.simulate(100, 3)
    assert np.linalg.norm(first.states.iloc[-1] - second.states.iloc[0]) > 3
    states, readings, controls = (np.vstack(parts) for parts in zip(first, second, strict=True))
    posterior = kb.KernelBayesFilter(rule, rng=0).fit(*system.simulate(2000, 0)).filter(readings, controls)
    errors = np.linalg.norm(posterior.mean() - states, axis=1)
    assert np.median(errors[115:]) < max(0.5, 2 * np.median(errors[:100]))
    if rule != "iw":  # which has no likelihood to be surprised by, only a similarity
        assert posterior.diagnostics()["surprise"][100] > 2.5


def test_a_target_that_leaves_the_training_region_is_flagged_and_followed():
    model = kb.KernelBayesFilter(rng=0).fit(*wander(2000, 0, pull=0.99))
    states = np.r_[np.linspace(0, 25, 200), np.linspace(25, 0, 200)]
    readings = np.random.default_rng(0).normal(states, 0.3)
    for posterior in (model.filter(readings), model.smooth(readings)):
        assert abs(posterior.mean()[:, 0] - states).max() < 1.2
        flags = posterior.diagnostics()["outside_training"]
        assert flags[150:250].all() and not flags[:20].any() and not flags[-20:].any()


def test_a_state_that_never_returns_keeps_narrow_boxes():
    model = kb.KernelBayesFilter(rng=0).fit(*wander(2000, 0, pull=1))
    states, readings = (part + 100 for part in wander(500, 1, pull=1))
    report = model.evaluate(states, readings)
    assert report["rmse"] < 0.4  # 0.24 with the true model; the learned slope's error adds about 0.2 this far out
    assert report["box_volume"] < 1


def test_a_saturating_sensor():
    def log_likelihood(x, y):
        return (stats.norm.logsf(1, x * np.sign(y), 0.3) if abs(y[0]) == 1 else stats.norm.logpdf(y, x, 0.3))[:, 0]

    sensor = simulators.Sensor(lambda x, rng: rng.normal(x, 0.3).clip(-1, 1), log_likelihood)
    system, grid = simulators.System({"x": 0}, lambda x, u: 0.9 * x, 0.5, sensor), np.linspace(-6, 6, 200)
    test = system.simulate(300, 1)
    posterior = kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0)).filter(test.observations)
    assert grid_divergence(posterior, grid_filter(system, test, grid), grid) < 0.03


def test_a_filter_tied_to_the_training_states_widens_when_they_run_out():
    model = kb.KernelBayesFilter("analogue", rng=0).fit(*wander(1000, 0))
    posterior = model.filter(np.random.default_rng(0).normal(np.repeat([0, 6], 20), 0.1))
    assert posterior.diagnostics()["lost"][-10:].all()
    assert posterior.std()[-1] > 4 * posterior.std()[15]


def test_evaluate_agrees_with_direct_scores(linear):
    model, test = linear
    report = model.evaluate([test.states[:200], test.states[200:]], [test.observations[:200], test.observations[200:]])
    first = model.filter(test.observations[:200])
    scores = report["sequence_scores"].isel(sequence=0).to_series()
    samples = first.sample(1000, rng=0).to_numpy()
    energy = (
        np.linalg.norm(samples - test.states[:200].to_numpy()[:, None], axis=2).mean()
        - np.linalg.norm(np.diff(samples, axis=1), axis=2).mean() / 2
    )
    assert scores["rmse"] == pytest.approx(rmse(first.mean(), test.states[:200]))
    assert scores["coverage"] == coverage(first, test.states[:200])
    assert scores["energy_score"] == pytest.approx(energy, rel=0.02)
    exact = -gaussian_logs(test.states, *kalman(test.observations)).mean()
    assert report["scores"].sel(estimator="kalman decoder", metric="nll") == pytest.approx(exact, abs=0.03)
    assert report["scores"].sel(estimator="training marginal", metric="nll") > report["nll"] + 1
    assert abs(report["pit"].std() - 12**-0.5) < 0.02


def test_length_scale_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    inputs, centres = rng.normal(size=(2, 80)), rng.normal(size=(9, 2))
    targets, basis = np.sin(inputs) + rng.normal(0, 0.1, (2, 80)), Basis.linear(inputs, np.zeros(2, bool))

    def at(logs):
        design = Design(basis, inputs, np.arange(80) // 20, np.exp(logs[:2]))
        return loss_and_slope(design.with_basis(np.exp(logs[2:]), centres), targets)

    logs = np.array([0.3, -1.0, -0.4, 0.2])
    numeric = [(at(logs + nudge)[0] - at(logs - nudge)[0]) / 2e-5 for nudge in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(at(logs)[1], numeric, atol=1e-5)
