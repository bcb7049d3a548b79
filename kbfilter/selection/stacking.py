"""Which filters to mix, and a first guess at their shares, from their densities and errors on held-out rows."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from kbfilter.core.arrays import Array, standard_error
from kbfilter.selection import thresholds


class Evidence(NamedTuple):
    """How some members did on the same held-out rows, in standard units."""

    densities: Array  # (member, row, variant) at the true states
    errors: Array  # (member, row, coordinate) of the means
    costs: Array  # (member,) of a step


def best_shares(densities: Array, steps: int = 60) -> Array:
    """The shares (part,) that maximise the mean log of `densities` (row, part) @ shares, by EM."""
    shares = np.full(densities.shape[1], 1 / densities.shape[1])
    for _ in range(steps):
        shares = shares * (densities.T @ (1 / (densities @ shares))) / len(densities)
    return shares


def error_weight(size: int) -> float:
    """Log scores differ more in a wider state, and would drown the error of the mean unless its weight grew too."""
    return float(thresholds.ERROR_WEIGHT * np.sqrt(size))


def averaging_pays(evidence: Evidence) -> bool:
    """Nothing improves on an exact filter's mean, so if some average clearly does, the best member is not one."""
    best = np.argmax([np.log(table @ best_shares(table)).mean() for table in evidence.densities])
    own = (evidence.errors[best] ** 2).sum(1)
    gains = own - (((evidence.errors + evidence.errors[best]) / 2) ** 2).sum(2)
    return any(gain.mean() > max(standard_error(gain), thresholds.AVERAGING_GAIN * own.mean()) for gain in gains)


def stack(evidence: Evidence, hedged: bool) -> Array:
    """Shares (member,). Members are added one at a time while they pay, with the shares w that maximise

        mean log Σ w_m p_m − κ log(wᵀ (G + λ diag G) w),

    where G holds the mean products of their errors. The λ stands for errors on a new day that nothing foretold. Both
    κ and λ are 0 unless the mix is `hedged`, which it is where no member can be exact.
    """
    densities, errors, costs = evidence
    flat = errors.reshape(len(errors), -1)
    products = flat @ flat.T / flat.shape[1]
    # The floor is common to all, or averaging would seem to pay among members that make no error.
    products += thresholds.FRESH_ERROR * np.diag(products.diagonal()) + 1e-20
    kappa = error_weight(errors.shape[2]) * hedged
    # Where states repeat exactly, a member can win any log score by being narrower still, which helps no one.
    finest = thresholds.FINEST_DETAIL * np.sqrt(2 * np.pi * (errors**2).mean(1).min(0) + 1e-20)
    capped = np.minimum(densities, np.exp(min(-np.log(finest).sum(), 600))) if hedged else densities
    own = np.array([table @ best_shares(table) for table in capped]).T

    def solved(members: list[int]) -> tuple[float, list[int], Array]:
        table, gram = own[:, members], products[np.ix_(members, members)]

        def loss(logits: Array) -> tuple[float, Array]:
            w = softmax(logits)
            mixed, pull = table @ w, gram @ w
            slopes = 2 * kappa * pull / (w @ pull) - (1 / mixed) @ table / len(table)
            return kappa * np.log(w @ pull) - np.log(mixed).mean(), w * (slopes - w @ slopes)

        found = minimize(loss, np.zeros(len(members)), jac=True, bounds=[(-5, 5)] * len(members))
        price = thresholds.DOUBLING_PRICES[hedged] * np.log2(costs[members].sum())
        return found.fun + price, members, softmax(found.x)

    least, chosen, weights = np.inf, list[int](), np.zeros(0)
    for _ in range(min(thresholds.MOST_MEMBERS, len(costs))):
        option = min(solved([*chosen, k]) for k in range(len(costs)) if k not in chosen)
        gains = np.log(own[:, option[1]] @ option[2]) - np.log(own[:, chosen] @ weights + 1e-300)
        # Beside an exact member, any gain is luck. A disaster averted is no noise, though.
        luck = 0.0 if hedged else standard_error(gains.clip(max=3))
        if option[0] > least - thresholds.MEMBER_PRICE - luck:
            break
        least, chosen, weights = option
    return np.bincount(chosen, weights, len(costs))
