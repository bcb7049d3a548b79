"""First guesses for a channel's cycle: a long autoregression, or a short one that is read through noise.

A long autoregression forecasts a noisy cycle well, but it takes the noise for part of the cycle, and so cannot remove
it. The short one says the same with fewer parameters, so it wins wherever it is the truth.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from kbfilter.core.arrays import Array
from kbfilter.filters.series.kalman import LOG_LIKELIHOOD, SCALE
from kbfilter.filters.series.power import Power
from kbfilter.filters.series.structure import Parameters, Structure
from kbfilter.selection.families.series_readings import Readings

LEAST_LAGS, MOST_LAGS = 2, 24
NOISY_LAGS = (2, 4, 6)
ROWS_EACH = 30  # for each parameter; on fewer, the noise cannot be told from the cycle
LAG_COST = 1.5  # nats
DITHER = 5e-6  # an autoregression that fits more exactly than this leaves the covariances singular
NUDGE = 1e-4  # of the finite differences
# The parameters that stay fixed while a cycle is fitted, where they are not 0. The cycle's shocks have variance 1.
FIXED = {"slope": -20.0, "drift": -5.0, "exponent": 1.0, "forgetting": -20.0, "settled": -1.0}
FAINT = -6.0  # the log variance of a shock that is hardly there


class Cycle(NamedTuple):
    partials: Array  # (lag,) the partial autocorrelations, before a tanh
    variance: float  # of a step
    shocks: tuple[float, float] | None = (
        None  # the log variances of the noise and the level, if it is read through them
    )

    @property
    def cost(self) -> float:
        """In nats, for its parameters."""
        return LAG_COST * (len(self.partials) + (self.shocks is not None))


def burg(readings: Readings) -> Cycle | None:
    """By Burg's method about a straight line, with as many lags as Akaike's criterion asks for, if any."""
    count = len(readings.later)
    if count < 8 * (LEAST_LAGS + 1):
        return None
    line = np.polynomial.Polynomial.fit(readings.times[readings.later], readings.values[readings.later], 1)
    starts = np.flatnonzero(np.isinf(readings.rows.elapsed))
    dither = DITHER * np.random.default_rng(0).normal(size=len(readings.values))
    ahead = behind = np.insert(readings.values - line(readings.times) + dither, starts, np.nan)
    partials, variances = [], [np.nanmean(ahead**2)]
    for _ in range(min(MOST_LAGS, count // 8)):
        ahead, behind = ahead[1:], behind[:-1]
        if np.isfinite(ahead + behind).sum() < count / 4:
            break
        partial = 2 * np.nansum(ahead * behind) / np.nansum(ahead**2 + behind**2)
        partial *= -np.expm1(-count * partial**2 / 2)  # one that is within its own uncertainty is shrunk
        ahead, behind = ahead - partial * behind, behind - partial * ahead
        partials.append(np.clip(partial, -0.999999, 0.999999))
        variances.append(np.nanmean(ahead**2))
    order = int(np.argmin(count / 2 * np.log(variances) + np.arange(len(variances))))
    if not order or len(partials) < LEAST_LAGS:
        return None
    order = max(order, LEAST_LAGS)
    return Cycle(np.arctanh(partials[:order]), float(variances[order]))


def through_noise(readings: Readings, long: Cycle) -> tuple[Cycle, float] | None:
    """The short cycle with noise that is likelier than the `long` one for its cost, and its gain in log likelihood."""
    orders = [
        lags for lags in NOISY_LAGS if lags < len(long.partials) and ROWS_EACH * (lags + 2) <= len(readings.later)
    ]
    if not orders:
        return None
    likelihood = _Likelihood(readings, long.variance)
    reference = likelihood(np.r_[FAINT, FAINT, long.partials][None])[0][0]
    best, lead = None, 0.0
    for lags in orders:
        point = likelihood.climb(np.r_[1.0, -3.0, _strongest_modes(long.partials, lags)])
        (score,), (variance,) = likelihood(point[None])
        found = Cycle(point[2:], float(variance), (point[0], point[1]))
        if (own := score - found.cost - (reference - long.cost)) > lead:
            best, lead = (found, float(score - reference)), own
    return best


class _Likelihood:
    """The exact one, by the Kalman filter, of points (noise, level, *partials)."""

    def __init__(self, readings: Readings, variance: float) -> None:
        self._readings = readings
        self._rows = replace(readings.rows, controls=readings.rows.controls[:, :0])
        self._variance = variance

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The log likelihood and the variance of a step, each (point,)."""
        columns = FIXED | {"noise": points[:, 0], "level": points[:, 1]}
        draws = np.column_stack(
            np.broadcast_arrays(*(columns.get(name, 0.0) for name in Parameters._fields), *points.T[2:])
        )
        none = np.zeros(0)
        structure = Structure(draws, np.full(len(points), self._variance), Power.straight(), none, none, none, 0)
        images = np.tile(self._readings.values, (len(points), 1))
        inputs = structure.inputs(self._rows, self._readings.times)
        records = structure.filter(structure.start(), images, inputs, outlier=np.inf)[0]
        return np.nan_to_num(records[..., LOG_LIKELIHOOD].sum(1), nan=-1e12), records[:, -1, SCALE]

    def climb(self, start: Array) -> Array:
        """The nearest maximum."""
        nudges = np.r_[np.zeros((1, len(start))), NUDGE * np.eye(len(start))]

        def loss(point: Array) -> tuple[float, Array]:
            losses = -self(point + nudges)[0] / len(self._readings.later)
            return losses[0], (losses[1:] - losses[0]) / NUDGE

        bounds = [(FAINT, 14.0)] * 2 + [(-6.0, 6.0)] * (len(start) - 2)
        options = {"maxfun": 60, "ftol": 1e-6}
        return np.asarray(minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)


def _strongest_modes(partials: Array, lags: int) -> Array:
    """The partials (lag,) of an autoregression that keeps only the poles that carry most of this one's variance.

    The Durbin-Levinson recursion leads from partials to the polynomial, and back. A pole p adds about
    1 / ((1 − |p|²) ∏ |p − q|²) to the variance, over the other poles q.
    """
    polynomial = np.ones(1)
    for partial in np.tanh(partials):
        padded = np.r_[polynomial, 0]
        polynomial = padded - partial * padded[::-1]
    poles = np.roots(polynomial)
    gaps = abs(poles[:, None] - poles) + np.eye(len(poles))
    strengths = -np.log((1 - abs(poles) ** 2).clip(1e-12)) - 2 * np.log(gaps.clip(1e-12)).sum(1)
    strengths += 2 * (len(poles) - 1) * np.log(abs(poles).clip(1e-12))
    kept: list[complex] = []
    for pole in poles[np.argsort(-strengths)]:
        own = [pole, pole.conjugate()] if pole.imag else [pole]
        if pole.imag >= 0 and len(kept) + len(own) <= lags:
            kept += own
    polynomial = np.r_[np.poly(kept).real, np.zeros(lags - len(kept))]
    found = np.zeros(lags)
    for lag in reversed(range(lags)):
        found[lag] = np.clip(-polynomial[-1], -0.9999, 0.9999)
        polynomial = (polynomial + found[lag] * polynomial[::-1])[:-1] / (1 - found[lag] ** 2)
    return np.asarray(np.arctanh(found))
