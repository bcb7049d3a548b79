"""The joint embedding on a few Gaussian atoms that each ride on a smooth curve through all the states.

Branch k reads N(f_k(x), Σ_k), where f_k is a kernel regression: a direct path and its echo, or one beacon
among several. Branch 0 is clutter, which ignores the state. A row of several detections is scored by
summing over every way to assign them, with each branch but clutter used at most once:

    p(y_1 … y_m | x) ∝ Σ_assignments a  Π_j odds[a_j] N(y_j; f_{a_j}(x), Σ_{a_j}).

That is the likelihood of probabilistic data association, given how many detections there are. With one
detection it is a plain mixture of regressions.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.memo import Memo
from kbfilter.core.tags import stored
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.models.joint.layout import Layout, Window
from kbfilter.regression.tiles import Tiles, Tiling

DOUBT = 3.0  # a curve's error repeats at every visit to a place, so it counts for more than its variance
FINEST = 1.0  # the inverse length, in the state's standard deviations, from which tiles are refined


def curve_features(bumps: LowRankFeatures, inputs: Array) -> Array:
    """(point, feature): a constant, the inputs and the kernel's features."""
    return np.hstack([np.ones((len(inputs), 1)), inputs, bumps(inputs)])


def assign(table: Array, weights: Array) -> Array:
    """Take in one more detection, whose `weights` (branch, ...) say how well each branch explains it.

    `table` has an axis of two for each branch but clutter, and holds the total weight of the assignments
    that use only the branches marked 1. It costs O(branch · 2^branch), where listing them would cost m!.
    """
    wider = table * weights[0]
    for axis, weight in enumerate(weights[1:]):
        wider[(slice(None),) * axis + (1,)] += table[(slice(None),) * axis + (0,)] * weight
    return np.asarray(wider)


def total_weight(weights: Array) -> Array:
    """The sum over assignments, for `weights` (detection, branch, ...)."""
    if len(weights) == 1:
        return np.asarray(weights[0].sum(0))
    table = np.ones((2,) * (weights.shape[1] - 1) + (1,) * (weights.ndim - 2))
    for detection in weights:
        table = assign(table, detection)
    return np.asarray(table[(1,) * (weights.shape[1] - 1)])


def assignment_shares(weights: Array) -> Array:
    """The chance (detection, branch, row) that each detection came from each branch, by forward and backward sums."""
    if len(weights) == 1:
        return np.asarray(weights / weights.sum(1, keepdims=True))
    axes = tuple(range(weights.shape[1] - 1))
    later = [np.ones((2,) * len(axes) + weights.shape[2:])]
    for detection in weights[:0:-1]:
        later.append(assign(later[-1], detection))
    earlier, shares = np.zeros(later[0].shape), weights.copy()
    earlier[(0,) * len(axes)] = 1  # this table counts the assignments that use exactly the branches marked 1
    for detection, share in zip(weights, shares, strict=True):
        free = np.flip(later.pop(), axes)
        share[0] *= (earlier * free).sum(axes)
        for axis in axes:
            share[1 + axis] *= (earlier.take(0, axis) * free.take(1, axis)).sum(axes[:-1])
        earlier = assign(earlier, detection)
    return np.asarray(shares / shares.sum(1, keepdims=True))


def prior_weights(odds: Array, present: Array) -> Array:
    """Weights (detection, branch, row) before anything is read. A detection that is not `present` takes no branch."""
    return np.where(present[:, None], odds[:, None], np.eye(len(odds), 1))


