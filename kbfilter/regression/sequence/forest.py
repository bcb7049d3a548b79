"""Extremely randomised trees (Geurts, Ernst and Wehenkel), for targets that follow thresholds and regimes.

A forest is a conditional embedding under a learned kernel: two rows are as alike as the share of leaves that they
have in common. It never extrapolates, and a channel that it does not split on cannot mislead it by drifting.
"""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array, systematic_indices
from kbfilter.core.compiled import compiled
from kbfilter.core.tags import stored
from kbfilter.regression.sequence.learner import Fit, Runs

TREES = 16  # for each fold
TRIES = 24  # random cuts at each node, of which the best is kept
JUDGES = 128  # the most rows on which a cut is judged
MOST_ROWS = 4000
LOTS = 1 << 16


@stored("forest")
@dataclass(frozen=True)
class Forest:
    roots: Array  # (fold, tree) nodes
    features: Array  # (node,) what a node cuts on; −1 at a leaf
    thresholds: Array  # (node,)
    links: Array  # (node,) the first of its two children, or a leaf's row of `values`
    values: Array  # (leaf, output)

    def __call__(self, features: Array) -> Array:
        estimates = np.zeros((len(features), self.values.shape[1]), np.float32)
        _descend(features, self.roots.ravel(), self.features, self.thresholds, self.links, self.values, estimates)
        return estimates

    def without(self, fold: int) -> "Forest":
        return replace(self, roots=self.roots[[fold]])

    @property
    def products(self) -> int:
        return 1000 * self.roots.size


def fit_forest(runs: Runs, features: Array, leaf: int = 4) -> Fit[Forest]:
    """Leaves hold at least `leaf` rows. A column of `features` is tried as often as its variance is large."""
    rng, columns, targets = np.random.default_rng(0), np.ascontiguousarray(features.T), runs.targets.T.copy()
    choices = rng.permutation(systematic_indices(features.var(0) + 1e-9, LOTS))
    lots, trees, roots, nodes, leaves = rng.random(LOTS), [], [], 0, 0
    for rows, _ in runs.splits(len(features)):
        for _ in range(TREES):
            sample = rng.permutation(rows)[:MOST_ROWS]
            table, thresholds = np.full((4, 2 * len(sample) // leaf + 1), -1), np.zeros(2 * len(sample), np.float32)
            space = np.empty((len(targets) + 1, JUDGES), np.float32)
            turn = int(rng.integers(LOTS))
            count = _grow(columns, targets, sample, leaf, choices, lots, turn, table, thresholds, space)
            cuts, links, starts, ends = table[:, :count]
            order = np.flatnonzero(cuts < 0)[np.argsort(starts[cuts < 0])]
            values = np.add.reduceat(runs.targets[sample], starts[order]) / (ends - starts)[order, None]
            links += nodes
            links[order] = leaves + np.arange(len(order))
            trees.append((cuts.astype(np.int32), thresholds[:count], links.astype(np.int32), values.astype(np.float32)))
            roots.append(nodes)
            nodes, leaves = nodes + count, leaves + len(order)
    forest = Forest(np.reshape(roots, (-1, TREES)), *map(np.concatenate, zip(*trees, strict=True)))
    held_out = np.empty_like(runs.targets)
    for fold, own in enumerate(runs.members):
        held_out[own] = forest.without(fold)(features[own])
    return Fit(forest, held_out)


@compiled
def _grow(
    columns: Array,
    targets: Array,
    rows: Array,
    leaf: int,
    choices: Array,
    lots: Array,
    turn: int,
    table: Array,
    thresholds: Array,
    space: Array,
) -> int:
    """Fill `table` with each node's feature, first child and span of `rows`, which are reordered. Returns the count."""
    cuts, links, starts, ends, values = table[0], table[1], table[2], table[3], space[-1]
    starts[0], ends[0], node, count = 0, len(rows), 0, 1
    while node < count:
        own = rows[starts[node] : ends[node]]
        size, best = min(len(own), JUDGES), np.float64(1e-10)
        for j in range(len(targets)):
            for k in range(size):
                space[j, k] = targets[j, own[k * len(own) // size]] - targets[j, own[0]]
        for _ in range(TRIES if size >= 2 * leaf else 0):
            turn = (turn + 3) % (LOTS - 2)
            column, above, gain = columns[choices[turn]], 0, np.float64(0)
            one, other = column[own[int(lots[turn] * len(own))]], column[own[int(lots[turn + 1] * len(own))]]
            threshold = np.float32(one + lots[turn + 2] * (other - one))
            for k in range(size):
                is_above = column[own[k * len(own) // JUDGES if size == JUDGES else k]] > threshold
                values[k], above = is_above, above + is_above
            if leaf <= above <= size - leaf:
                share = np.float32(above / size)
                for j in range(len(targets)):
                    shift = np.float32(0)
                    for k in range(size):
                        shift += (values[k] - share) * space[j, k]
                    gain += shift * shift / (above * (size - above))
                if gain > best:
                    best, cuts[node], thresholds[node] = gain, choices[turn], threshold
        if cuts[node] >= 0:
            below = 0
            for k in range(len(own)):
                if columns[cuts[node], own[k]] <= thresholds[node]:
                    own[below], own[k] = own[k], own[below]
                    below += 1
            links[node], starts[count], ends[count + 1] = count, starts[node], ends[node]
            ends[count] = starts[count + 1] = starts[node] + below
            count += 2
        node += 1
    return count


@compiled
def _descend(
    features: Array, roots: Array, cuts: Array, thresholds: Array, links: Array, values: Array, estimates: Array
) -> None:
    for root in roots:
        for t in range(len(features)):
            node = root
            while cuts[node] >= 0:
                node = links[node] + (features[t, cuts[node]] > thresholds[node])
            for j in range(values.shape[1]):
                estimates[t, j] += values[links[node], j] / len(roots)
