"""Make signed weights non-negative by cancelling each negative weight against its nearest positive ones.

Clipping would leave in place the positive weight that a negative one was there to offset. Cancelling
locally keeps the total weight of every neighbourhood where that total is positive.
"""

import numpy as np

from kbfilter.core.arrays import Array


def repair(points: Array, weights: Array) -> Array:
    """`points` is (coordinate, atom) and `weights` is (step, atom). Cost: O(n log n) a step."""
    count = points.shape[1]
    levels = int(np.ceil(np.log2(count)))
    # Weightless copies, spread evenly, fill the tree up to a power of two.
    spare = 2**levels - count
    members = np.r_[np.arange(count), np.arange(spare) * count // max(spare, 1)]
    order = _tree_order(points[:, members], levels)
    signed = (weights[:, members] * (np.arange(2**levels) < count))[:, order]
    gains, losses = np.maximum(signed, 0), np.maximum(-signed, 0)
    survivals = []
    for _ in range(levels):
        gain, loss = gains[:, ::2] + gains[:, 1::2], losses[:, ::2] + losses[:, 1::2]
        gains, losses = np.maximum(gain - loss, 0), np.maximum(loss - gain, 0)
        survivals.append(gains / np.where(gain > 0, gain, 1))
    kept = np.ones((len(weights), 1))
    for survival in reversed(survivals):
        kept = np.repeat(kept * survival, 2, 1)
    return np.asarray((np.maximum(signed, 0) * kept)[:, np.argsort(order)[:count]])


def _tree_order(points: Array, levels: int) -> Array:
    """An order in which every aligned run of 2, 4, 8, ... atoms is a compact cell."""
    order: Array = np.arange(points.shape[1])
    for level in range(levels):
        order = order.reshape(2**level, -1)
        cells = points[:, order]
        along = cells[np.ptp(cells, axis=2).argmax(0), np.arange(len(order))]
        order = np.take_along_axis(order, along.argsort(1, kind="stable"), 1)
    return order.ravel()
