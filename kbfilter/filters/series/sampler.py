"""Draws from a posterior over a few parameters, by tempered sequential Monte Carlo (Del Moral, Doucet and Jasra)."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri, softmax

from kbfilter.core.arrays import Array, effective_count, log_sum_exp, systematic_indices
from kbfilter.embeddings.mixture import sobol

KEPT_SHARE = 0.5  # of the effective draws, at each rise in temperature
MOVES = 3
MOST_STAGES = 16


def sample_posterior(
    log_likelihood: Callable[[Array], Array], size: int, count: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """Equally weighted draws (count, size) under a standard normal prior, and the log of the evidence.

    The likelihood is let in by stages. After each, the draws are resampled and take Metropolis steps along
    the differences between other draws (ter Braak), in a random part of the coordinates.
    """
    draws = ndtri(sobol(4 * count, size))
    scores, left, evidence = log_likelihood(draws), 1.0, 0.0
    for stage in range(MOST_STAGES):
        rise = left if stage == MOST_STAGES - 1 else _rise(scores, left, KEPT_SHARE * count)
        left, evidence = left - rise, evidence + float(log_sum_exp(rise * scores, 0) - np.log(len(scores)))
        chosen = systematic_indices(softmax(rise * scores), count, rng.random())
        draws, scores = draws[chosen], scores[chosen]
        for _ in range(MOVES):
            steps = draws[rng.permutation(count)] - draws[rng.permutation(count)] + 0.1 * rng.normal(size=draws.shape)
            proposed = draws + steps * rng.uniform(0.2, 1.0, (count, 1)) * (rng.random(draws.shape) < 0.4)
            found = log_likelihood(proposed)
            odds = (1 - left) * (found - scores) - 0.5 * (proposed**2 - draws**2).sum(1)
            is_taken = -rng.exponential(size=count) < odds
            draws[is_taken], scores[is_taken] = proposed[is_taken], found[is_taken]
        if not left:
            break
    return draws, evidence


def _rise(scores: Array, left: float, wanted: float) -> float:
    def spare(rise: float) -> float:
        return float(effective_count(np.exp(rise * (scores - scores.max())))) - wanted

    return left if spare(left) >= 0 else float(brentq(spare, 0, left, xtol=1e-14, rtol=0.01))
