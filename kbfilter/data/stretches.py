"""The stretches of a scored run where the filter did worst, and how to show them."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array

STRETCHES = 5
LONGEST = 50  # scored rows
SURPRISING = 2.0  # standard deviations


def with_worst_stretches(report: xr.Dataset, surprise: Callable[[Array], Array], channels: Sequence[str]) -> xr.Dataset:
    """Add those of the highest mean NLL. `surprise` gives each channel's over some rows."""
    nll, runs = report["row_nll"].to_numpy().clip(max=1e6), report["row_sequence"].to_numpy()
    length = int(np.clip(len(nll) // (4 * STRETCHES), 1, min(LONGEST, np.unique(runs, return_counts=True)[1].max())))
    means = np.convolve(nll, np.full(length, 1 / length), "valid")
    means[runs[: len(means)] != runs[length - 1 :]] = -np.inf
    firsts: list[int] = []
    while len(firsts) < STRETCHES and means.max() > -np.inf:
        firsts.append(first := int(means.argmax()))
        means[max(first - length + 1, 0) : first + length] = -np.inf
    rows, times = np.add.outer(np.array(firsts, int), np.arange(length)), report["time"].to_numpy()
    surprises = np.array([surprise(own) for own in report["row"].to_numpy()[rows]]).reshape(len(rows), len(channels))
    return report.assign(
        stretch_sequence=("stretch", runs[rows[:, 0]]),
        stretch_start=("stretch", times[rows[:, 0]]),
        stretch_end=("stretch", times[rows[:, -1]]),
        stretch_rmse=("stretch", np.sqrt((report["row_error"].to_numpy()[rows] ** 2).mean(1))),
        stretch_nll=("stretch", nll[rows].mean(1)),
        stretch_surprise=(("stretch", "channel"), surprises),
    ).assign_coords(channel=list(channels))


def worst_stretches(report: xr.Dataset) -> pd.DataFrame:
    """As a table, with the three channels that were furthest from what the true state calls for."""
    names = ("sequence", "start", "end", "rmse", "nll")
    table = pd.DataFrame({name: report[f"stretch_{name}"].to_numpy() for name in names})
    surprises = (own.to_series().nlargest(3) for own in report["stretch_surprise"])
    notes = [", ".join(f"{name} ({size:.1f} sd)" for name, size in own[own > SURPRISING].items()) for own in surprises]
    return table.assign(surprising_channels=[note or "none" for note in notes])


def telling_stretches(report: xr.Dataset) -> pd.DataFrame:
    """As `worst_stretches`, without the columns that are the same for want of runs or of surprises."""
    table = worst_stretches(report)
    is_empty = {"sequence": report.sizes["sequence"] == 1, "surprising_channels": table.iloc[:, -1].eq("none").all()}
    return table.drop(columns=[name for name, says_nothing in is_empty.items() if says_nothing])
