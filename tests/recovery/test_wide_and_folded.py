"""Gaussian atoms with many coordinates, angles and bounds, checked against samples drawn and folded here."""

import numpy as np
import pytest
from scipy import stats

import kbfilter as kb
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.recovery import boxes, marginals, masses, modes, moments
from kbfilter.recovery.cloud import Gaussians, Points
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import WIDTHS, Mix, Pending, Region, Widening
from kbfilter.recovery.scores import row_scores


def space_of(size, is_folded=True):
    """In turn: an angle, a coordinate between −1 and 1, one above 0, and a free one."""
    kind = np.arange(size) % 4 if is_folded else np.full(size, 3)
    low, high = np.array([-np.inf, -1, 0, -np.inf])[kind], np.array([np.inf, 1, np.inf, np.inf])[kind]
    return Space(np.zeros(size), np.ones(size), kind == 0, low, high)


def folded(points, space):
    points = np.where(space.angles, np.angle(np.exp(1j * points)), points)
    points = np.where(space.low == -1, np.arcsin(np.sin(points * np.pi / 2)) * 2 / np.pi, points)
    return np.where(space.low == 0, abs(points), points)


def correlated(rng, size, count, spread):
    roots = rng.normal(size=(1, count, size, size)) / np.sqrt(size) + rng.normal(size=(1, count, size, 1)) / np.sqrt(
        size
    )
    covariances = roots @ roots.mT + 0.3 * np.eye(size)
    sds = np.sqrt(np.diagonal(covariances, axis1=2, axis2=3))
    means = rng.uniform(0, 1, size) * np.where(np.arange(size) % 4, 1, 4) + rng.normal(0, spread, (1, count, size))
    return Mixture(
        rng.dirichlet(np.full(count, 5), 1), means, spread**2 * covariances / sds[..., None] / sds[..., None, :]
    )


def drawn(rng, mixture, space, count):
    parts = zip(mixture.means[0], mixture.covariances[0], rng.multinomial(count, mixture.weights[0]), strict=True)
    return folded(np.concatenate([rng.multivariate_normal(*part) for part in parts]), space)


def pending(cloud, space, widths=(0, 0, 1, 0, 0, 0, 0), lost=0.0):
    states = folded(np.random.default_rng(0).normal(size=(300, space.size)), space)
    region, steps = Region.around(states, space.angles, np.arange(300) % 3), len(cloud)
    widening = Widening(WIDTHS, np.array([widths], float))
    return Pending(
        (cloud,), Mix(np.ones((steps, 1)), np.ones((steps, 1))), widening, np.full(steps, lost), space, region, {}
    )


@pytest.mark.parametrize(("size", "count", "spread"), [(3, 2, 0.7), (8, 3, 0.4), (64, 1, 0.03), (64, 4, 0.05)])
def test_every_summary_agrees_with_samples(size, count, spread):
    rng, space = np.random.default_rng(size), space_of(size)
    mixture = correlated(rng, size, count, spread)
    density, samples = Density(mixture, space), drawn(rng, mixture, space, 40_000)
    mean = moments.mean(density)
    gaps = space.difference(samples, mean)
    sds = gaps.std(0)
    assert abs(np.where(space.angles, np.sin(gaps), gaps).mean(0) / sds).max() < 0.02
    assert abs((moments.covariance(density)[0] - gaps.T @ gaps / len(gaps)) / np.outer(sds, sds)).max() < 0.03
    np.testing.assert_allclose(moments.marginal_moments(density, 4, mean)[0], (gaps**4).mean(0), rtol=0.08)
    for level in (0.5, 0.9):
        box = boxes.box(density, level)[0]
        assert boxes.holds(space, box, samples).mean() == pytest.approx(level, abs=0.015)
        assert masses.probability(density, box[..., 0], box[..., 1]).item() == pytest.approx(level, abs=0.015)
    logs = density.log_density(samples[None, ::8])[0]
    assert moments.entropy(density).item() == pytest.approx(-logs.mean(), abs=0.05 * np.sqrt(size))
    assert density.log_density(modes.highest_peak(density)[:, None]).item() >= logs.max() - 1e-4
    assert all(np.isfinite(score).all() for score in row_scores(density, samples[:1], np.array([0.9])).values())


def test_a_folded_density_is_the_sum_over_all_images():
    rng, space = np.random.default_rng(0), space_of(3)
    mixture = correlated(rng, 3, 1, 0.8)
    points, normal = (
        drawn(rng, mixture, space, 50),
        stats.multivariate_normal(mixture.means[0, 0], mixture.covariances[0, 0]),
    )
    total = sum(
        normal.pdf(points * [1, flip, sign] + [2 * np.pi * turn, 4 * lap + 1 - flip, 0])
        for turn in range(-2, 3)
        for lap in range(-3, 3)
        for flip in (1, -1)
        for sign in (1, -1)
    )
    np.testing.assert_allclose(np.exp(Density(mixture, space).log_density(points[None])[0]), total, rtol=2e-3)


def test_sixty_four_coordinates_can_all_lie_against_their_bounds():
    space = Space(np.zeros(64), np.ones(64), np.zeros(64, bool), np.zeros(64), np.full(64, np.inf))
    density = Density(Mixture(np.ones((1, 1)), np.zeros((1, 1, 64)), np.eye(64)[None, None]), space)
    points = stats.halfnorm.rvs(size=(20, 64), random_state=0)
    np.testing.assert_allclose(density.log_density(points[None])[0], stats.halfnorm.logpdf(points).sum(1))
    assert moments.entropy(density).item() == pytest.approx(64 * stats.halfnorm.entropy())
    np.testing.assert_allclose(
        boxes.box(density, 0.9)[0][0], [[0, stats.halfnorm.ppf(0.9 ** (1 / 64))]] * 64, atol=0.01
    )


