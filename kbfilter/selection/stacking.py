"""Shares for a mixture of filters, from their densities and errors on held-out rows."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from kbfilter.core.arrays import Array
from kbfilter.recovery.estimate import AS_IS, WIDTHS
from kbfilter.selection import thresholds

STRETCHES = 20
HEDGE = np.array([0, 0, 1, 1, 1, 0.4, 0])  # over the variants; only getting lost earns the broad one a share


class Evidence(NamedTuple):
    """How some members did on the same held-out rows, in standard units."""

    densities: Array  # (member, row, variant) at the true states
    errors: Array  # (member, row, coordinate) of the means
    costs: Array  # (member,) of a step

    def of(self, members: list[int]) -> "Evidence":
        return Evidence(*(part[members] for part in self))


def best_shares(densities: Array, steps: int = 60) -> Array:
    """The shares (part,) that maximise the mean log of `densities` (row, part) @ shares, by EM."""
    shares = np.full(densities.shape[1], 1 / densities.shape[1])
    for _ in range(steps):
        shares = shares * (densities.T @ (1 / (densities @ shares))) / len(densities)
    return shares


def stack(evidence: Evidence, hedged: bool) -> Array:
    """Shares (member, variant). A mix is `hedged` where the data is not Markov, so that no member can be exact."""
    if hedged or _averaging_pays(evidence):
        shares = _hedged(evidence, thresholds.HEDGE_EPISODES * hedged)
    else:
        shares = _plain(evidence)
    shares[:, :-1] *= shares[:, :-1] > thresholds.LEAST_SHARE * shares.sum(1, keepdims=True)
    return np.asarray(shares / shares.sum())


def _averaging_pays(evidence: Evidence) -> bool:
    """Nothing improves on an exact filter's mean, so if some average clearly does, the best member is not one."""
    best = np.argmax([np.log(table @ best_shares(table)).mean() for table in evidence.densities])
    own = (evidence.errors[best] ** 2).sum(1)
    gains = own - (((evidence.errors + evidence.errors[best]) / 2) ** 2).sum(2)
    return any(gain.mean() > max(standard_error(gain), thresholds.AVERAGING_GAIN * own.mean()) for gain in gains)


def _plain(evidence: Evidence) -> Array:
    """By log score. The best member stands alone and as it is, unless other widths or other members clearly pay."""
    densities, _, costs = evidence

    def logs(members: list[int]) -> Array:
        table = np.hstack(list(densities[members]))
        return np.asarray(np.log(table @ best_shares(table)))

    def net_gain(member: int) -> float:
        gain = _sure_gain(logs([*chosen, member]) - logs(chosen)) - thresholds.MEMBER_PRICE
        return gain + _price(costs[chosen]) - _price(costs[[*chosen, member]])

    everyone = range(len(densities))
    chosen = [max(everyone, key=lambda k: logs([k]).mean() - _price(costs[[k]]))]
    while len(chosen) < min(thresholds.MOST_MEMBERS, len(densities)):
        gain, member = max((net_gain(k), k) for k in everyone if k not in chosen)
        if gain < 0:
            break
        chosen.append(member)
    shares = np.zeros((len(densities), len(AS_IS)))
    if len(chosen) == 1 and _sure_gain(logs(chosen) - np.log(densities[chosen[0]] @ AS_IS)) < thresholds.WIDTH_PRICE:
        shares[chosen] = AS_IS
    else:
        shares[chosen] = best_shares(np.hstack(list(densities[chosen])), 300).reshape(len(chosen), -1)
        shares = _with_little_breadth(shares, evidence.errors)
    return shares


