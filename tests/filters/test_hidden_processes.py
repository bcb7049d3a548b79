"""Sums of first-order processes, against conditioning their whole joint Gaussian at once."""

import numpy as np
import pytest
from scipy.signal import lfilter

from kbfilter.filters.decoder.errors import HiddenErrors, prior_as_readings
from kbfilter.regression.processes import Moments, Processes

ROWS, PERSISTENCE = 14, np.array([0.0, 0.7, 0.98, 0.9, 0.9])


def joint(loadings, persistence, elapsed):
    """The covariance of every (row, series), flattened, for `loadings` (row, series, hidden)."""
    times = elapsed.cumsum()
    kept = persistence ** abs(times[:, None] - times)[..., None]
    return np.einsum("tih,tsh,sjh->tisj", loadings, kept, loadings).reshape(2 * len(times), -1)


def conditioned(covariance, values, rows):
    """Given the values in so many first rows: the means (row, series) and the covariance of them all."""
    given = np.flatnonzero(np.isfinite(values[:rows].ravel()))
    gains = np.linalg.solve(covariance[np.ix_(given, given)], covariance[given]).T
    return (gains @ values.ravel()[given]).reshape(values.shape), covariance - gains @ covariance[given]


def made_up(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((ROWS, 2)) < 0.7, np.nan, rng.normal(size=(ROWS, 2)))
    return rng, values, rng.choice([0.3, 1.0, 2.0], ROWS)


@pytest.fixture
def no_typos(monkeypatch):
    """Then the errors are jointly Gaussian."""
    monkeypatch.setattr("kbfilter.filters.decoder.errors.TYPO", 0.0)


def hidden_errors(seed):
    rng, known, elapsed = made_up(seed)
    errors = HiddenErrors(rng.normal(size=(2, 3)), PERSISTENCE, *rng.random((2, ROWS, 2)), elapsed, known)
    return errors, joint(np.array([errors.loadings(t) for t in range(ROWS)]), PERSISTENCE, elapsed)


@pytest.mark.parametrize("seed", range(3))
def test_gaps_are_filled_with_the_conditional_mean(seed):
    rng, values, elapsed = made_up(seed)
    model = Processes(rng.normal(size=(2, 5)), PERSISTENCE, np.array([0.1, 0.3]))
    covariance = joint(np.tile(model.loadings, (ROWS, 1, 1)), PERSISTENCE, elapsed) + np.diag(
        np.tile(model.noise, ROWS)
    )
    tracked = model.track(Moments.stationary(5), values, elapsed, np.arange(2))[0]
    for t in range(ROWS):
        means, left = conditioned(covariance, values, t + 1)
        assert tracked.filled[t] == pytest.approx(means[t])
        assert tracked.filled_variances[t] == pytest.approx(left.diagonal()[2 * t : 2 * t + 2], abs=1e-9)


def test_a_slow_series_is_told_from_a_fast_one_that_it_is_mixed_with():
    rng = np.random.default_rng(0)
    slow, fast = lfilter([0.14], [1, -0.99], rng.normal(size=6000)), rng.normal(size=6000)
    series = np.c_[slow, (slow + fast) / np.sqrt(2)]
    model = Processes.fit(series[:5000], 2)
    tracked = model.track(Moments.stationary(len(model.persistence)), series[5000:], np.ones(1000), np.arange(2))[0]
    assert (tracked.predicted - series[5000:]).std(0) == pytest.approx([0.14, np.sqrt(0.5)], rel=0.1)


@pytest.mark.parametrize("lag", [0, 1, 4, None])
@pytest.mark.parametrize("seed", range(3))
def test_known_errors_reach_just_the_rows_that_may_see_them(seed, lag, no_typos):
    errors, covariance = hidden_errors(seed)
    means, covariances = errors.moments(errors.smoothed(list(errors.filtered(None, None)), lag))
    for t in range(ROWS):
        expected, left = conditioned(covariance, errors.known, ROWS if lag is None else t + lag + 1)
        assert means[t] == pytest.approx(expected[t], abs=1e-5)
        assert covariances[t] == pytest.approx(left[2 * t : 2 * t + 2, 2 * t : 2 * t + 2], abs=1e-5)


def test_paths_of_errors_have_the_joint_posterior(no_typos):
    errors, covariance = hidden_errors(0)
    paths = errors.paths(list(errors.filtered(None, None)), 40_000, np.random.default_rng(0))
    means, left = conditioned(covariance, errors.known, ROWS)
    assert paths.mean(1) == pytest.approx(means, abs=0.03)
    assert np.cov(paths.swapaxes(0, 1).reshape(40_000, -1).T) == pytest.approx(left, abs=0.05)


def test_a_prior_turns_a_belief_that_knew_nothing_into_itself():
    training = Moments(np.array([0.5, -1.0]), np.array([[2.0, 0.6], [0.6, 1.0]]))
    prior = Moments(np.array([1.5, 0.0]), np.array([[0.3, -0.1], [-0.1, 0.2]]))
    axes, values, noises = prior_as_readings(prior, training)
    precision = np.linalg.inv(training.covariance) + axes.T / noises @ axes
    mean = np.linalg.solve(precision, np.linalg.solve(training.covariance, training.mean) + axes.T @ (values / noises))
    assert np.linalg.inv(precision) == pytest.approx(prior.covariance) and mean == pytest.approx(prior.mean)
