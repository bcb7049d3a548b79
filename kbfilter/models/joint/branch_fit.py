"""Fit branches by expectation-maximisation, from straight lines found by random sample consensus."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.kernels import GaussianKernel
from kbfilter.models.joint.branches import Branches, assignment_shares, curve_features, prior_weights, total_weight
from kbfilter.models.joint.layout import Layout

MOST_BRANCHES = 6
MOST_BUMPS = 80
LINES = 200  # tried for each branch
NEAR = 0.1  # the squared distance within which a line explains a detection, where all of them have variance 1
GENTLE_BUMPS = 6
SWEEPS = 10
FOLD_SWEEPS = 3


@dataclass(frozen=True)
class BranchShape:
    branches: int  # besides clutter
    bandwidth: float  # of the kernel on the states, in their standard deviations

    def __str__(self) -> str:
        return f"{self.branches} branch" + "es" * (self.branches > 1)

    @property
    def cost(self) -> float:
        """Of a step, in passes over the points."""
        return 1 + self.branches

    def neighbours(self, rows: int, layout: Layout) -> list["BranchShape"]:
        counts = [count for count in (self.branches + 1, self.branches - 1) if 1 <= count <= MOST_BRANCHES]
        widths = [width for width in (self.bandwidth / 2, self.bandwidth * 2) if 0.2 < width < 20]
        return [replace(self, branches=count) for count in counts] + [replace(self, bandwidth=one) for one in widths]

    def fit(self, layout: Layout, inputs: Array, cells: Array, rng: np.random.Generator, tries: int = 3) -> Branches:
        """For `inputs` (row, input) and `cells` (row, detection, cell). Detections with gaps are left out.

        A sweep costs O(row · branch · (feature² + detection · 2^branch)).
        """
        bumps = LowRankFeatures.fit(inputs, GaussianKernel(self.bandwidth), MOST_BUMPS, 1e-7)
        rows = _Rows.of(layout, bumps, inputs, cells)
        # Curves that are free too soon would swap partners where they cross.
        gentle = min(GENTLE_BUMPS, bumps.rank)
        starts = [
            rows.maximise(rows.lines(self.branches, rng), None, gentle)
            for _ in range(tries if self.branches > 1 else 1)
        ]
        best = max((rows.swept(start, gentle, SWEEPS) for start in starts), key=rows.log_likelihood)
        return rows.swept(best, bumps.rank, SWEEPS)


def refitted(fit: Branches, layout: Layout, inputs: Array, observations: Array) -> Branches:
    """The same branches, learned again from other rows and in another layout."""
    shares = _Rows.of(fit.layout, fit.bumps, inputs, fit.layout.read(observations)).expect(fit)
    rows = _Rows.of(layout, fit.bumps, inputs, layout.read(observations))
    return rows.swept(rows.maximise(shares, fit, fit.bumps.rank), fit.bumps.rank, FOLD_SWEEPS)


@dataclass(frozen=True)
class _Rows:
    layout: Layout
    bumps: LowRankFeatures
    features: Array  # (row, feature)
    values: Array  # (detection, row, direction)

    @classmethod
    def of(cls, layout: Layout, bumps: LowRankFeatures, inputs: Array, cells: Array) -> "_Rows":
        return cls(layout, bumps, curve_features(bumps, inputs), layout.project(cells).transpose(1, 0, 2))

    @cached_property
    def present(self) -> Array:
        return np.asarray(np.isfinite(self.values).all(2))

    @cached_property
    def known(self) -> Array:
        return np.nan_to_num(self.values)

    @cached_property
    def linear_size(self) -> int:
        return int(self.features.shape[1] - self.bumps.rank)

    def lines(self, count: int, rng: np.random.Generator) -> Array:
        """Shares (detection, branch, row). Each line is the one that explains most of what is left."""
        inputs = np.broadcast_to(self.features[:, : self.linear_size], (*self.present.shape, self.linear_size))
        inputs, values = inputs[self.present], self.known[self.present]
        near = NEAR * values.var(0).sum()
        weights, some = [np.full(len(values), 0.1)], rng.integers(len(values), size=500)
        for _ in range(count):
            explained = np.sum(weights, 0)
            chosen = rng.choice(len(values), (LINES, self.linear_size + 1), p=(1 / explained) / (1 / explained).sum())
            grams = inputs[chosen].mT @ inputs[chosen] + 1e-3 * np.eye(self.linear_size)
            lines = np.linalg.solve(grams, inputs[chosen].mT @ values[chosen])
            closeness = np.exp(-(((values[some] - inputs[some] @ lines) ** 2).sum(2) / near).clip(max=30))
            best = lines[np.log(explained[some] + closeness).sum(1).argmax()]
            weights.append(np.exp(-(((values - inputs @ best) ** 2).sum(1) / near).clip(max=30)))
        shares = np.zeros((*self.present.shape, count + 1))
        shares[self.present] = (weights / np.sum(weights, 0)).T
        return shares.transpose(0, 2, 1)

    def swept(self, fit: Branches, bumps: int, sweeps: int) -> Branches:
        for _ in range(sweeps):
            fit = self.maximise(self.expect(fit), fit, bumps)
        return fit

    def expect(self, fit: Branches) -> Array:
        return np.asarray(assignment_shares(self._weights(fit)[0]) * self.present[:, None])

    def log_likelihood(self, fit: Branches) -> float:
        weights, peaks = self._weights(fit)
        totals = total_weight(weights) / total_weight(prior_weights(fit.odds, self.present))
        return float(np.log(totals).sum() + peaks[self.present].sum())

    def maximise(self, shares: Array, last: Branches | None, bumps: int) -> Branches:
        """Only the first so many `bumps` are used. Their penalty follows the evidence (MacKay's update)."""
        count, line, size = shares.shape[1], self.linear_size, self.linear_size + bumps
        features, totals = self.features[:, :size], shares.sum((0, 2))
        penalties = np.full((count, size), 0.1)
        penalties[:, line:] = 1 if last is None else 1 / last.freedoms.clip(1e-4)[:, None]
        penalties[0, 1:] = 1e15
        grams = (features.T * shares.sum(0)[:, None]) @ features
        doubts = np.linalg.inv(grams + penalties[:, None] * np.eye(size))
        curves = doubts @ (features.T @ np.einsum("dkn,dns->kns", shares, self.known))
        used = 1 - penalties * doubts.diagonal(0, 1, 2)

        errors = self.known[:, None] - features @ curves
        scatter = ((errors * shares[..., None]).mT @ errors).sum(0)
        freedom = (totals - used.sum(1)).clip(0)[:, None, None]
        floor = np.diag(self.layout.least_variance)
        usual = scatter[1:].sum(0) / (freedom[1:].sum() + 1)
        covariances = (scatter + 2 * usual) / (freedom + 2) + floor
        # However little clutter there is, it must cover every detection.
        whole = np.atleast_2d(np.cov(self.known[self.present].T))
        covariances[0], curves[0] = (
            (scatter[0] + 30 * whole) / (totals[0] + 20) + floor,
            curves[0] * totals[0] / (totals[0] + 20),
        )
        bends = curves[:, line:]
        energy = np.einsum("kfs,kfs->k", bends @ np.linalg.inv(covariances), bends)
        freedoms = (energy / (bends.shape[2] * used[:, line:].sum(1) + 1e-9)).clip(1e-4, 1e5) * (np.arange(count) > 0)

        odds = np.ones(count) if last is None else last.odds
        odds = odds * (totals + 1) / (self._expected_totals(odds) + 1e-9)  # iterative scaling
        spare = self.features.shape[1] - size
        curves, doubts = (
            np.pad(curves.mT, [(0, 0), (0, 0), (0, spare)]),
            np.pad(doubts, [(0, 0), (0, spare), (0, spare)]),
        )
        doubts[0] = 0
        return Branches(
            self.layout, self.bumps, (odds / odds[0]).clip(1e-4, 1e4), curves, covariances, doubts, freedoms
        )

    def _weights(self, fit: Branches) -> tuple[Array, Array]:
        """Odds times density (detection, branch, row), and the log (detection, row) of what they were divided by."""
        roots = np.linalg.cholesky(fit.covariances)
        white = (self.known[:, None] - self.features @ fit.curves.mT) @ np.linalg.inv(roots).mT
        logs = -0.5 * np.einsum("dkns,dkns->dkn", white, white) - np.log(roots.diagonal(0, 1, 2)).sum(1)[:, None]
        logs *= self.present[:, None]
        peaks = logs.max(1)
        return np.exp((logs - peaks[:, None]).clip(-40)) * prior_weights(fit.odds, self.present), peaks

    def _expected_totals(self, odds: Array) -> Array:
        """How many detections each branch would get, under these `odds`."""
        count = len(self.present)
        patterns, rows = np.tri(count, count + 1) == 0, np.bincount(self.present.sum(0), minlength=count + 1)
        return np.asarray((assignment_shares(prior_weights(odds, patterns)) * patterns[:, None]).sum(0) @ rows)