def _hedged(evidence: Evidence, extra_episodes: int) -> Array:
    """Every member is wrong in its own way, and the held-out rows hold only a few independent episodes.

    So members are weighed by the error of the mixed mean as well as by log score, and the widths act as if a few more
    episodes had favoured the wider variants, since new runs bring new trouble.
    """
    chosen, weights = _members(evidence)
    densities = evidence.densities[chosen]
    widths = np.full((len(chosen), len(AS_IS)), 1 / len(AS_IS))
    for _ in range(100):
        mixed = np.einsum("m,mrv,mv->r", weights, densities, widths)
        widths *= (1 / mixed) @ densities
        widths /= widths.sum(1, keepdims=True)
    episodes = min(thresholds.MOST_EPISODES, np.log(mixed).var() / (standard_error(np.log(mixed)) ** 2 + 1e-12))
    widths = episodes * widths + extra_episodes * HEDGE / HEDGE.sum()
    shares = np.zeros((len(evidence.costs), len(AS_IS)))
    shares[chosen] = weights[:, None] * widths / widths.sum(1, keepdims=True)
    return _with_little_breadth(shares, evidence.errors)


def _members(evidence: Evidence) -> tuple[list[int], Array]:
    """Add members one at a time while they pay. Returns them and their shares w, which maximise

        mean log Σ w_m p_m − κ log(wᵀ (G + λ diag G) w),

    where G holds the mean products of their errors. The λ stands for errors on a new day that nothing foretold.
    """
    densities, errors, costs = evidence
    flat = errors.reshape(len(errors), -1)
    products = flat @ flat.T / flat.shape[1]
    # The floor is common to all, or averaging would seem to pay among members that make no error.
    products += thresholds.FRESH_ERROR * np.diag(products.diagonal()) + 1e-20
    # Where states repeat exactly, a member can win any log score by being narrower still, which helps no one.
    finest = thresholds.FINEST_DETAIL * np.sqrt(2 * np.pi * (errors**2).mean(1).min(0) + 1e-20)
    capped = np.minimum(densities, np.exp(min(-np.log(finest).sum(), 600)))
    own = np.array([table @ best_shares(table) for table in capped]).T

    def solved(members: list[int]) -> tuple[float, list[int], Array]:
        table, gram = own[:, members], products[np.ix_(members, members)]

        def loss(logits: Array) -> tuple[float, Array]:
            w = np.exp(logits) / np.exp(logits).sum()
            mixed, pull = table @ w, gram @ w
            slopes = 2 * thresholds.ERROR_WEIGHT * pull / (w @ pull) - (1 / mixed) @ table / len(table)
            return thresholds.ERROR_WEIGHT * np.log(w @ pull) - np.log(mixed).mean(), w * (slopes - w @ slopes)

        found = minimize(loss, np.zeros(len(members)), jac=True, bounds=[(-5, 5)] * len(members))
        return found.fun + _price(costs[members], hedged=True), members, np.exp(found.x) / np.exp(found.x).sum()

    best: tuple[float, list[int], Array] = np.inf, [], np.zeros(0)
    for _ in range(min(thresholds.MOST_MEMBERS, len(costs))):
        option = min(solved([*best[1], k]) for k in range(len(costs)) if k not in best[1])
        if option[0] > best[0] - thresholds.MEMBER_PRICE:
            break
        best = option
    return best[1:]


def _with_little_breadth(shares: Array, errors: Array) -> Array:
    """The last variant is as broad as the training states, so a little of it can swamp the standard deviation.

    It may add no more variance than the held-out errors have. That leaves it large only where the mix does get lost.
    """
    most = (np.tensordot(shares.sum(1), errors, 1) ** 2).mean(0).min() / 2
    excess = shares[:, -1] * max(1 - most / (shares[:, -1].sum() + 1e-300), 0)
    return np.asarray(shares + np.outer(excess, np.r_[WIDTHS.max() == WIDTHS, -1]))


def _price(costs: Array, hedged: bool = False) -> float:
    return float(thresholds.DOUBLING_PRICES[hedged] * np.log2(costs.sum()))


def standard_error(values: Array, about: float | None = None) -> float:
    """Of the mean, from stretches of rows, as neighbouring rows are alike. `about` is the true mean, if known."""
    means = np.array([part.mean() for part in np.array_split(values, min(STRETCHES, len(values)))])
    return float(np.sqrt(np.mean((means - (means.mean() if about is None else about)) ** 2) / len(means)))


def _sure_gain(gains: Array) -> float:
    return float(gains.mean()) - standard_error(gains.clip(max=3))  # a disaster averted is no noise
