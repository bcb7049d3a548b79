"""Shares for a mixture of densities, by their held-out log score."""

import numpy as np

from kbfilter.core.arrays import Array

MOST_PARTS = 7
LEAST_GAIN = 0.006
GROUPS = 20


def best_shares(densities: Array, steps: int = 60) -> Array:
    """The shares (part,) that maximise the mean log of `densities` (row, part) @ shares, by EM."""
    shares = np.full(densities.shape[1], 1 / densities.shape[1])
    for _ in range(steps):
        shares = shares * (densities.T @ (1 / (densities @ shares))) / len(densities)
    return shares


def sparse_shares(densities: Array, first: int, owner_price: float, owners: Array) -> Array:
    """Shares that start from part `first` alone, and take in another only when it clearly pays.

    A part must beat the noise between stretches of rows, and the first of an owner must also pay `owner_price`.
    """
    chosen, shares = [first], np.ones(1)
    groups = np.arange(len(densities)) * min(GROUPS, len(densities)) // len(densities)
    while len(chosen) < MOST_PARTS:
        current = np.log(densities[:, chosen] @ shares)
        offers = []
        for part in np.setdiff1d(np.arange(densities.shape[1]), chosen):
            trial = best_shares(densities[:, [*chosen, part]])
            gains = np.log(densities[:, [*chosen, part]] @ trial) - current
            # A rare disaster averted is real, however few stretches show it.
            noise = (np.bincount(groups, gains.clip(max=3)) / np.bincount(groups)).std() / np.sqrt(
                groups[-1] + 1
            )
            price = LEAST_GAIN + owner_price * (owners[part] not in owners[chosen])
            offers.append((gains.mean() - noise - price, int(part), trial))
        if not offers or (best := max(offers, key=lambda offer: offer[0]))[0] <= 0:
            break
        chosen, shares = [*chosen, best[1]], best[2]
    result = np.zeros(densities.shape[1])
    result[chosen] = best_shares(densities[:, chosen], 400)
    result[result < 2e-3] = 0
    return np.asarray(result / result.sum())