@stored("joint-branches")
@dataclass(frozen=True)
class Branches:
    layout: Layout
    bumps: LowRankFeatures
    odds: Array  # (branch,) against clutter
    curves: Array  # (branch, direction, feature)
    covariances: Array  # (branch, direction, direction)
    doubts: Array  # (branch, feature, feature) the curve's own uncertainty, in units of its noise
    freedoms: Array  # (branch,) the prior variance of the curve about a line, in the same units
    tiling: Tiling | None = None

    def respond(self, inputs: Array) -> tuple[Array, Array]:
        """Each branch's mean (branch, direction, point), and the multiple (branch, point) of its covariance."""
        means, spreads = (self._tiles or self._exact)(inputs.T.astype(np.float32))
        size = self.curves.shape[1]
        return means.reshape(len(self.odds), size, -1), (spreads[::size] / self._spreads[:, :1]) ** 2

    def tiled(self, inputs: Array) -> "Branches":
        """Read from tiles around `inputs` (point, input), if that is faster and loses next to nothing."""
        if (outputs := self._spreads.size) * (inputs.shape[1] + 2) > self.doubts[:, 0].size:
            return self
        rates = np.full(inputs.shape[1], FINEST)
        return replace(
            self, tiling=Tiling.coarsest(self._exact, inputs.T, rates, np.ones(outputs), np.zeros(outputs, bool))
        )

    def log_density(self, response: tuple[Array, Array], cells: Array) -> Array:
        """(row, point), for `cells` (row, detection, cell)."""
        means, inflation = response
        cost = (cells.shape[1] * means.shape[1] + 2 ** len(means)) * inflation.size
        parts = (self._log_density(means, inflation, cells[part]) for part in blocks(len(cells), cost, 200_000))
        return np.concatenate(list(parts), dtype=np.float32)

    def moments(self, inputs: Array) -> tuple[Array, Array]:
        """The mean and variance (point, cell) of a detection."""
        (means, inflation), axes = self.respond(inputs), self.layout.directions
        shares = assignment_shares(prior_weights(self.odds, np.ones((len(self.layout.channels), 1), bool)))[0, :, 0]
        means, noise = axes @ means, ((axes @ self.covariances) * axes).sum(2)
        mean = np.tensordot(shares, means, 1)
        variance = np.tensordot(shares, (means - mean) ** 2 + noise[..., None] * inflation[:, None], 1)
        return mean.T, variance.T + 1 - (axes**2).sum(1)

    def sample(self, inputs: Array, rng: np.random.Generator) -> Array:
        """Cells (point, detection, cell)."""
        (means, inflation), points = self.respond(inputs), np.arange(len(inputs))
        odds, drawn = np.repeat(self.odds[:, None], len(inputs), 1), []
        for left in range(len(self.layout.channels), 0, -1):
            edges = assignment_shares(np.stack([odds] * left))[0].cumsum(0)[:-1]
            branch = (edges < rng.random(len(inputs))).sum(0)
            odds[branch, points] *= branch == 0
            noise = np.linalg.cholesky(self.covariances)[branch] @ rng.standard_normal((*means.shape[:0:-1], 1))
            drawn.append(means[branch, :, points] + noise[..., 0] * np.sqrt(inflation[branch, points, None]))
        return self.layout.expand(np.stack(drawn, 1), rng)

    def _exact(self, inputs: Array) -> tuple[Array, Array]:
        """The mean and spread (branch · direction, point) at `inputs` (input, point)."""
        features = curve_features(self.bumps, inputs.T).T
        unknown = (1 - (features[1 + len(inputs) :] ** 2).sum(0)).clip(0)
        doubt = DOUBT * np.einsum("kfn,fn->kn", self.doubts @ features, features) + self.freedoms[:, None] * unknown
        spreads = self._spreads[..., None] * np.sqrt(np.minimum(1 + doubt, self._most_inflation))[:, None]
        return np.concatenate(self.curves @ features, dtype=np.float32), np.concatenate(spreads, dtype=np.float32)

    @cached_property
    def _tiles(self) -> Tiles | None:
        return Tiles(self._exact, self.tiling) if self.tiling else None

    @cached_property
    def _spreads(self) -> Array:
        return np.asarray(np.sqrt(self.covariances.diagonal(0, 1, 2)), np.float32)

    def _log_density(self, means: Array, inflation: Array, cells: Array) -> Array:
        present = np.isfinite(cells).any(2).T
        logs = np.zeros((cells.shape[1], len(means), len(cells), means.shape[2]), np.float32)
        logs[:, 1:] = -np.inf
        constant, log_inflation = np.zeros(len(cells)), np.log(inflation)
        for own, detection in zip(logs, cells.transpose(1, 0, 2), strict=True):
            for rows, seen in self.layout.patterns(detection, 1):
                window, whiteners, heights = self._windows.get(seen.tobytes(), self._window)
                shown, rest = window.split(detection[rows][:, seen])
                read, mixing = (whiteners @ shown.T).astype(np.float32), (whiteners @ window.mixing).astype(np.float32)
                gaps = read[..., None] - np.einsum("ksd,kdn->ksn", mixing, means)[:, :, None]
                squares = np.einsum("ksrn,ksrn->krn", gaps, gaps)
                squares *= -0.5 / inflation[:, None]
                squares += (heights[:, None].astype(np.float32) - shown.shape[1] / 2 * log_inflation)[:, None]
                own[:, rows] = squares
                constant[rows] += rest
        peaks = logs.max(1, keepdims=True)
        logs -= peaks
        total = total_weight(np.exp(logs.clip(-60, out=logs), out=logs).astype(float))
        constant -= self._log_normalisers[present.sum(0)]
        return np.asarray(np.log(total + 1e-300) + peaks.sum((0, 1)) + constant[:, None])

    def _window(self, packed: bytes) -> tuple[Window, Array, Array]:
        window = self.layout.window(np.frombuffer(packed, bool))
        whiteners, heights = window.whiten(self.covariances)
        return window, whiteners, heights + np.log(self.odds)

    @cached_property
    def _windows(self) -> Memo[bytes, tuple[Window, Array, Array]]:
        return Memo(64)

    @cached_property
    def _log_normalisers(self) -> Array:
        """By the number of detections that are present."""
        count = len(self.layout.channels)
        return np.asarray(np.log(total_weight(prior_weights(self.odds, np.tri(count, count + 1) == 0))))

    @cached_property
    def _most_inflation(self) -> Array:
        """However unsure, a branch grows no wider than clutter."""
        ratios = np.linalg.solve(self.covariances, self.covariances[:1]).diagonal(0, 1, 2).mean(1, keepdims=True)
        return np.asarray(np.maximum(ratios, 1))
