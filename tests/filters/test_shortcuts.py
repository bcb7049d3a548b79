"""Each quick way of doing something gives what the plain way does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import signal, stats

import kbfilter as kb
from kbfilter.core.arrays import systematic_indices
from kbfilter.filters.retired.history import running_average


@pytest.mark.parametrize("case", ["known", "unknown", "larger than in training"])
def test_a_lattice_with_a_control_matches_the_kalman_filter(case):
    sensor = kb.simulators.gaussian(lambda x: x, 0.5)
    system = kb.simulators.System(
        {"x": 0}, lambda x, u: 0.9 * x + u, 0.3, sensor, lambda t, x, u, rng: rng.normal(0, 0.5, 1)
    )
    model = kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0))
    assert "lattice" in model.candidates_["share"].idxmax()
    rng = np.random.default_rng(1)
    controls = rng.normal(0, 0.5, 200) + 3 * (case == "larger than in training") * (np.arange(200) % 40 == 20)
    readings = signal.lfilter([1], [1, -0.9], controls + rng.normal(0, 0.3, 200)) + rng.normal(0, 0.5, 200)
    is_hidden = (case == "unknown") & (np.arange(200) % 3 == 0)
    mean, variance, exact = 0.0, 1.8, []
    for t in range(200):
        if t:
            mean, variance = 0.9 * mean + controls[t] * ~is_hidden[t], 0.81 * variance + 0.09 + 0.25 * is_hidden[t]
        gain = variance / (variance + 0.25)
        mean, variance = mean + gain * (readings[t] - mean), (1 - gain) * variance
        exact.append((mean, variance**0.5))
    posterior = model.filter(readings, np.where(is_hidden, np.nan, controls))
    errors = np.c_[posterior.mean(), posterior.std()] - exact
    assert np.sqrt((errors**2).mean(0)).max() < 0.04


def test_a_lattice_tells_apart_the_positions_of_a_switch():
    """The effect is not linear in the position, and flat at the commonest one."""
    sensor = kb.simulators.gaussian(lambda x: x, 1.0)
    system = kb.simulators.System(
        {"x": 0}, lambda x, u: 0.8 * x + 2 * u**2, 0.3, sensor, lambda t, x, u, rng: rng.choice([-1, *[0] * 30, 1], 1)
    )
    train, test = system.simulate(2000, 0), system.simulate(1000, 1)
    quick, plain = (kb.KernelBayesFilter("residual", atoms=atoms, rng=0).fit(*train) for atoms in (None, 2048))
    assert "lattice" in quick.candidates_["share"].idxmax()
    assert abs(quick.filter(*test[1:]).mean() - plain.filter(*test[1:]).mean()).max() < 0.15


@pytest.mark.parametrize("seed", range(5))
def test_resampling_gives_each_atom_its_due_to_within_one_copy(seed):
    rng = np.random.default_rng(seed)
    weights = (rng.exponential(size=500) ** 4 * (rng.random(500) < 0.7) * 10.0 ** (-4 * seed)).astype(np.float32)
    copies = np.bincount(systematic_indices(weights, 300, rng.random()), minlength=500)
    assert copies.sum() == 300 and abs(copies - 300 * weights / weights.sum()).max() < 1


def test_a_running_average_matches_pandas():
    values = np.random.default_rng(0).normal(size=(50, 3))
    expected = pd.DataFrame(values).ewm(alpha=0.2, adjust=False).mean()[1:]
    np.testing.assert_allclose(running_average(values[1:], 0.2, values[0]), expected)


def test_a_long_result_answers_as_each_of_its_steps_does_alone():
    """A long result is worked through in groups of like steps, and out of order."""
    rng = np.random.default_rng(0)
    clouds = [rng.normal(12 * rng.integers(count, size=600), 1) for count in (1, 4, 2, 1, 6, 3)]
    short = kb.recover([kb.Embedding(cloud) for cloud in clouds])
    steps = rng.integers(len(clouds), size=3000)
    long, path = short.isel(time=steps), rng.normal(size=len(clouds))
    np.testing.assert_allclose(long.log_density(path[steps]), short.log_density(path)[steps])
    for ask in (
        lambda posterior: posterior.modes()["location"],
        lambda posterior: posterior.map(),
        lambda posterior: posterior.credible_box(),
        lambda posterior: posterior.entropy(),
        lambda posterior: posterior.highest_density_region()["pieces"],
    ):
        np.testing.assert_allclose(ask(long), ask(short)[steps], atol=1e-3)
    np.testing.assert_allclose(short.entropy()[0], stats.norm.entropy(), atol=0.1)


def test_the_kalman_rule_gives_the_same_results_whatever_it_has_run_before():
    system = kb.simulators.linear()
    model = kb.KernelBayesFilter(kb.PublishedRule("kalman", 1.0, 1.0, 1e-3, 1e-2), rng=0).fit(*system.simulate(300, 0))
    runs = [system.simulate(150, seed).observations for seed in range(1, 5)]
    runs[1].iloc[::7] = np.nan
    alone = [copy.deepcopy(model).filter(run).mean() for run in runs]
    with ThreadPoolExecutor(4) as pool:
        for together, expected in zip(pool.map(lambda run: model.filter(run).mean(), runs), alone, strict=True):
            xr.testing.assert_allclose(together, expected, atol=1e-5)


def test_results_do_not_share_their_labels(growth):
    model, test = growth
    posterior = model.filter(test.observations[:3], test.controls[:3])
    first = posterior.mean()
    first.attrs["note"] = first["state"].attrs["note"] = "mine"
    assert not posterior.mean().attrs and not posterior.mean()["state"].attrs
