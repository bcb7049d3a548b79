"""The joint embedding as a sensor: a true density, right where the answer is known, and safe away from the data."""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import kbfilter as kb
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space, wrap
from kbfilter.models.examples import Examples
from kbfilter.models.joint.branch_fit import BranchShape
from kbfilter.models.joint.branches import assignment_shares, total_weight
from kbfilter.models.joint.groups import detection_sets, independent_groups, sorted_sets
from kbfilter.models.joint.layout import Layout
from kbfilter.models.joint.learning import learn_joint
from kbfilter.models.joint.patch_fit import PatchShape, pooled
from kbfilter.models.joint.sensor import JointSensor
from kbfilter.models.sensor import SensorBank

LINE = np.linspace(-1.5, 1.5, 61)[None]


def plain_space(size, angles=False):
    return Space(np.zeros(size), np.ones(size), np.full(size, angles), np.full(size, -np.inf), np.full(size, np.inf))


def fitted(shape, x, y, width=None, angles=False, counts=False):
    """One shape of sensor, on data that is taken to be in standard units already."""
    size, rng = y.shape[1], np.random.default_rng(0)
    layout = Layout.fit(
        x, y, np.arange(size).reshape(-1, width or size), plain_space(size, angles), np.full(size, counts)
    )
    fits = [shape.fit(layout, x, layout.read(y), rng) for _ in range(3 if isinstance(shape, PatchShape) else 1)]
    return JointSensor(np.arange(x.shape[1]), np.zeros(x.shape[1], bool), pooled(fits) if fits[1:] else fits[0], ())


def logs(sensor, points, observations):
    return sensor.log_likelihood(sensor.respond(np.array(points, float)), np.array(observations, float))


def examples_of(x, y):
    rows = Rows(y.astype(np.float32), np.zeros((len(x), 0)), np.r_[np.inf, np.ones(len(x) - 1)], np.arange(len(x)))
    return Examples(x, rows, plain_space(x.shape[1]), plain_space(y.shape[1]), np.zeros(y.shape[1], bool))


def states(count, seed=0, size=1):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1.7, 1.7, (count, size)), rng


def waves(x, samples=6):
    phases = (1.5 + 0.6 * x[:, :1]) * np.arange(samples)
    return np.stack([np.cos(phases), np.sin(phases)], 2)


def tone(x, rng):
    return (waves(x) @ rng.standard_normal((len(x), 2, 1)))[..., 0] + 0.4 * rng.standard_normal((len(x), 6))


def exact_tone(observations):
    covariances = waves(LINE.T) @ waves(LINE.T).mT + 0.16 * np.eye(6)
    return np.array([stats.multivariate_normal(cov=one).logpdf(observations) for one in covariances]).T


def divergence(exact, learned):
    """The mean KL divergence between the posteriors that two likelihoods (row, point) give under a flat prior."""
    exact, learned = (part - logsumexp(part, 1, keepdims=True) for part in (exact, learned))
    return (np.exp(exact) * (exact - learned)).sum(1).mean()


def cluttered(x, rng):
    """Two crossing curves, each missed one time in five, and one more false detection, in no order."""
    true = rng.normal(np.c_[x, 0.5 * x**2 - 0.6], 0.1)
    found = np.where(rng.random(true.shape) < 0.8, true, rng.normal(0, 1.3, true.shape))
    return rng.permuted(np.c_[found, rng.normal(0, 1.3, len(x))], axis=1)


def exact_cluttered(observations):
    clutter = stats.norm.pdf(observations, 0, 1.3)[..., None]
    a, b = (0.8 * stats.norm.pdf(observations[..., None], f, 0.1) + 0.2 * clutter for f in (LINE, 0.5 * LINE**2 - 0.6))
    return np.log(sum(a[:, i] * b[:, j] * clutter[:, k] for i, j, k in itertools.permutations(range(3))) / 6)


@cache
def two_channel_sensor(kind):
    x, rng = states(600)
    y = rng.normal(np.c_[x, np.sin(2 * x)] * rng.choice([-1, 1], (len(x), 1)), 0.25)
    shape = PatchShape(8, True) if "patches" in kind else BranchShape(2, 2.0)
    return fitted(shape, x, y, 1 if "detections" in kind else 2)


