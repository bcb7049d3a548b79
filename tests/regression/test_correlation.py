"""Correlations between channels, judged by the density that they give new rows."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf

from kbfilter.regression.correlation import correlations
from kbfilter.regression.noise import ChannelNoise


def factor_model(channels, rows, seed):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(channels, 3))
    covariance = loadings @ loadings.T + np.eye(channels)
    truth = covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    return truth, *(rng.multivariate_normal(np.zeros(channels), truth, count).T for count in (rows, 2000))


def quarters(scores):
    return np.arange(scores.shape[1]) * 4 // scores.shape[1]


def nats(correlation, scores):
    return multivariate_normal(cov=correlation).logpdf(scores.T).mean()


@pytest.mark.parametrize("seed", range(3))
def test_few_rows_of_many_channels_lose_half_as_much_as_under_linear_shrinkage(seed):
    truth, seen, new = factor_model(100, 200, seed)
    ours, linear = correlations(seen, quarters(seen))[-1], ledoit_wolf(seen.T, assume_centered=True)[0]
    assert nats(truth, new) - nats(ours, new) < (nats(truth, new) - nats(linear, new)) / 2


def test_many_rows_with_gaps_give_the_truth():
    truth, seen, _ = factor_model(5, 20_000, 0)
    seen[np.random.default_rng(1).random(seen.shape) < 0.4] = np.nan
    assert correlations(seen, quarters(seen))[-1] == pytest.approx(truth, abs=0.03)


def test_independent_channels_get_none():
    seen = np.random.default_rng(0).normal(size=(30, 300))
    assert correlations(seen, quarters(seen)) is None


def test_a_held_out_fold_scores_as_new_rows_do():
    _, seen, new = factor_model(100, 400, 0)
    noise = ChannelNoise.fit(seen, quarters(seen), np.full(100, 0.05))
    gains = [nats(own.correlation, seen[:, :100]) - nats(own.correlation, new) for own in (noise.without(0), noise)]
    assert abs(gains[0]) < 1 < gains[1]
