"""The learners that regress a target on the history of some inputs."""

from dataclasses import astuple, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from kbfilter.regression.sequence.banks import Bank, Filtered, identified
from kbfilter.regression.sequence.forest import fit_forest
from kbfilter.regression.sequence.kernel import fit_kernel
from kbfilter.regression.sequence.learner import Runs, shares_by_covariance
from kbfilter.regression.sequence.linear import fit_linear
from kbfilter.regression.sequence.recurrent import HIDDEN, Network, fit_network

NOW = Bank.averages(np.ones(1))


def runs_of(inputs, targets):
    rows = np.arange(len(inputs))
    inputs, targets = (np.ascontiguousarray(part.reshape(len(rows), -1), np.float32) for part in (inputs, targets))
    return Runs(inputs, rows == 0, targets, *np.ones((2, len(rows))), rows * 8 // len(rows) % 4)


def unexplained(runs, fit):
    return runs.losses(fit.held_out).mean() / runs.targets.var()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.one_of(st.floats(-0.95, 0.95), st.complex_numbers(max_magnitude=0.95)), min_size=1, max_size=5))
def test_impulse_responses_are_orthonormal(poles):
    impulse = np.eye(1500, 1, dtype=np.float32)
    responses = Bank.orthonormal(poles)(impulse, impulse[:, 0] > 0)[0]
    assert responses.T @ responses == pytest.approx(np.eye(responses.shape[1]), abs=1e-4)


def test_a_resonance_is_identified_through_noise():
    rng, pole = np.random.default_rng(0), 0.99 * np.exp(0.6j)
    push = rng.normal(size=2000)
    runs = runs_of(push, lfilter([0, 0.1], np.poly([pole, pole.conjugate()]), push) + 0.2 * rng.normal(size=2000))
    assert abs(np.linalg.eigvals(identified(runs, 2).transition) - pole).min() < 0.003
    assert unexplained(runs, fit_linear(runs, identified(runs, 8))) < 0.08
    assert unexplained(runs, fit_linear(runs, Bank.laguerre(1, 16))) > 0.3


def test_an_opened_bank_starts_a_slow_channel_warm_and_a_quick_one_cold():
    rng, bank = np.random.default_rng(0), Bank.averages(np.array([10.0]))
    inputs = np.c_[lfilter([0.045], [1, -0.999], rng.normal(size=20_000)), rng.normal(size=20_000)]
    runs = runs_of(inputs, inputs[:, 0])
    warm, starts = bank(runs.inputs, runs.fresh)[0], np.ones(20_000, bool)
    plain, opened = ((own(runs.inputs, starts)[0] - warm).std(0) for own in (bank, bank.opened(runs)))
    assert opened[0] < 0.15 * plain[0] and opened[1] == pytest.approx(plain[1], rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_no_other_shares_err_less(seed):
    rng = np.random.default_rng(seed)
    products = np.cov(rng.normal(size=(4, 6)) + rng.normal(size=6))
    shares, others = shares_by_covariance(products), rng.dirichlet(np.full(4, 0.3), 5000)
    assert shares.min() >= 0 and shares.sum() == pytest.approx(1)
    assert shares @ products @ shares <= np.vecdot(others @ products, others).min() + 1e-9


def test_the_kernel_finds_the_two_channels_that_matter():
    inputs = np.random.default_rng(0).normal(size=(1200, 20))
    runs = runs_of(inputs, inputs[:, 3] * inputs[:, 7])
    assert unexplained(runs, fit_kernel(runs, NOW)) < 0.1


def test_a_forest_learns_a_threshold_and_ignores_a_drifting_channel():
    inputs = np.random.default_rng(0).normal(size=(1000, 4))
    runs = runs_of(inputs, inputs[:, 0] > 0.5)
    forest, _ = fit_forest(runs, runs.inputs)
    assert forest(np.float32([[0.2, 9, 0, 0], [0.8, 9, 0, 0]]))[:, 0] == pytest.approx([0, 1], abs=0.1)


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    shapes = (4, 2 * HIDDEN), (HIDDEN, 2 * HIDDEN), (HIDDEN + 1, HIDDEN), (2 * HIDDEN + 1, 2)
    network = Network(*(np.float32(rng.normal(0, 0.2, (1, *shape))) for shape in shapes))
    network.layer[0, -1] = rng.choice([-5, 5], HIDDEN)  # no rectifier is near its kink
    inputs, slopes, memory = (np.float32(rng.normal(size=shape)) for shape in ((9, 3, 4), (9, 3, 2), (3, HIDDEN)))
    fresh = rng.random((9, 3)) < 0.15
    gradient = network.gradient(inputs, fresh, network.forward(inputs, fresh, memory), slopes)
    parts = np.split(gradient, np.cumsum([part.size for part in astuple(network)])[:-1])
    for (name, weights), part in zip(vars(network).items(), parts, strict=True):
        nudge = np.float32(rng.normal(0, 0.002, weights.shape))
        up, down = (replace(network, **{name: weights + by}).forward(inputs, fresh, memory) for by in (nudge, -nudge))
        assert ((up.estimates - down.estimates) * slopes).sum() / 2 == pytest.approx(part @ nudge.ravel(), rel=0.01)


def test_the_network_learns_a_latch_that_no_linear_filter_has():
    rng = np.random.default_rng(0)
    pulses = rng.choice([-3, 0, 3], 2000, p=[0.03, 0.94, 0.03])
    runs = runs_of(pulses, np.sign(pulses[np.maximum.accumulate(np.arange(2000) * (pulses != 0))]))
    assert unexplained(runs, fit_network(runs, 0.05)) < 0.05
    assert unexplained(runs, fit_linear(runs, Bank.laguerre(10, 16))) > 0.25


def forest_learner(runs, bank):
    forest, held_out = fit_forest(runs, bank(runs.inputs, runs.fresh)[0])
    return Filtered(bank, forest), held_out


@pytest.mark.parametrize("fit", [fit_linear, fit_kernel, forest_learner])
def test_a_fold_is_estimated_without_its_own_targets(fit):
    rng = np.random.default_rng(0)
    runs = runs_of(rng.normal(size=(300, 10)), rng.normal(size=300))
    model, held_out = fit(runs, Bank.laguerre(2, 4))
    for fold, own in enumerate(runs.members):
        assert model.without(fold)(runs.inputs, runs.fresh, None)[0][own] == pytest.approx(held_out[own], abs=1e-3)
    assert runs.losses(held_out) > 0.95 * runs.targets.var()
