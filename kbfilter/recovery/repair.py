"""Make signed weights non-negative by cancelling each negative weight against its nearest positive ones.

Clipping would leave in place the positive weight that a negative one was there to offset. Cancelling
locally keeps the total weight of every neighbourhood where that total is positive.
"""

from functools import lru_cache

import numpy as np

from kbfilter.core.arrays import Array, blocks


def repair(points: Array, weights: Array) -> Array:
    """`points` is (coordinate, atom) and `weights` is (step, atom). Cost: O(n) a step."""
    leaves = _leaves(points.astype(float).tobytes(), points.shape[1])
    repaired = np.empty_like(weights)
    for steps in blocks(len(weights), weights.shape[1], cells=100_000):
        signed = np.zeros((2 ** (len(leaves) - 1).bit_length(), steps.stop - steps.start), weights.dtype)
        signed[leaves] = weights[steps].T
        repaired[steps] = _cancelled(signed).take(leaves, 0).T
    return repaired


def _cancelled(signed: Array) -> Array:
    """Of weights (cell, step). Cell k and its opposite in the second half are siblings, and pool their weight."""
    gains = np.maximum(signed, 0)
    if len(signed) > 1:
        signed, pairs = signed.reshape(2, -1, signed.shape[1]), gains.reshape(2, -1, signed.shape[1])
        pairs *= _cancelled(signed[0] + signed[1]) / (pairs[0] + pairs[1] + 1e-30)
    return gains


@lru_cache(8)  # a live filter asks about the same atoms at every step
def _leaves(packed_points: bytes, count: int) -> Array:
    """Each atom's leaf in a balanced tree of compact cells, numbered as `_cancelled` needs."""
    levels = (count - 1).bit_length()
    # Weightless copies, spread evenly, fill the tree up to a power of two.
    spare = 2**levels - count
    members = np.r_[np.arange(count), np.arange(spare) * count // max(spare, 1)]
    points, order = np.frombuffer(packed_points).reshape(-1, count)[:, members], np.arange(2**levels)
    for level in range(levels):
        cells = order.reshape(2**level, -1)
        along = points[np.ptp(points[:, cells], axis=2).argmax(0)[:, None], cells]
        order = np.take_along_axis(cells, along.argsort(1, kind="stable"), 1).ravel()
    return np.asarray(order.reshape([2] * levels).T.ravel().argsort()[:count])
