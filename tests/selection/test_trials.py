from dataclasses import dataclass

import numpy as np

from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.filters.protocol import Filter, Trace
from kbfilter.models.examples import Examples
from kbfilter.recovery.cloud import Gaussians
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
        return Trace(Gaussians(density), 0 * ones, ones), None


def test_only_a_hopeless_candidate_is_spared_the_later_folds():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1000, 1))
    readings = states + NOISES * rng.normal(size=(1000, 3))
    rows = Rows(readings, np.zeros((1000, 0)), np.r_[np.inf, np.ones(999)], np.arange(1000))
    examples = Examples(states, rows, Space.around(states), Space.around(readings), np.zeros(3, bool))
    trials = Trials(examples, examples, is_hedged=True)
    folds = [len(trials.run(str(channel), Believer(channel), may_stop=True).traces) for channel in range(3)]
    assert folds == [4, 4, 1]
