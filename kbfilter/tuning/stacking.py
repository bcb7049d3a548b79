"""Shares for a mixture of densities, by their held-out log score."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.recovery.estimate import AS_IS

MOST_MEMBERS = 3
MEMBER_PRICE = 0.02  # nats a row; another member makes every step slower
WIDTH_PRICE = 0.008
LEAST_SHARE = 4e-3
STRETCHES = 20


def best_shares(densities: Array, steps: int = 60) -> Array:
    """The shares (part,) that maximise the mean log of `densities` (row, part) @ shares, by EM."""
    shares = np.full(densities.shape[1], 1 / densities.shape[1])
    for _ in range(steps):
        shares = shares * (densities.T @ (1 / (densities @ shares))) / len(densities)
    return shares


def stack(densities: Array) -> Array:
    """Shares (member, variant) for `densities` (member, row, variant). Earlier members win ties.

    The best member stands alone and as it is, unless other widths or other members clearly pay.
    """

    def logs(members: list[int]) -> Array:
        table = np.hstack(list(densities[members]))
        return np.asarray(np.log(table @ best_shares(table)))

    everyone = range(len(densities))
    chosen = [max(everyone, key=lambda k: logs([k]).mean() - MEMBER_PRICE * (k > 0))]
    while len(chosen) < min(MOST_MEMBERS, len(densities)):
        gain, member = max(
            (_sure_gain(logs([*chosen, k]) - logs(chosen)), k) for k in everyone if k not in chosen
        )
        if gain < MEMBER_PRICE:
            break
        chosen.append(member)
    shares = np.zeros((len(densities), len(AS_IS)))
    if len(chosen) == 1 and _sure_gain(logs(chosen) - np.log(densities[chosen[0]] @ AS_IS)) < WIDTH_PRICE:
        shares[chosen] = AS_IS
        return shares
    found = best_shares(np.hstack(list(densities[chosen])), 300).reshape(len(chosen), -1)
    shares[chosen] = np.where(found < LEAST_SHARE, 0, found)
    return np.asarray(shares / shares.sum())


def _sure_gain(gains: Array) -> float:
    """The mean gain, less its standard error between stretches of rows."""
    stretches = np.array_split(
        gains.clip(max=3), min(STRETCHES, len(gains))
    )  # a disaster averted is no noise
    return float(gains.mean() - np.std([part.mean() for part in stretches]) / np.sqrt(len(stretches)))
