"""What a researcher does with embeddings and kernels: arithmetic, marginals, batches, and kernels of their own."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import kbfilter as kb

POINTS = np.random.default_rng(0).normal(size=(30, 3))


def embedding(seed, kernel=None):
    rng = np.random.default_rng(seed)
    return kb.Embedding(rng.normal(size=(8, 3)), rng.normal(size=8), kernel)


def cauchy(a, b):
    return 1 / (1 + cdist(a, b, "sqeuclidean"))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(-5, 5), st.floats(0.1, 5), st.integers(0, 99))
def test_arithmetic_acts_on_the_functions(p, q, seed):
    a, b = embedding(seed), embedding(seed + 1)
    np.testing.assert_allclose((np.float64(p) * a - b / q)(POINTS), p * a(POINTS) - b(POINTS) / q, atol=1e-12)
    np.testing.assert_allclose(sum([a, -b, b * 2])(POINTS), a(POINTS) + b(POINTS), atol=1e-12)
    assert (a - b).inner(a - b) == pytest.approx(a.mmd(b) ** 2)


def test_arithmetic_needs_one_space():
    with pytest.raises(kb.InputError, match="share a kernel"):
        embedding(0) + embedding(1, kb.LaplaceKernel())
    with pytest.raises(kb.InputError, match="same dimension"):
        embedding(0) + embedding(1).marginal(0)
    with pytest.raises(TypeError):
        embedding(0) * embedding(1)


def test_a_marginal_is_the_embedding_with_the_rest_integrated_out():
    whole = embedding(0, kb.GaussianKernel([0.5, 2.0, 1.0], period=[np.nan, np.nan, 3.0]))
    ticks = np.linspace(-15, 15, 601)
    integral = whole(np.c_[np.full(601, 0.3), ticks, np.full(601, 2.9)]).sum() * 0.05
    assert whole.marginal([2, 0])([2.9, 0.3])[0] == pytest.approx(integral / (2.0 * np.sqrt(np.pi)))
    assert whole.marginal(0).kernel == kb.GaussianKernel(0.5)
    for bad in (3, [0, 0], [0, -3], [], 0.5, "east"):
        with pytest.raises(kb.InputError, match="distinct indexes"):
            whole.marginal(bad)
    with pytest.raises(kb.InputError, match="kernel="):
        embedding(0, cauchy).marginal(0)
    assert embedding(0, cauchy).marginal(0, cauchy).points.shape == (8, 1)


@pytest.mark.parametrize("size", [1, 2])
def test_a_conditional_embedding_takes_many_inputs(size):
    inputs, outputs, asked = POINTS[:, :size], POINTS[:, 1:] ** 2, POINTS[:5, :size] + 0.1
    conditional = kb.ConditionalEmbedding(inputs, outputs, cauchy, ridge=0.01)
    weights = np.linalg.solve(cauchy(inputs, inputs) + 0.3 * np.eye(30), cauchy(inputs, asked)).T
    np.testing.assert_allclose([one.weights for one in conditional(asked.squeeze())], weights, atol=1e-5)
    np.testing.assert_allclose(conditional(asked[0]).weights, weights[0], atol=1e-5)
    np.testing.assert_allclose(conditional.mean(asked), weights @ outputs, atol=1e-5)
    assert conditional.expect(lambda y: y[:, 0], asked[0]) == pytest.approx(weights[0] @ outputs[:, 0], abs=1e-5)
    for bad in (POINTS, np.full(size, np.nan)):
        with pytest.raises(kb.InputError, match="one finite input"):
            conditional(bad)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("gaussian", "such as GaussianKernel"),
        (kb.LaplaceKernel, "not the class"),
        (lambda a: a, "it failed"),
        (lambda a, b: np.exp(-((a - b) ** 2).sum()), r"of shape \(\)"),
        (lambda a, b: cauchy(b, a), "of shape"),
        (lambda a, b: np.nan * cauchy(a, b), "finite"),
        (lambda a, b: cauchy(a, 2 * b), "symmetric"),
        (cdist, "positive definite"),
        (lambda a, b: 0 * cauchy(a, b), "is zero"),
        (kb.GaussianKernel([1, 2]), "3 dimensions"),
    ],
)
def test_a_bad_kernel_is_refused_with_the_reason(kernel, reason):
    with pytest.raises(kb.InputError, match=reason):
        kb.ConditionalEmbedding(POINTS, POINTS, kernel)
    for name in ("kernel", "state_kernel"):
        with pytest.raises(kb.InputError, match=f"^{name} .*{reason}"):
            kb.KernelBayesFilter("iw", **{name: kernel}).fit(POINTS, POINTS)


@pytest.mark.parametrize("given", [{"bandwidth": "wide"}, {"bandwidth": []}, {"bandwidth": None}, {"period": 0}])
def test_bad_settings_of_a_kernel_are_refused(given):
    with pytest.raises(kb.InputError):
        kb.GaussianKernel(**given)


def fitted(system, rule=None, **kernels):
    rule = kb.PublishedRule("iw", state_ridge=1e-3, observation_ridge=1e-2, **(rule or {}))
    return kb.KernelBayesFilter(rule, rng=0, **kernels).fit(*system.simulate(150, 0))


def test_a_bandwidth_that_is_given_is_kept_and_one_that_is_not_is_tuned():
    system, widths = kb.simulators.linear(), {"state_bandwidth": 1.0, "observation_bandwidth": 0.05}
    readings = system.simulate(30, 1).observations
    by_kernel = fitted(system, state_kernel=kb.GaussianKernel(1.0), kernel=kb.GaussianKernel(0.05))
    np.testing.assert_allclose(by_kernel.filter(readings).mean(), fitted(system, widths).filter(readings).mean())
    free = fitted(system, {"state_bandwidth": 1.0}, kernel=copy.deepcopy(kb.LaplaceKernel()))
    assert len(by_kernel.fitted.candidates) == 1 < len(free.fitted.candidates)
    with pytest.raises(kb.InputError, match="only one"):
        fitted(system, widths, kernel=kb.GaussianKernel(0.05))


@pytest.mark.parametrize("kernel", [kb.MaternKernel(0.8), cauchy])
def test_a_kernel_on_the_states_is_used_with_controls_and_saved(kernel, tmp_path):
    system = kb.simulators.growth()
    model = fitted(system, {"observation_bandwidth": 0.5}, state_kernel=kernel)
    states, *seen = system.simulate(100, 1)
    posterior = model.filter(*seen)
    assert (posterior.mean().to_numpy() - states.to_numpy()).std() < 0.8 * states.to_numpy().std()
    spread = system.simulate(150, 0).states.to_numpy().std()
    used = posterior.embedding(0).kernel(POINTS[:, :1] * spread, POINTS[:, 1:2] * spread)
    np.testing.assert_allclose(used, kernel(POINTS[:, :1], POINTS[:, 1:2]), atol=1e-6)
    model.save(tmp_path / "model.nc")
    np.testing.assert_array_equal(
        kb.load(tmp_path / "model.nc", state_kernel=kernel).filter(*seen).mean(), posterior.mean()
    )
