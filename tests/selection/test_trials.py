from dataclasses import dataclass

import numpy as np
import pytest
from scipy import signal

from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.examples import Examples
from kbfilter.recovery.cloud import Gaussians
from kbfilter.selection.mixing import mix
from kbfilter.selection.trials import Trials

NOISES = np.array([0.01, 0.012, 1.0])


@dataclass(frozen=True)
class Believer(Filter):
    """Takes one channel at its word."""

    channel: int

    def start(self, prior):
        return None

    def run(self, state, rows):
        ones, means = np.ones(len(rows)), rows.observations[:, self.channel, None, None]
        density = Mixture(ones[:, None], means, np.full((len(rows), 1, 1, 1), NOISES[self.channel] ** 2))
        return Trace(Gaussians(density), 0 * ones), None


def test_only_a_hopeless_candidate_is_spared_the_later_folds():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1000, 1))
    examples = examples_of(states, states + NOISES * rng.normal(size=(1000, 3)))
    trials = Trials(examples, examples, is_hedged=True)
    folds = [len(trials.run(str(channel), Believer(channel), may_stop=True).traces) for channel in range(3)]
    assert folds == [4, 4, 1]


def examples_of(states, readings, starts=(0,)):
    elapsed = np.where(np.isin(np.arange(len(states)), starts), np.inf, 1.0)
    rows = Rows(readings, np.zeros((len(states), 0)), elapsed, np.arange(len(states)))
    return Examples(states, rows, Space.around(states), Space.around(readings), np.zeros(readings.shape[1], bool))


def test_a_long_memory_is_tried_on_whole_runs_with_no_start_but_their_own():
    class Counter(Believer):
        warm_up = 2000

        def run(self, state, rows):
            ages = np.arange(len(rows)) - np.maximum.accumulate(np.arange(len(rows)) * np.isinf(rows.elapsed))
            return super().run(state, rows)[0]._replace(log_likelihood=ages), None

    states = np.random.default_rng(0).normal(size=(4000, 1))
    examples = examples_of(states, states, starts=(0, 1000, 2000, 3000))
    trials = Trials(examples, examples)
    ages = np.concatenate([trace.log_likelihood for trace in trials.run("", Counter(0)).traces])
    np.testing.assert_array_equal(ages, trials.sources % 1000)


@pytest.mark.parametrize(("persistence", "least", "most"), [(0.0, 0.95, 1.25), (0.99, 1.4, 2.0)])
def test_the_sd_leans_high_only_where_held_out_errors_are_few_and_slow(persistence, least, most):
    class Follower(Believer):
        def run(self, state, rows):
            ones, covariances = np.ones(len(rows)), np.tile(NOISES[0] ** 2 * np.eye(2), (len(rows), 1, 1, 1))
            return Trace(Gaussians(Mixture(ones[:, None], rows.observations[:, None], covariances)), 0 * ones), None

    states, pushes = np.random.default_rng(0).normal(size=(2, 2000, 2))
    errors = signal.lfilter([1], [1, -persistence], pushes, 0)
    examples = examples_of(states, states + NOISES[0] * errors / errors.std())
    trials = Trials(examples, examples, is_hedged=True)
    ensemble = mix([trials.run("", Follower(0))], trials)[0]
    spread = np.sqrt(ensemble.run(ensemble.start(), examples.rows)[0].mixture.variance().mean())
    assert least < spread / NOISES[0] < most


@pytest.mark.parametrize("hedged", [False, True])
@pytest.mark.parametrize("slip", [0.2, 1.0])
def test_the_variance_matches_the_error_whether_slips_are_small_or_total(hedged, slip):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2000, 1))
    errors = rng.normal(0, np.where(rng.random((2000, 1)) < 1 / 30, slip, NOISES[0]))
    examples = examples_of(states, states + errors)
    trials = Trials(examples, examples, is_hedged=hedged)
    ensemble = mix([trials.run("", Believer(0))], trials)[0]
    variance = ensemble.run(ensemble.start(), examples.rows)[0].mixture.variance().mean()
    assert 0.5 < np.sqrt(variance / np.mean(errors**2)) < 2
