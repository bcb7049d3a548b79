"""Score a filter on runs whose true states are known, beside two plain baselines."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.frame import BOUNDS
from kbfilter.embeddings.classes import class_masses, nearest_class
from kbfilter.recovery import boxes, marginals, moments
from kbfilter.recovery.density import Density
from kbfilter.recovery.scores import row_scores

LEVELS = np.array([0.5, 0.8, 0.9, 0.95])
HEADLINE = 2
METRICS = ("rmse", "median_error", "nll", "energy_score", "coverage", "box_volume")
STATE_METRICS = ("rmse", "coverage", "spread", "accuracy", "bias")


def report(
    densities: Mapping[str, Density],
    truth: Array,
    runs: Array,
    labels: Sequence[Hashable],
    times: Array,
    states: Sequence[str],
    units: Sequence[str],
) -> xr.Dataset:
    """The filter's density comes first. `runs` numbers each row's sequence. Rows with no whole state are skipped."""
    known = np.flatnonzero(np.isfinite(truth).all(1))
    if not len(known):
        raise InputError("there is no row with a whole state to score")
    scores = [row_scores(density[known], truth[known], LEVELS) for density in densities.values()]
    ours, runs = scores[0], runs[known]
    overall = np.array([_metrics(rows, slice(None)) for rows in scores])
    edges = runs.searchsorted(np.arange(len(labels) + 1))
    by_run = [_metrics(ours, slice(a, b)) if b > a else [np.nan] * len(METRICS) for a, b in pairwise(edges)]
    variables = {
        **dict(zip(METRICS, overall[0], strict=True)),
        "scores": (("estimator", "metric"), overall),
        "sequence_scores": (("sequence", "metric"), by_run),
        **_by_state(next(iter(densities.values()))[known], truth[known]),
        "level_coverage": (("estimator", "level"), [rows["covered"].mean(0) for rows in scores]),
        "level_box_volume": (("estimator", "level"), [np.median(rows["volume"], axis=0) for rows in scores]),
        "row_error": ("row", ours["error"]),
        "row_nll": ("row", ours["nll"]),
        "pit": (("row", "state"), ours["pit"]),
    }
    names = np.array(labels)
    coords = {
        "estimator": list(densities),
        "metric": list(METRICS),
        "level": LEVELS,
        "sequence": names,
        "state": list(states),
        "state_metric": list(STATE_METRICS),
        "ci_bound": list(BOUNDS),
        "units": ("state", list(units)),
    }
    return xr.Dataset(variables, coords).assign_coords(
        row=known, time=("row", times[known]), row_sequence=("row", names[runs])
    )


def _by_state(density: Density, truth: Array) -> dict[str, Any]:
    """The report's variables that have a value for each state, in its own units.

    The metrics are the RMSE, how often the state's own 90% interval held, its standard deviation over its real error,
    how often the likeliest class was right, and the mean of the estimate less the truth. Classes have no such bias.
    """
    space = density.space
    means = moments.mean(density)
    residuals = space.difference(means, truth)
    errors = np.sqrt((residuals**2).mean(0))
    deviations = np.sqrt(moments.covariance(density).diagonal(0, 1, 2).mean(0))
    ends = marginals.equal_intervals(density, LEVELS[HEADLINE])
    held = np.empty(space.size)
    right = np.full(space.size, np.nan)
    for j, own in enumerate(np.arange(space.size)[:, None]):
        held[j] = boxes.holds(space.select(own), ends[:, own], truth[:, own]).mean()
        if space.is_discrete[j]:
            chances = class_masses(density.marginal(own).mixture, 0, space.classes[j])
            right[j] = (chances.argmax(1) == nearest_class(space.classes[j], truth[:, j])).mean()
    signed = np.where(space.is_discrete, np.nan, residuals * space.scale)
    metrics = [errors * space.scale, held, deviations / errors.clip(1e-300), right, signed.mean(0)]
    ends_near_mean = means[:, None] + space.difference(ends.mT, means[:, None])  # an angle's on the same turn
    return {
        "state_scores": (("state", "state_metric"), np.column_stack(metrics)),
        "row_mean": (("row", "state"), space.restore(means)),
        "row_truth": (("row", "state"), space.restore(means - residuals)),
        "row_residual": (("row", "state"), signed),
        "row_interval": (("row", "state", "ci_bound"), space.restore(ends_near_mean).mT),
    }


def _metrics(rows: Mapping[str, Array], part: slice) -> list[float]:
    errors = rows["error"][part]
    return [
        np.sqrt(np.mean(errors**2)),
        np.median(errors),
        rows["nll"][part].mean(),
        rows["energy_score"][part].mean(),
        rows["covered"][part, HEADLINE].mean(),
        np.median(rows["volume"][part, HEADLINE]),
    ]
