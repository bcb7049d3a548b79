import numpy as np
import pytest
from references import gram
from scipy import integrate, stats

import kbfilter as kb


@pytest.fixture
def normal():
    """Quantiles of N(1, 2²), as equally weighted atoms."""
    return kb.Embedding(stats.norm.ppf((np.arange(4000) + 0.5) / 4000, 1, 2))


@pytest.mark.parametrize("kind", [kb.GaussianKernel, kb.LaplaceKernel, kb.MaternKernel])
def test_kernels_are_positive_definite_and_periodic(kind):
    points = np.random.default_rng(0).uniform(0, 360, (60, 2))
    kernel = kind([200, 50], period=[360, np.nan])
    assert np.linalg.eigvalsh(kernel(points, points)).min() > -1e-10
    np.testing.assert_allclose(kernel(points + np.array([720, 0]), points), kernel(points, points), atol=1e-7)


def test_blurred_kernel_is_the_average_over_noise():
    rng, kernel, covariance = np.random.default_rng(0), kb.GaussianKernel([1, 2]), np.array([[0.5, 0.3], [0.3, 1]])
    a, b = rng.normal(size=(4, 2)), rng.normal(size=(1, 2))
    sampled = kernel(a, rng.multivariate_normal(b[0], covariance, 200_000)).mean(1)
    np.testing.assert_allclose(kernel.blurred(a, b, covariance)[:, 0], sampled, atol=3e-3)


def test_mmd_between_gaussians_has_its_closed_form(normal):
    def inner(gap, variance):
        return np.exp(-(gap**2) / (1 + 2 * variance)) / np.sqrt(1 + 2 * variance)

    shifted = kb.Embedding(normal.points + 1.5)
    assert normal.mmd(shifted) == pytest.approx(np.sqrt(2 * inner(0, 8) - 2 * inner(1.5, 8)), rel=1e-3)
    with pytest.raises(kb.InputError, match="share a kernel"):
        normal.inner(kb.Embedding([0], kernel=kb.GaussianKernel(2)))


def test_estimators_agree_with_the_distribution(normal):
    assert normal.expect(np.cos)[0] == pytest.approx(np.cos(1) * np.exp(-2), abs=1e-3)
    assert normal.moment(3)[0] == pytest.approx(stats.norm(1, 2).moment(3), rel=2e-3)
    assert normal.probability(lower=2) == pytest.approx(stats.norm.sf(2, 1, 2), abs=1e-3)
    assert normal.probability(-1, 1) == pytest.approx(0.3413, abs=1e-3)
    assert normal.density([0.0], bandwidth=1)[0] == pytest.approx(stats.norm.pdf(0, 1, np.sqrt(4.5)), rel=1e-3)
    assert normal.density([0.0])[0] == pytest.approx(stats.norm.pdf(0, 1, 2), rel=5e-3)
    assert normal.preimage()[0] == pytest.approx(1, abs=1e-3)


def test_shape_moments_match_scipy():
    points = np.random.default_rng(0).gamma(2, size=(500, 2))
    embedding = kb.Embedding(points)
    np.testing.assert_allclose(embedding.skewness(), stats.skew(points))
    np.testing.assert_allclose(embedding.kurtosis(), stats.kurtosis(points))
    assert embedding.moment([1, 1], central=True) == pytest.approx(np.cov(points.T, bias=True)[0, 1])


@pytest.mark.parametrize("smoother", ["gaussian", "logistic", "bump"])
def test_smoothers_keep_the_total_weight(smoother):
    embedding = kb.Embedding([0, 1, 2], [-0.2, 1.0, 0.1])
    grid = np.linspace(-15, 15, 6001)
    assert integrate.trapezoid(embedding.density(grid, 0.5, smoother), grid) == pytest.approx(0.9)


def test_signed_weights_are_left_as_they_are():
    embedding = kb.Embedding([0, 1, 2], [-0.2, 1.4, -0.2])
    assert embedding.covariance().item() == pytest.approx(-0.4)
    assert embedding.probability(upper=0.5) == pytest.approx(-0.2)


def test_mixture_fit_finds_a_true_mixture():
    rng = np.random.default_rng(0)
    points = np.r_[rng.normal(-2, 0.5, 900), rng.normal(2, 0.5, 2100)]
    fit = kb.Embedding(rng.permutation(points)).mixture_fit(0.5)
    grid = np.linspace(-4, 4, 50)
    truth = 0.3 * stats.norm.pdf(grid, -2, 0.5) + 0.7 * stats.norm.pdf(grid, 2, 0.5)
    np.testing.assert_allclose(fit.density(grid, 0.5 * np.sqrt(2)), truth, atol=0.03)


def test_low_rank_features_reproduce_the_gram_matrix():
    points = np.random.default_rng(0).normal(size=(500, 2))
    features = kb.LowRankFeatures.fit(points, kb.GaussianKernel(2), tolerance=1e-9)
    assert features.rank < 120
    np.testing.assert_allclose(features(points) @ features(points).T, gram(points, points, 2), atol=1e-6)


def test_conditional_weights_match_dense_algebra():
    rng = np.random.default_rng(0)
    inputs, outputs = rng.normal(size=(2, 40, 2))
    conditional = kb.ConditionalEmbedding(inputs, outputs, kb.GaussianKernel(0.8), ridge=0.01)
    dense = np.linalg.solve(gram(inputs, inputs, 0.8) + 0.4 * np.eye(40), gram(inputs, [[0.1, 0.2]], 0.8))
    np.testing.assert_allclose(conditional([0.1, 0.2]).weights, dense[:, 0], atol=1e-9)


@pytest.mark.parametrize("importance_weighted", [False, True])
def test_sum_rule_and_bayes_rule_agree_with_gaussian_algebra(importance_weighted):
    rng = np.random.default_rng(0)
    states = rng.normal(0, 2, 3000)
    readings, prior = rng.normal(states, 1), kb.Embedding(rng.normal(1, 1, 3000))
    kernel = kb.GaussianKernel(1.5)
    marginal = kb.sum_rule(kb.ConditionalEmbedding(states, readings, kernel, ridge=1e-4), prior).normalised()
    assert (marginal.mean().item(), marginal.covariance().item()) == pytest.approx((1, 2), abs=0.12)
    rule = kb.KernelBayesRule(states, readings, kernel, kernel, 1e-4, 2e-3, importance_weighted)
    posterior = rule(prior, 0.0).normalised()
    assert (posterior.mean().item(), posterior.covariance().item()) == pytest.approx((0.5, 0.5), abs=0.08)


@pytest.mark.parametrize(
    "build",
    [
        lambda: kb.Embedding([1, 2], [1]),
        lambda: kb.Embedding([1, np.nan]),
        lambda: kb.Embedding([]),
        lambda: kb.GaussianKernel(0),
        lambda: kb.Embedding([[1, 2]]).density([[1, 2, 3]]),
        lambda: kb.recover([kb.Embedding([1, 2], [1, -1])]),
    ],
)
def test_bad_embeddings_are_refused(build):
    with pytest.raises(kb.InputError):
        build()
