"""From a regression's held-out errors to a decoder."""

import numpy as np

from kbfilter.core.arrays import Array, episodes
from kbfilter.embeddings.errors import ErrorEmbedding
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.kernels import GaussianKernel, Kernel, RadialKernel, standard_kernel
from kbfilter.filters.decoder.filter import Decoder
from kbfilter.models.decoder.channels import SPANS
from kbfilter.models.decoder.lookahead import Lookahead
from kbfilter.models.decoder.training import HeldOut, RegressionTraining
from kbfilter.regression.processes import Processes

ATOMS, RANK = 1024, 32
BANDWIDTH = 1.0  # in standard deviations of the features, all taken together
WILD = 5.0  # standard deviations; a larger error says no more about lifetimes
BIAS_SHARE, BIAS_LIFETIME = 0.1, 2000.0  # of an offset that a new run may have, and held-out rows cannot show


def fit_decoder(
    training: RegressionTraining, has_network: bool, kernel: Kernel | None = None, state_kernel: Kernel | None = None
) -> Decoder:
    """`kernel` is on the learned features, and `state_kernel` on the states, both in standard units."""
    regression, held_out = training.fit(has_network)
    targets, runs = regression.targets, held_out.runs
    scores = held_out.errors / held_out.deviations
    loadings, persistence = _error_processes(scores[runs.stakes > 0])
    costs = regression.ignorance.cold_costs[1:] + 1e-9
    cold_lifetime = 2 * costs @ SPANS[1:] / costs.sum()  # a variance fades twice as fast as its error
    root = np.linalg.cholesky(loadings @ loadings.T)[: targets.size, : targets.size]
    resolution = np.sqrt((held_out.errors[runs.stakes > 0, : targets.size] ** 2).mean()) if targets.size else 0.0
    return Decoder(
        regression,
        _embedding(held_out, np.linalg.solve(root, scores[:, : targets.size].T), kernel),
        loadings,
        np.r_[persistence, np.full(len(loadings), np.exp(-1 / cold_lifetime))],
        training.training,
        Lookahead.fit(runs, held_out.estimates, held_out.errors, targets.entry_angles),
        state_kernel or standard_kernel(max(resolution, 0.01), training.examples.space.angles),
    )


def _embedding(held_out: HeldOut, errors: Array, kernel: Kernel | None) -> ErrorEmbedding:
    """On a sample of the whitened `errors` (coordinate, row)."""
    rows = held_out.runs.sample(ATOMS if len(errors) else 1)
    atoms, folds = errors[:, rows].astype(np.float32), held_out.runs.folds[rows]
    if not len(errors):
        return ErrorEmbedding(atoms, None, np.zeros((1, 0)), 1.0, folds)
    worth = episodes(errors.T[held_out.runs.stakes > 0].clip(-WILD, WILD))
    points = held_out.features[rows]
    kernel = kernel or GaussianKernel()
    if isinstance(kernel, RadialKernel) and not kernel.is_fixed:
        kernel = type(kernel)(BANDWIDTH * np.sqrt(points.var(0).sum() + 1e-12))
    features = LowRankFeatures.fit(points, kernel, RANK, 1e-4)
    return ErrorEmbedding(atoms, features, features(points), worth, folds)


def _error_processes(scores: Array) -> tuple[Array, Array]:
    """The loadings and persistence of standardised errors (row, entry). Together they have just their covariance."""
    processes = Processes.fit(scores.clip(-WILD, WILD), scores.shape[1])
    root = np.linalg.cholesky(scores.T @ scores / len(scores) + 1e-4 * np.eye(scores.shape[1]))
    white = np.linalg.solve(
        np.linalg.cholesky(processes.loadings @ processes.loadings.T + 1e-12 * np.eye(len(root))), processes.loadings
    )
    loadings = root @ np.hstack([np.sqrt(1 - BIAS_SHARE) * white, np.sqrt(BIAS_SHARE) * np.eye(len(root))])
    return loadings, np.r_[processes.persistence, np.full(len(root), np.exp(-1 / BIAS_LIFETIME))]
