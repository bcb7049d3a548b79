"""Compiled arithmetic on Gaussians that are folded into the state space.

The values that fold onto x are its images: x + n · period, and where there is a bound also 2 · mirror − x + n · period.
A period of 0, or a mirror of NaN, means that there is none.
"""

import math

import numpy as np

from kbfilter.core.compiled import compiled

REACH = 7.0  # standard deviations, beyond which an image adds nothing
LAPS = 9  # periods, which cover that reach as no spread is above half a period


@compiled
def normal_score(chance: float) -> float:
    """The normal quantile, to within 0.0005 (Abramowitz and Stegun 26.2.23)."""
    tail = chance if chance < 0.5 else 1 - chance
    t = math.sqrt(-2 * math.log(tail if tail > 1e-16 else 1e-16))
    score = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return -score if chance < 0.5 else score


@compiled
def sweep(mean: float, spread: float, start: float, end: float, period: float, mirror: float, stop: float) -> float:
    """Add up a Gaussian's mass over the images of the interval from `start` to `end`, and return it.

    With a finite `stop`, return instead the unfolded point at which the sum reaches that.
    """
    total, scale = 0.0, -1 / (math.sqrt(2.0) * spread)
    for _ in range(1 if math.isnan(mirror) else 2):
        shift = period * np.ceil((mean - REACH * spread - end) / period) if period else 0.0
        for _ in range(LAPS if period else 1):
            if period and start + shift > mean + REACH * spread:
                break
            below = math.erfc((start + shift - mean) * scale) / 2
            mass = math.erfc((end + shift - mean) * scale) / 2 - below
            if total + mass > stop:
                return mean + spread * normal_score(below + stop - total)
            total, shift = total + mass, shift + period
        start, end = 2 * mirror - end, 2 * mirror - start
    return total if stop == math.inf else mean