KINDS = ["patches", "branches", "patches of detections", "branches of detections"]
TICKS = np.linspace(-6, 6, 121)
PLANE = np.stack(np.meshgrid(TICKS, TICKS, indexing="ij"), -1).reshape(-1, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_a_density_whose_marginals_moments_and_samples_agree(kind):
    sensor, point = two_channel_sensor(kind), np.array([[0.7]])
    mass = np.exp(logs(sensor, point, PLANE)[:, 0]) * 0.1**2
    assert mass.sum() == pytest.approx(1, abs=0.003)
    mean, (centre, spread) = mass @ PLANE, sensor.moments(point)
    np.testing.assert_allclose(centre[:, 0], mean, atol=0.01)
    np.testing.assert_allclose(spread[:, 0] ** 2, mass @ (PLANE - mean) ** 2, rtol=0.02)
    drawn = sensor.sample(point.repeat(4000, 1), np.random.default_rng(0))
    np.testing.assert_allclose(np.cov(drawn), np.cov(PLANE.T, aweights=mass), atol=0.06)
    first = np.exp(logs(sensor, point, np.c_[TICKS, np.full(121, np.nan)])[:, 0]) * 0.1
    assert first.sum() == pytest.approx(1, abs=0.003)
    if kind != "branches of detections":  # there, one detection fewer makes each branch's absence likelier
        np.testing.assert_allclose(first, mass.reshape(121, 121).sum(1), atol=2e-4)
    np.testing.assert_allclose(logs(sensor, LINE, [[np.nan, np.nan]]), 0, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_far_states_and_wild_readings_decide_nothing(kind):
    sensor = two_channel_sensor(kind)
    far = logs(sensor, [[-1e30, -1e4, 40, 1e30]], [[0.5, 0.8]])
    assert np.isfinite(far).all() and far.max() < logs(sensor, [[0.5]], [[0.5, 0.8]])[0, 0]
    wild = logs(sensor, LINE, [[30, -30], [1e30, 1e30]])
    assert np.isfinite(wild).all() and wild.max() < -100 and np.ptp(wild[0]) < 12


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_the_sum_over_assignments_equals_listing_them(detections, branches, seed):
    weights = np.random.default_rng(seed).random((detections, branches + 1, 1))
    totals = np.zeros(weights.shape)
    for chosen in itertools.product(range(branches + 1), repeat=detections):
        if all(chosen.count(branch) <= 1 for branch in range(1, branches + 1)):
            totals[range(detections), chosen] += weights[range(detections), chosen].prod()
    np.testing.assert_allclose(total_weight(weights), totals[0].sum())
    np.testing.assert_allclose(assignment_shares(weights), totals / totals[0].sum())


def test_a_frequency_is_read_from_correlations_alone_and_factors_help():
    x, rng = states(1200)
    y, test = tone(x, rng), tone(rng.uniform(-1.4, 1.4, (200, 1)), rng)
    few, full = (
        divergence(exact_tone(test), logs(fitted(PatchShape(12, False, f), x, y), LINE, test)) for f in (2, None)
    )
    assert few < 0.1 and few < full


def test_it_learns_when_no_row_is_complete():
    x, rng = states(1500)
    y, test = tone(x, rng), tone(rng.uniform(-1.4, 1.4, (200, 1)), rng)
    y[np.arange(len(y)), rng.integers(6, size=len(y))] = np.nan
    assert divergence(exact_tone(test), logs(fitted(PatchShape(12, False, 2), x, y), LINE, test)) < 0.1


def test_detections_in_clutter_get_nearly_their_exact_density():
    x, rng = states(800)
    test = cluttered(rng.uniform(-1.4, 1.4, (200, 1)), rng)
    sensor = fitted(BranchShape(2, 4.0), x, cluttered(x, rng), 1)
    assert divergence(exact_cluttered(test), logs(sensor, LINE, test)) < 0.03
    assert abs(exact_cluttered(test) - logs(sensor, LINE, test)).mean() < 0.15
    tiled = replace(sensor, atoms=sensor.atoms.tiled(x))
    assert tiled.atoms.tiling and abs(logs(tiled, LINE, test) - logs(sensor, LINE, test)).mean() < 0.05


@pytest.mark.parametrize("way", [1, -1])
def test_sorted_detections_are_found_normalised_and_drawn_in_order(way):
    x, rng = states(800)
    y = way * np.sort(way * rng.normal(np.c_[x, -x], 0.4), 1)
    assert [tables[0].tolist() for tables in sorted_sets(np.c_[y, 9 + x])] == [[[0], [1]]]
    sensor, in_order = fitted(BranchShape(2, 4.0), x, y, 1), PLANE[way * np.diff(PLANE)[:, 0] > 0]
    assert np.exp(logs(sensor, [[1.2]], in_order)).sum() * 0.1**2 == pytest.approx(1, abs=0.01)
    assert (way * np.diff(sensor.sample(LINE, rng), axis=0) > 0).all()


def test_an_angle_has_no_seam():
    x, rng = states(1000)
    sensor = fitted(PatchShape(6, True), x, wrap(rng.normal(2.5 * x, 0.3)), angles=True)
    circle = np.linspace(-np.pi, np.pi, 200, endpoint=False)[:, None]
    learned = np.exp(logs(sensor, LINE, circle)) * 2 * np.pi / 200
    exact = stats.norm.pdf(wrap(circle - 2.5 * LINE), 0, 0.3) * 2 * np.pi / 200
    assert abs(learned - exact).sum(0).max() < 0.3
    assert abs(wrap(sensor.moments(LINE)[0] - 2.5 * LINE)).max() < 0.15


def test_counts_get_a_mass():
    x, rng = states(1500)
    sensor = fitted(PatchShape(8), x, np.c_[rng.poisson(np.exp(x)), rng.random(x.shape) < 0.5 + x / 4], counts=True)
    grid = np.array(list(itertools.product(range(25), range(2))))
    mass = np.exp(logs(sensor, [[0.5]], grid))[:, 0]
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert abs(mass - stats.poisson.pmf(grid[:, 0], np.exp(0.5)) * stats.bernoulli.pmf(grid[:, 1], 0.625)).sum() < 0.2


def test_many_channels_are_cut_to_the_directions_that_matter():
    x, rng = states(1200)
    mean, spread = rng.normal(0, 0.3, (2, 150))

    def seen(x):
        return x * mean + np.exp(x) * rng.standard_normal(x.shape) * spread + rng.standard_normal((len(x), 150))

    sensor, test = fitted(PatchShape(6), x, seen(x)), seen(rng.uniform(-1.4, 1.4, (60, 1)))
    assert sensor.atoms.layout.directions.shape[1] < 15
    test[:, ::3] = np.nan
    kept = np.isfinite(test[0])
    exact = np.array(
        [
            stats.multivariate_normal(
                at * mean[kept], np.eye(100) + np.exp(2 * at) * np.outer(spread[kept], spread[kept])
            ).logpdf(test[:, kept])
            for at in LINE[0]
        ]
    ).T
    learned = logs(sensor, LINE, test)
    assert divergence(exact, learned) < 0.15
    assert abs(exact.max(1) - learned.max(1)).mean() < 2


def test_tied_channels_and_unordered_detections_are_told_apart():
    x, rng = states(1500)
    y = np.c_[tone(x, rng), 5 + cluttered(x, rng), rng.normal(3 * x, 0.3)]
    groups = [group.tolist() for group in independent_groups(x, y)]
    assert [0, 1, 2, 3, 4, 5] in groups and [9] in groups
    assert [[6], [7], [8]] in [table.tolist() for tables in detection_sets(x, y) for table in tables]


def test_only_the_channels_and_coordinates_that_need_it_get_it():
    x, rng = states(1100, size=2)
    ordinary = rng.normal(x[:, 1:] ** 2, 0.3)
    examples = examples_of(x, np.c_[ordinary, cluttered(x[:, :1], rng)])
    (sensor,) = learn_joint(examples, 0, SensorBank.fit(examples))
    assert sensor.atoms.layout.channels.tolist() == [[1], [2], [3]] and sensor.coordinates.tolist() == [0]
    examples = examples_of(x, ordinary)
    assert not learn_joint(examples, 0, SensorBank.fit(examples))


def test_a_fold_does_not_learn_from_its_own_rows():
    x, rng = states(400)
    examples = examples_of(x, x)
    (sensor,) = learn_joint(examples_of(x, rng.normal(x + 3 * (examples.folds == 1)[:, None], 0.2)), 0)
    assert logs(sensor.without(1), [[0]], [[3]]) < logs(sensor, [[0]], [[3]]) - 2


def wander(steps, seed):
    rng, x = np.random.default_rng(seed), np.zeros((steps, 1))
    for t in range(1, steps):
        x[t] = 0.95 * x[t - 1] + rng.normal(0, 0.25)
    return x, tone(x, rng)


def exact_error(x, y):
    """The RMSE of a grid filter on the true model."""
    moves, belief, means = stats.norm.pdf(LINE.T, 0.95 * LINE, 0.25), np.ones(LINE.size), []
    for likelihood in np.exp(exact_tone(y)):
        belief = likelihood * (moves @ belief)
        belief /= belief.sum()
        means.append(LINE @ belief)
    return np.sqrt(((means - x) ** 2).mean())


@pytest.mark.slow
def test_the_default_tracks_a_simulated_tone_smooths_notices_a_change_and_is_stored(tmp_path):
    motion, (x, y) = kb.GaussianModel(lambda x, u: 0.95 * x, 0.25**2), wander(200, 1)
    model = kb.KernelBayesFilter(transition=motion, sensor=kb.Simulator(tone), atoms=200, rng=0).fit(wander(1100, 0)[0])
    assert "joint" in repr(model)
    filtered, smoothed = (np.sqrt(((run(y).mean().to_numpy() - x) ** 2).mean()) for run in (model.filter, model.smooth))
    assert smoothed < filtered < 1.2 * exact_error(x, y)
    model.save(tmp_path / "model.nc")
    np.testing.assert_array_equal(
        kb.load(tmp_path / "model.nc", transition=motion).filter(y).mean(), model.filter(y).mean()
    )
    # Every channel keeps its own distribution, and only the ties between them go.
    shuffled = np.random.default_rng(0).permuted(y, axis=0)
    usual, changed = (model.filter(rows).diagnostics()["surprise"].mean() for rows in (y, shuffled))
    assert abs(usual) < 0.3 and changed > 0.8  # in standard deviations


def test_the_rule_takes_no_sensor_density():
    with pytest.raises(kb.InputError, match="learns the sensor"):
        kb.KernelBayesFilter(rule="joint", sensor=kb.GaussianModel(lambda x: x, 1.0))
