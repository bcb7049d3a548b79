"""What later rows say about the error of an earlier estimate.

Smoothing adds to a filter's estimate a sum over the later innovations (Kailath and Frost 1968),

    x̂_{t|t+n} = x̂_t + Σ_{k=1..n} G_k ν_{t+k},

and since innovations are uncorrelated, the same gains G_k serve for every n. Here ν is what an autoregression cannot
predict of the estimates and the inputs, and the gains are regressed on held-out errors. A kernel regression on the
estimate and that sum then adds what is not linear, such as what a sensor that saturates has held back.
"""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import lift, wrap_where
from kbfilter.models.decoder.committee import principal_axes, weighted
from kbfilter.regression.sequence.banks import Bank
from kbfilter.regression.sequence.kernel import fit_kernel
from kbfilter.regression.sequence.learner import Learner, Runs, shares_by_loss, with_ones
from kbfilter.regression.sequence.linear import SHARPNESS, fit_linear

ORDER = 3  # of the autoregression
HORIZON = 96  # steps
MOST_INPUTS = 12
SPANS, FILTERS = (0.1, 1, 5), 8  # of the Laguerre functions in which the gains are expanded; the first are plain lags
RIDGE = 1e-6


@stored("lookahead")
@dataclass(frozen=True)
class Lookahead:
    angles: Array  # (entry,)
    axes: Array  # (input, component)
    autoregression: Array  # (regressor, signal), where the signals are the entries and then the components
    gains: Array  # (step ahead, signal, entry)
    progress: Array  # (steps ahead + 1, entry) the share of all that later rows tell which so many steps do
    curve: Learner
    shrinkage: Array  # (entry,) what the curve is multiplied by
    explained: Array  # (entry,) the share of the error's variance that all the later rows remove

    @classmethod
    def fit(cls, runs: Runs, estimates: Array, errors: Array, angles: Array) -> "Lookahead":
        """From held-out `estimates` and `errors` (row, entry) at the rows of `runs`."""
        axes = principal_axes(runs, MOST_INPUTS)
        projection = np.eye(runs.inputs.shape[1]) if axes is None else axes[0]
        regressors, changes = _lagged(estimates, runs.inputs @ projection, angles)
        is_warm = runs.ages >= ORDER
        rows = np.flatnonzero(is_warm)
        gram = regressors[rows].T @ regressors[rows] + RIDGE * (len(rows) + 1) * np.eye(regressors.shape[1])
        autoregression = solve_positive(gram, regressors[rows].T @ changes[rows])
        innovations = (changes - regressors @ autoregression) * is_warm[:, None]
        sizes = np.sqrt((innovations**2).mean(0)) + 1e-4
        errors = errors.copy()
        for own in runs.members:  # later rows cannot tell what a whole fold is off by
            errors[own] -= runs.stakes[own] @ errors[own] / (runs.stakes[own].sum() + 1e-12)
        runs = replace(runs, targets=errors.astype(np.float32), weights=runs.stakes)

        gains, sums = _gains(runs, innovations / sizes)
        gains /= sizes[:, None]
        energies = np.einsum("kse,st,kte->ke", gains, innovations.T @ innovations, gains, optimize=True).cumsum(0)
        progress = np.r_[np.zeros((1, len(angles))), energies / (energies[-1] + 1e-300)]

        rest = replace(runs, inputs=_curve_inputs(estimates, sums, angles), targets=(errors - sums).astype(np.float32))
        curve, bends = fit_kernel(rest, Bank.averages(np.ones(1)))
        shrinkage = _shrinkage(rest, bends)
        explained = 1 - runs.losses(sums + shrinkage * bends) / runs.losses(0 * sums)
        return cls(angles, projection, autoregression, gains, progress, curve, shrinkage, explained.clip(0))

    def __call__(self, estimates: Array, inputs: Array, ages: Array, horizons: Array) -> tuple[Array, Array]:
        """The corrections (row, entry), and the share of the variance that they leave.

        Each row is one step. It has `ages` rows before it in its run, and may look `horizons` rows ahead.
        """
        regressors, changes = _lagged(estimates, inputs @ self.axes, self.angles)
        innovations = (changes - regressors @ self.autoregression) * (ages >= ORDER)[:, None]
        corrections = np.zeros(estimates.shape)
        for k, gain in enumerate(self.gains[: horizons.max(initial=0)], 1):
            corrections[:-k] += (horizons[:-k, None] >= k) * (innovations[k:] @ gain)
        progress = self.progress[np.minimum(horizons, len(self.gains))]
        bends = self.curve(_curve_inputs(estimates, corrections, self.angles), ages == 0, None)[0]
        return corrections + progress * self.shrinkage * bends, 1 - progress * self.explained


def _curve_inputs(estimates: Array, sums: Array, angles: Array) -> Array:
    return np.ascontiguousarray(np.c_[lift((estimates + sums).T, angles).T, sums], np.float32)


def _lagged(estimates: Array, components: Array, angles: Array) -> tuple[Array, Array]:
    """Each signal's change into each row, after its regressors: the last level and the changes before."""
    signals = np.c_[estimates, components]
    is_angle = np.r_[angles, np.zeros(components.shape[1], bool)]
    before = np.roll(signals, 1, 0)
    changes = wrap_where(is_angle, signals - before)
    earlier = [np.roll(changes, lag, 0) for lag in range(1, ORDER)]
    return with_ones(np.hstack([before * ~is_angle, *earlier])), changes


def _gains(runs: Runs, innovations: Array) -> tuple[Array, Array]:
    """The impulse response (step ahead, signal, entry) of a linear filter that runs backwards through the
    innovations, and its held-out outputs (row, entry)."""
    is_last = np.roll(runs.fresh, -1)
    later = np.roll(innovations, -1, 0) * ~is_last[:, None]
    inputs, targets = (np.ascontiguousarray(part[::-1], np.float32) for part in (later, runs.targets))
    backwards = Runs(inputs, is_last[::-1].copy(), targets, runs.weights[::-1], runs.stakes[::-1], runs.folds[::-1])
    fits = [fit_linear(backwards, Bank.laguerre(span, FILTERS)) for span in SPANS]
    shares = shares_by_loss(np.array([backwards.losses(fit.held_out).mean() for fit in fits]), SHARPNESS)
    gains = weighted(shares, [_impulse_response(fit.model, inputs.shape[1]) for fit in fits])
    sums = weighted(shares, [fit.held_out for fit in fits])
    shrinkage = _shrinkage(backwards, sums)
    return shrinkage * gains, shrinkage * sums[::-1]


def _shrinkage(runs: Runs, held_out: Array) -> Array:
    """(output,) the slope of the targets on their held-out estimates, from 0 to 1. It is 0 where those are noise."""
    return np.asarray((runs.stakes @ (held_out * runs.targets) / (runs.stakes @ held_out**2 + 1e-30)).clip(0, 1))


def _impulse_response(learner: Learner, size: int) -> Array:
    """(step, input, output)."""
    fresh = np.zeros(HORIZON, bool)
    impulses = np.zeros((size + 1, HORIZON, size), np.float32)
    impulses[:size, 0] = np.eye(size)
    responses = np.array([learner(impulse, fresh, None)[0] for impulse in impulses], float)
    return np.asarray((responses[:size] - responses[size]).swapaxes(0, 1))
