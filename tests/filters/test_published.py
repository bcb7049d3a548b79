import numpy as np
import pytest
from references import coverage, gram, rmse

import kbfilter as kb
from kbfilter import simulators

WIDTH, READING_WIDTH, EPSILON, RIDGE = 0.6, 0.7, 1e-2, 5e-2


def dense_filter(name, states, readings, new_readings):
    """The textbook's n-by-n recursion, on standardised data."""
    new_readings = (new_readings - readings.mean(0)) / readings.std(0)
    states, readings = ((part - part.mean(0)) / part.std(0) for part in (states, readings))
    atoms, successors, readings = states[:-1], states[1:], readings[:-1]
    count = len(atoms)
    of_states, of_readings, eye = gram(atoms, atoms, WIDTH), gram(readings, readings, READING_WIDTH), np.eye(count)
    inverse = np.linalg.inv(of_states + count * EPSILON * eye)
    prior, steps = np.full(count, 1 / count), []
    for similar in gram(new_readings, readings, READING_WIDTH):
        if name == "kbr":
            scaled = prior[:, None] * of_readings
            weights = scaled @ np.linalg.solve(scaled @ scaled + RIDGE**2 * eye, prior * similar)
        else:
            root = np.sqrt(prior.clip(0))
            weights = root * np.linalg.solve(np.outer(root, root) * of_readings + RIDGE * eye, root * similar)
        steps.append(weights / weights.sum())
        prior = inverse @ gram(atoms, successors, WIDTH) @ inverse @ of_states @ steps[-1]
        prior /= prior.sum()
    return steps


@pytest.mark.parametrize("name", ["kbr", "iw"])
def test_full_rank_matches_the_dense_textbook_filter(name):
    train, test = simulators.rotation().simulate(80, 0), simulators.rotation().simulate(12, 1)
    rule = kb.PublishedRule(name, WIDTH, READING_WIDTH, EPSILON, RIDGE, rank=80)
    posterior = kb.KernelBayesFilter(rule, rng=0).fit(*train).filter(test.observations)
    dense = dense_filter(name, *(part.to_numpy() for part in (*train[:2], test.observations)))
    for t, weights in enumerate(dense):
        # Observations cross the boundary in single precision.
        np.testing.assert_allclose(posterior.embedding(t).weights, weights[weights != 0], atol=2e-6)


@pytest.mark.parametrize("name", ["kbr", "iw"])
@pytest.mark.parametrize(("system", "published"), [(simulators.rotation(), 0.049), (simulators.oscillator(), 0.058)])
@pytest.mark.slow
def test_published_benchmarks(name, system, published):
    test = system.simulate(10_000, 1)
    posterior = kb.KernelBayesFilter(name, rng=0).fit(*system.simulate(800, 0)).filter(test.observations)
    assert rmse(posterior.mean(), test.states) ** 2 < 1.05 * published
    assert 0.86 < coverage(posterior.isel(time=slice(2500)), test.states[:2500]) < 0.95


def test_kalman_rule_beats_the_raw_sensor():
    system = simulators.rotation()
    test = system.simulate(1000, 1)
    posterior = kb.KernelBayesFilter("kalman", rng=0).fit(*system.simulate(800, 0)).filter(test.observations)
    assert rmse(posterior.mean(), test.states) < 0.85 * rmse(test.observations, test.states)


def cauchy(a, b):
    return 1 / (1 + ((a[:, None] - b) ** 2).sum(2))


@pytest.mark.parametrize("kernel", [kb.LaplaceKernel(), kb.MaternKernel(), cauchy])
def test_other_kernels_track_and_survive_saving(kernel, tmp_path):
    system = simulators.rotation()
    test = system.simulate(300, 1)
    model = kb.KernelBayesFilter("iw", kernel=kernel, rng=0).fit(*system.simulate(400, 0))
    means = model.filter(test.observations).mean()
    assert rmse(means, test.states) < 0.9 * rmse(test.observations, test.states)
    model.save(tmp_path / "model.nc")
    if kernel is cauchy:
        with pytest.raises(kb.InputError, match="kernel="):
            kb.load(tmp_path / "model.nc")
    np.testing.assert_array_equal(kb.load(tmp_path / "model.nc", kernel=kernel).filter(test.observations).mean(), means)
