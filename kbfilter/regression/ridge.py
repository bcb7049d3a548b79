"""Weighted ridge regression whose penalty is chosen, output by output, on held-out folds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from kbfilter.core.arrays import Array, blocks, evenly, solve_positive
from kbfilter.regression.basis import Basis, Regression

FOLDS = 4
PROBES = 16
STRETCHES = 20
OFF = 1e14
# Multipliers of the (linear, bump) penalties, simplest first: a constant, a line, then ever freer curves.
PATH = np.array([(OFF, OFF), (1, OFF), *((max(k, 1), k) for k in (300, 30, 5, 1, 0.2, 0.03))])
AS_TUNED = range(5, 6)


class Solution(NamedTuple):
    coefficients: Array  # (fold + 1, output, feature); the last is fitted on every row
    held_out: Array  # (output, row), each row predicted without its own fold
    choices: Array  # (output,) rows of PATH


@dataclass(frozen=True)
class Design:
    """Features of some rows, ready to be regressed on. The rows must be sorted by fold."""

    basis: Basis
    inputs: Array  # (input, row)
    folds: Array  # (row,)
    ridges: Array  # (2,) the penalties on the linear part and on the bumps

    @cached_property
    def features(self) -> Array:
        return self.basis(self.inputs)

    @cached_property
    def parts(self) -> list[slice]:
        edges = self.folds.searchsorted(np.arange(FOLDS + 1))
        return [slice(edges[k], edges[k + 1]) for k in range(FOLDS)]

    @cached_property
    def centre_gram(self) -> Array:
        scaled = self.basis.centres * self.basis.rates
        return np.asarray(np.exp(-cdist(scaled, scaled, "sqeuclidean").clip(max=40)))

    def penalty(self, multipliers: Array) -> Array:
        """The bumps are penalised by their norm in the kernel's Hilbert space."""
        size, (linear, bump) = self.basis.linear_size, self.ridges * multipliers
        # The floor keeps coefficients small enough to be summed in single precision.
        diagonal = np.r_[1e-9, np.full(size - 1, linear), np.full(len(self.centre_gram), 1e-5 * bump)]
        matrix = np.diag(diagonal + 1e-10 * len(self.folds))
        matrix[size:, size:] += bump * self.centre_gram
        return matrix

    def with_basis(self, rates: Array, centres: Array) -> "Design":
        return replace(self, basis=replace(self.basis, rates=rates, centres=centres))

    def take(self, rows: Array) -> "Design":
        return replace(self, inputs=self.inputs[:, rows], folds=self.folds[rows])

    def normal_equations(self, targets: Array, weights: Array) -> tuple[Array, Array]:
        """Gram matrices and right-hand sides, without each fold in turn and then with every row."""
        grams, sides = [], []
        for part in self.parts:
            rows = part if weights[part].all() else part.start + np.flatnonzero(weights[part])
            features, roots = self.features[:, rows], np.sqrt(weights[rows])
            features = features if (roots == 1).all() else features * roots
            grams.append(features @ features.T)
            sides.append(features @ (targets[:, rows] * roots).T)
        return _leave_each_out(np.stack(grams)), _leave_each_out(np.stack(sides))

    def predict_held_out(self, coefficients: Array) -> Array:
        size = coefficients.shape[-1]
        return np.concatenate([coefficients[k] @ self.features[:size, part] for k, part in enumerate(self.parts)], 1)

    def solve(self, targets: Array, weights: Array, near: Array | None = None, search: bool = True) -> Solution:
        """Fit `targets` (output, row) under `weights` of the same shape; weight 0 marks a missing cell.

        Outputs with equal weights share their algebra. `near` limits each search to the neighbours of
        an earlier choice, and without `search` the penalties stay as they are.
        """
        outputs, size = len(targets), len(self.features)
        targets = np.where(weights > 0, targets, 0.0)
        solution = Solution(np.zeros((FOLDS + 1, outputs, size)), np.zeros(targets.shape), np.zeros(outputs, int))
        groups = [group[some] for group in equal_rows(weights) for some in blocks(len(group), len(self.folds), 500_000)]
        for group in groups:
            options = range(len(PATH)) if near is None else _around(near[group])
            found = self._solve_group(targets[group], weights[group[0]], options if search else AS_TUNED)
            solution.coefficients[:, group], solution.held_out[group], solution.choices[group] = found
        return solution

    def _solve_group(self, targets: Array, weights: Array, options: range) -> Solution:
        grams, sides = self.normal_equations(targets, weights)
        coefficients = np.zeros((len(grams), len(options), *sides.mT.shape[1:]))
        for place, option in enumerate(options):
            size = self.basis.linear_size if PATH[option, 1] == OFF else len(self.features)
            penalty = self.penalty(PATH[option])[:size, :size]
            for k, (gram, side) in enumerate(zip(grams, sides, strict=True)):
                coefficients[k, place, :, :size] = solve_positive(gram[:size, :size] + penalty, side[:size]).T
        held_out = self.predict_held_out(coefficients.reshape(len(grams), -1, len(self.features)))
        held_out = held_out.reshape(len(options), *targets.shape)
        squares = (targets - held_out) ** 2 * weights
        # A curve must earn about two nats over a line, and a line one over a constant.
        handicap = 1 + np.minimum(np.array(options), 2)[:, None] * 3 / max(np.count_nonzero(weights), 10)
        costs = squares.sum(2) * handicap
        if not options[0] and self.basis.limits is not None:
            # Slow errors make chance gains large, so a gain over a constant must also exceed its own standard error.
            cuts = evenly(len(weights), STRETCHES)
            parts = np.add.reduceat(squares, cuts, 2)
            gains = parts[0] - parts
            costs[gains.sum(2) < gains.std(2) * np.sqrt(len(cuts))] = np.inf
        best, outputs = costs.argmin(0), np.arange(len(targets))
        return Solution(coefficients[:, best, outputs], held_out[best, outputs], np.array(options)[best])

    def probes(self, weights: Array) -> Array:
        """Coefficients (fold + 1, probe, feature) of a few draws of the fit's own error, in units of the noise.

        The squares of the draws at a point add up to about the fit's variance there, which would cost far more
        to compute exactly.
        """
        grams = self.normal_equations(np.zeros((0, len(weights))), weights)[0] + self.penalty(np.ones(2))
        variances, axes = np.linalg.eigh(grams)
        size = len(self.features)
        mixing = np.linalg.qr(np.random.default_rng(0).standard_normal((size, min(size, PROBES))))[0]
        roots = (axes / np.sqrt(variances.clip(1e-12))[:, None]) @ axes.mT
        return np.asarray(mixing.T @ roots * np.sqrt(size / mixing.shape[1]))

    def regression(self, coefficients: Array) -> Regression:
        basis = self.basis
        if not coefficients[..., basis.linear_size :].any():
            basis, coefficients = replace(basis, centres=basis.centres[:0]), coefficients[..., : basis.linear_size]
        return Regression(basis, coefficients[-1], coefficients[:-1])


def equal_rows(table: Array) -> list[Array]:
    """The indices of `table`'s rows, grouped by equality."""
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(table):
        groups.setdefault(row.tobytes(), []).append(index)
    return [np.array(group) for group in groups.values()]


def _leave_each_out(sums: Array) -> Array:
    total = sums.sum(0, keepdims=True)
    return np.concatenate([total - sums, total])


def _around(choices: Array) -> range:
    return range(max(0, choices.min() - 1), min(len(PATH), choices.max() + 2))
