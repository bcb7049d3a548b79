"""A report's scores in a few sentences, allowing for how few independent errors a run holds."""

import numpy as np
import xarray as xr
from scipy import fft
from scipy.special import stdtrit

from kbfilter.core.arrays import Array

NOMINAL = 0.9
TOLERABLE = 0.03  # of coverage, however sure the difference is
NOTABLE_BIAS = 0.25  # of the RMSE
LOPSIDED = 0.75  # the share of rows on one side that is worth a mention, even if it may be chance
FEW = 10  # independent errors
MOST_NAMED = 3


def independent_rows(series: Array) -> float:
    """How many independent values a `series` (row,) is worth: n / (1 + 2 Σ ρ_k).

    The sum runs over the autocorrelations up to the first that is not positive (compare Geyer 1992).
    """
    spectrum = abs(fft.rfft(series - series.mean(), 2 * len(series))) ** 2
    covariances = fft.irfft(spectrum)[: len(series)]
    if not covariances[0] > 0:
        return float(len(series))
    end = int(np.argmax(np.r_[covariances, 0] <= 0))
    return float(len(series) / (1 + 2 * covariances[1:end].sum() / covariances[0]))


def verdict(report: xr.Dataset) -> str:
    """One sentence to a line: the gain on the baselines, any bias, the error bars, the worst runs, and what to try."""
    bias, is_biased = _bias(report)
    bars, coverage_side = _error_bars(report)
    lines = [_gain(report), bias, bars, _worst(report), _advice(report, is_biased, coverage_side)]
    return "\n".join(filter(None, lines))


def _rmse(report: xr.Dataset, estimator: str) -> float:
    return float(report["scores"].sel(estimator=estimator, metric="rmse"))


def _gain(report: xr.Dataset) -> str:
    own = _rmse(report, "kbfilter")

    def against(estimator: str) -> str:
        ratio = own / (_rmse(report, estimator) + 1e-300)
        if abs(ratio - 1) < 0.02:
            return "about the same as"
        if 0 < ratio < 0.1:
            return f"{1 / ratio:,.0f} times less than"
        return f"{1 - ratio:.0%} below" if ratio < 1 else f"{ratio:.2f} times"

    baselines = (
        f"{against('kalman decoder')} a Kalman decoder's, and {against('training marginal')} that of no readings"
    )
    rights = report["state_scores"].sel(state_metric="accuracy").to_series().dropna()
    classes = "".join(f" The class of {name} is right on {share:.0%} of the rows." for name, share in rights.items())
    return f"The RMSE is {own:.3g}: {baselines}.{classes}"


def _bias(report: xr.Dataset) -> tuple[str, bool]:
    """Also whether any is beyond chance, by Student's t on the independent errors."""
    found = []
    for j, name in enumerate(report["state"].values):
        errors = report["row_residual"].to_numpy()[:, j]
        if np.isnan(errors).any() or abs(bias := errors.mean()) <= NOTABLE_BIAS * np.sqrt(np.mean(errors**2)):
            continue
        count = independent_rows(errors)
        is_sure = abs(bias) > stdtrit(max(count - 1, 1), 0.975) * errors.std() / np.sqrt(count)
        share = np.mean(errors * bias > 0)
        if is_sure or share >= LOPSIDED:
            size = f"{abs(bias):.3g} {report['units'].values[j]}".rstrip()
            note = f"{name} is too {'high' if bias > 0 else 'low'} on {share:.0%} of the rows, by {size} on average"
            doubt = f" (with about {count:.0f} independent errors, that may be chance)"
            found.append((bool(is_sure), share, note + doubt * (not is_sure)))
    if not found:
        return "There is no clear bias." * bool(np.isfinite(report["row_residual"]).any()), False
    found.sort(reverse=True)
    others = f"; {len(found) - MOST_NAMED} more lean to one side" * (len(found) > MOST_NAMED)
    return f"The estimate of {'; that of '.join(note for *_, note in found[:MOST_NAMED])}{others}.", found[0][0]


def _error_bars(report: xr.Dataset) -> tuple[str, int]:
    """Also −1 if they are too narrow and 1 if too wide, by two binomial standard errors on the independent rows."""
    coverage = float(report["coverage"])
    count = independent_rows(abs(report["pit"].to_numpy() - 0.5).max(1))
    chance = 2 * np.sqrt(NOMINAL * (1 - NOMINAL) / count)
    held = f"the 90% box held the truth on {coverage:.0%} of the rows"
    allowance = f"with about {count:,.0f} independent errors, chance allows ± {100 * chance:.0f} points"
    if np.isnan(report["row_residual"]).all() and coverage >= NOMINAL:
        return f"The error bars hold: {held}, as a box takes in whole classes.", 0
    if abs(coverage - NOMINAL) > max(chance, TOLERABLE):
        side = 1 if coverage > NOMINAL else -1
        return f"The error bars are too {'wide' if side > 0 else 'narrow'}: {held}; {allowance}.", side
    if count < FEW or abs(coverage - NOMINAL) > 2 * TOLERABLE:
        return f"These rows are too few to judge the error bars: {held}, but {allowance}.", 0
    return f"The error bars hold: {held}; {allowance}.", 0


def _worst(report: xr.Dataset) -> str:
    errors = report["sequence_scores"].sel(metric="rmse").to_series().dropna()
    if len(errors) > 1:
        worst = errors.nlargest(min(2, len(errors) - 1))
        named = " and ".join(f"{label} (RMSE {error:.3g})" for label, error in worst.items())
        return f"The worst run{'s are' if len(worst) > 1 else ' is'} {named}; the median run has {errors.median():.3g}."
    if not report.sizes["stretch"]:
        return ""
    first, last = (report[name].to_series().iloc[0] for name in ("stretch_start", "stretch_end"))
    error = float(report["stretch_rmse"][0])
    return f"The worst stretch, by NLL, is from time {first} to {last}, with an RMSE of {error:.3g}."


def _advice(report: xr.Dataset, is_biased: bool, coverage_side: int) -> str:
    own = _rmse(report, "kbfilter")
    if is_biased:
        return (
            "Next, run check to see whether a channel has shifted. Occasional known states correct a bias, and so "
            "does training on runs like these."
        )
    if coverage_side < 0:
        return "Next, run check to see whether these runs are like the training runs, and calibrate on one of them."
    if own > 1.05 * _rmse(report, "kalman decoder"):
        return "Next, try rule='gaussian' or more varied training runs, as a linear filter does better on these."
    if own > 0.9 * _rmse(report, "training marginal"):
        return "Next, look for a better channel, as these say little of the state; importance ranks them."
    if coverage_side > 0:
        return "Next, calibrate on a labelled run like these, to narrow the error bars."
    return "Next, learning_curve says whether more data would help, and importance which channels could go."