@pytest.mark.parametrize("size", [2, 64])
def test_merging_keeps_light_modes_apart(size):
    rng = np.random.default_rng(0)
    places = np.r_[np.zeros(26), [20] * 3, [-20] * 3]
    weights = np.r_[np.full(26, 0.94 / 26), np.full(6, 0.01)]
    means = places[:, None] * np.eye(size)[0] + rng.normal(0, 1 / np.sqrt(size), (32, size))
    whole = Mixture(weights[None], means[None], rng.uniform(0.5, 4, (1, 32, 1, 1)) * np.eye(size))
    reduced = whole.reduced(4)
    assert reduced.components == 4
    np.testing.assert_allclose(reduced.covariance(), whole.covariance(), atol=1e-9)
    found, mass = modes.modes(Density(reduced, space_of(size, is_folded=False)))
    np.testing.assert_allclose(np.sort(found[0, :, 0]), [-20, 0, 20], atol=1)
    np.testing.assert_allclose(mass[0], [0.94, 0.03, 0.03])


def test_components_a_turn_apart_merge_into_one_direction():
    mixture = Mixture(np.full((1, 2), 0.5), np.array([[[3.1], [-3.1]]]), np.full((1, 2, 1, 1), 0.01))
    merged = Gaussians(mixture).recover(space_of(1), 1)
    assert abs(merged.means.item()) == pytest.approx(np.pi) and merged.spreads.item() < 0.12


@pytest.mark.parametrize("spread", [1e-2, 1e-6])
def test_the_hedge_bounds_log_densities_and_shows_in_the_sd_only_when_lost(spread):
    space = space_of(2, is_folded=False)
    cloud = Gaussians(Mixture(np.ones((1, 1)), np.zeros((1, 1, 2)), np.diag([spread**2, 0.1])[None, None]))
    density = Density(pending(cloud, space).mixture, space)
    assert np.sqrt(moments.covariance(density)[0, 0, 0]) == pytest.approx(spread, rel=0.02)
    assert density.log_density(np.ones((1, 1, 2))).item() > -40
    assert pending(cloud, space, lost=0.5).mixture.variance().min() > 0.5


@pytest.mark.parametrize("widths", [(0, 0, 0.7, 0, 0.2, 0.1, 0), (0, 0.2, 0.7, 0, 0, 0, 0.1)])
def test_a_mean_clear_of_the_folds_needs_no_recovery_and_is_still_the_densitys(widths):
    rng, space = np.random.default_rng(0), space_of(4)
    centres = np.array([[3.14, 0.2, 1, 0], [-1, -0.3, 2, 5], [0, 0.99, 0.01, 0]])
    points = folded(centres[:, None] + rng.gamma(5, 0.005, (3, 500, 4)), space).mT
    cloud = Points(points, np.full((3, 500), 0.002), Resolution(np.full(4, 1e-3), np.full(4, 1e-2), 1.0, 500))
    clear = pending(cloud[:2], space, widths)
    assert np.isfinite(clear.mean()).all() and "mixture" not in vars(clear)
    whole = pending(cloud, space, widths)
    np.testing.assert_allclose(whole.mean(), moments.mean(Density(whole.mixture, space)), atol=1e-7)


def test_intervals_reach_a_bound_only_where_the_density_piles_up_and_stay_nested():
    mixture = Mixture(np.ones((3, 1)), np.array([[[0.0]], [[1.5]], [[6.0]]]), np.ones((3, 1, 1, 1)))
    density = Density(mixture, space_of(3).select(np.array([2])))
    ends = np.array([marginals.equal_intervals(density, mass)[:, 0] for mass in (0.2, 0.5, 0.7, 0.9)])
    expected = [[0, stats.halfnorm.ppf(0.9)], [0, stats.foldnorm.ppf(0.9, 1.5)], stats.norm.interval(0.9, 6)]
    np.testing.assert_allclose(ends[-1], expected, atol=1e-6)
    assert (np.diff(ends[..., 0], axis=0) <= 0).all() and (np.diff(ends[..., 1], axis=0) > 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_box_holds_a_state_that_rests_on_its_bound(seed):
    rng = np.random.default_rng(seed)
    for bounds, middle, rest in (((0, 100), 98, 100), ((0, 100), 2, 0), ((0.3, None), 1, 0.3)):
        points = rng.normal(middle, 4, 500).clip(*bounds)
        low, high = kb.recover(kb.Embedding(points), bounds={0: bounds}).credible_box(0.9).to_numpy().ravel()
        assert rest in (low, high)


def test_atoms_stop_on_a_bound_only_if_the_training_states_did():
    space = space_of(2).select(np.array([1]))
    stops = space.stops(np.linspace(-0.99, 1.5, 500).clip(max=1)[:, None])
    np.testing.assert_allclose(space.fold(np.array([[1.2], [-1.2]]), stops), [[1], [-0.8]])


def test_missing_values_and_empty_results_pass_through_folded_coordinates():
    points = np.random.default_rng(0).uniform(0, 1, (200, 3))
    posterior = kb.recover(kb.Embedding(points), periodic={0: 2}, bounds={1: (0, 1)})
    np.testing.assert_allclose(posterior.cdf({"x2": 0.5})[0], [np.nan, np.nan, 0.5], atol=0.1)
    assert np.isnan(posterior.log_density([[np.nan, 0.5, 0.5]])).all()
    empty = posterior.isel(time=[])
    for result in (empty.summary(), empty.modes(), empty.entropy(), empty.kurtosis(), empty.probability({"x1": 0.5})):
        assert result.sizes["time"] == 0
