"""Ridge regression on a bank's outputs: a linear filter whose impulse response is learned."""

from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.banks import Bank, Filtered
from kbfilter.regression.sequence.learner import Fit, Runs, by_fold, shares_by_loss, with_ones

PENALTIES = 10.0 ** np.arange(-5, 2)  # per row
SHARPNESS = 20
MOST_ROWS = 6000


@stored("linear-readout")
@dataclass(frozen=True)
class Linear:
    coefficients: Array  # (fold, feature + 1, output)

    def __call__(self, features: Array) -> Array:
        return np.asarray(by_fold(with_ones(features)[:, None], self.coefficients).sum(1) / len(self.coefficients))

    def without(self, fold: int) -> "Linear":
        return Linear(self.coefficients[[fold]])

    @property
    def products(self) -> int:
        return self.coefficients.size


def fit_linear(runs: Runs, bank: Bank) -> Fit[Filtered]:
    """Costs rows × features² + 60 × features³ / 3.

    Two priors are tried. One treats the channels alike and lets the later filters fade slowly. The other fades fast
    and favours the channels that correlate with the targets, which suits many channels and few rows.
    """
    bank = bank.opened(runs)
    features, rows = with_ones(bank(runs.inputs, runs.fresh)[0]), runs.sample(MOST_ROWS)
    parts = [rows[runs.folds[rows] == fold] for fold in range(len(runs.members))]
    blocks = [np.c_[features[part], runs.targets[part]].astype(float) for part in parts]
    moments = np.array([block.T @ block for block in blocks])
    size, order = features.shape[1], np.arange(len(bank))[:, None]
    options = []
    for moment in moments.sum(0) - moments:
        gram, sides, count = moment[:size, :size], moment[:size, size:], moment[size - 1, size - 1]
        relevance = ((sides**2).sum(1) / (gram.diagonal() + 1e-9))[:-1].reshape(len(bank), -1).max(0) + 1e-12
        priors = 0.8**order * np.ones_like(relevance), 0.3**order * (relevance / relevance.mean() + 0.02)
        options.append(
            [ridge_path(gram, sides, np.diag(np.r_[count / prior.ravel(), 0]), PENALTIES) for prior in priors]
        )
    paths: Array = np.array(options).reshape(len(options), -1, *sides.shape)
    coefficients, held_out = averaged(runs, [features[own] for own in runs.members], paths)
    return Fit(Filtered(bank, Linear(coefficients)), held_out)


def ridge_path(gram: Array, sides: Array, penalty: Array, strengths: Array) -> Array:
    """Coefficients (strength, feature, output)."""
    return np.array([solve_positive(gram + strength * penalty, sides) for strength in strengths], np.float32)


def averaged(runs: Runs, features: list[Array], paths: Array) -> Fit[Array]:
    """Average `paths` (fold, option, feature, output) over the options, by their errors on each fold's `features`."""
    options, _, outputs = paths.shape[1:]
    estimates = np.empty((len(runs.targets), options, outputs), np.float32)
    for own, block, path in zip(runs.members, features, paths, strict=True):
        estimates[own] = np.tensordot(block, path, (1, 1))
    shares = shares_by_loss(runs.losses(estimates.swapaxes(0, 1)), SHARPNESS).astype(np.float32)
    return Fit(np.ascontiguousarray((paths * shares[:, None]).sum(1)), (estimates * shares).sum(1))
