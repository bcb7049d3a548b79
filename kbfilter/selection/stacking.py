"""Shares for a mixture of densities, by their held-out log score."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.recovery.estimate import AS_IS, WIDTHS
from kbfilter.selection.thresholds import (
    DOUBLING_PRICE,
    HEDGE_EPISODES,
    LEAST_SHARE,
    MEMBER_PRICE,
    MOST_MEMBERS,
    WIDTH_PRICE,
)

STRETCHES = 20
HEDGE = np.r_[np.select([WIDTHS < 1, WIDTHS < 3], [0, 1], 0.5), 0.15]


def best_shares(densities: Array, steps: int = 60) -> Array:
    """The shares (part,) that maximise the mean log of `densities` (row, part) @ shares, by EM."""
    shares = np.full(densities.shape[1], 1 / densities.shape[1])
    for _ in range(steps):
        shares = shares * (densities.T @ (1 / (densities @ shares))) / len(densities)
    return shares


def stack(densities: Array, costs: Array, hedged: bool) -> Array:
    """Shares (member, variant) for `densities` (member, row, variant), where a step of each `costs` so much.

    The best member stands alone and as it is, unless other widths or other members clearly pay.

    Where the data is not Markov, every member is wrong in its own way, and the held-out rows hold only a
    few independent episodes. A `hedged` mix then takes any member that helps. It also acts as if a few
    more episodes had been seen that favoured the wider variants, since new runs bring new trouble.
    """

    def logs(members: list[int]) -> Array:
        table = np.hstack(list(densities[members]))
        return np.asarray(np.log(table @ best_shares(table)))

    def net_gain(member: int) -> float:
        gains = logs([*chosen, member]) - logs(chosen)
        price = DOUBLING_PRICE * np.log2(1 + costs[member] / costs[chosen].sum())
        return float((gains.mean() if hedged else _sure_gain(gains) - MEMBER_PRICE) - price)

    everyone = range(len(densities))
    chosen = [max(everyone, key=lambda k: logs([k]).mean() - DOUBLING_PRICE * np.log2(costs[k]))]
    while len(chosen) < min(MOST_MEMBERS, len(densities)):
        gain, member = max((net_gain(k), k) for k in everyone if k not in chosen)
        if gain < 0:
            break
        chosen.append(member)
    shares, scores = np.zeros((len(densities), len(AS_IS))), logs(chosen)
    if not hedged and len(chosen) == 1 and _sure_gain(scores - np.log(densities[chosen[0]] @ AS_IS)) < WIDTH_PRICE:
        shares[chosen] = AS_IS
        return shares
    found = best_shares(np.hstack(list(densities[chosen])), 300).reshape(len(chosen), -1)
    if hedged:
        episodes = min(len(scores), scores.var() / (standard_error(scores) ** 2 + 1e-12))
        hedge = np.outer(np.sqrt(found.sum(1) + 0.02), HEDGE)
        found = (episodes * found + HEDGE_EPISODES * hedge / hedge.sum()) / (episodes + HEDGE_EPISODES)
    found[:, :-1] *= found[:, :-1] > LEAST_SHARE
    found[:, -1] *= hedged or found[:, -1] > LEAST_SHARE
    shares[chosen] = found * found[:, :-1].any(1, keepdims=True) if found[:, :-1].any() else found
    return np.asarray(shares / shares.sum())


def standard_error(values: Array) -> float:
    """Of the mean, from stretches of rows, as neighbouring rows are alike."""
    stretches = np.array_split(values, min(STRETCHES, len(values)))
    return float(np.std([part.mean() for part in stretches]) / np.sqrt(len(stretches)))


def _sure_gain(gains: Array) -> float:
    return float(gains.mean()) - standard_error(gains.clip(max=3))  # a disaster averted is no noise
