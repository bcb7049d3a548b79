"""A run's verdict with no truth: is it like the training runs, and if not, since when and in which channels?"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.memo import Memo
from kbfilter.core.threads import one_thread
from kbfilter.data.clock import Ticks
from kbfilter.data.schema import Schema
from kbfilter.embeddings.belief import Rows
from kbfilter.insight.symptoms import SYMPTOMS, Limits, Yardstick, channels_of
from kbfilter.models.kept import KeptRows

LEAST_ROWS, LEAST_TRAINING_ROWS = 20, 100
TRAINING_WINDOWS = 20
LONGEST_WINDOW = 100  # rows
LASTING = 0.1  # the share of a run that must be at twice the limit; a smaller excess must last longer
MOST_NAMED = 3


@dataclass(frozen=True)
class Reference:
    """What the training runs were like."""

    names: tuple[str, ...]  # the observations' and then the controls'
    yardstick: Yardstick
    symptoms: Array  # (symptom, training row, column)

    @classmethod
    def fit(cls, schema: Schema, kept: KeptRows) -> "Reference":
        cells = np.c_[kept.observations, kept.controls]
        is_logged = np.isfinite(np.c_[cells, kept.states]).any(1)  # the rest only fill gaps in time
        if (count := int(is_logged.sum())) < LEAST_TRAINING_ROWS:
            raise InputError(f"check needs a model with {LEAST_TRAINING_ROWS} training rows, and this one has {count}")
        spaces = schema.observations.space, schema.controls.space
        angles = np.concatenate([space.angles for space in spaces])
        zeros = np.concatenate([-space.centre / space.scale for space in spaces])
        with one_thread():
            fitted = Yardstick.fit(cells[is_logged], angles, zeros, kept.elapsed[is_logged], kept.folds[is_logged])
        return cls(schema.observations.columns.names + schema.controls.columns.names, *fitted)

    @cached_property
    def _limits(self) -> Memo[int, Limits]:
        """By the window's length."""
        return Memo(8)

    def check(self, rows: Rows, ticks: Ticks, times: "pd.Index[Any]") -> xr.Dataset:
        """See `KernelBayesFilter.check`. The arguments are what a tracker prepares of one run."""
        cells, elapsed, times = _by_step(rows, ticks, times)
        if len(cells) < LEAST_ROWS:
            raise InputError(f"check needs a run of at least {LEAST_ROWS} rows, and this one has {len(cells)}")
        window = min(int(np.clip(self.symptoms.shape[1] // TRAINING_WINDOWS, LEAST_ROWS, LONGEST_WINDOW)), len(cells))
        with one_thread():
            symptoms = self.yardstick(cells, elapsed)
        limits = self._limits.get(window, partial(Limits.of, self.symptoms))
        distances = limits.distances(symptoms, window)
        columns = channels_of(self.yardstick.angles)
        owned = [np.flatnonzero(columns == channel) for channel in range(len(self.names))]
        by_row = np.column_stack([abs(distances[..., own]).max((0, 2)) for own in owned])

        stretch, excess = _worst_stretch(by_row.max(1))
        is_stale = excess > LASTING * len(cells)
        if not is_stale:
            stretch = slice(0, len(cells))
        signed = distances[:, stretch].mean(1)
        sizes = abs(distances[:, stretch]).mean(1)
        by_channel = by_row[stretch].mean(0)
        is_suspect = is_stale & (by_channel >= min(1, by_channel.max()))
        meanings = [_meaning(sizes[:, own], signed[:, own]) for own in owned]
        kind, column = np.unravel_index(abs(signed).argmax(), signed.shape)
        first = _onset(symptoms[kind, :, column] - limits.usual[kind, 0, column], stretch)

        ends = pd.Series(times[[first, stretch.stop - 1]]).where(np.full(2, is_stale))
        found = xr.Dataset(
            {
                "is_stale": is_stale,
                "since": ends.iloc[0] if is_stale else ends.to_numpy()[0],
                "until": ends.iloc[1] if is_stale else ends.to_numpy()[1],
                "distance": ("channel", by_channel),
                "is_suspect": ("channel", is_suspect),
                "symptom": ("channel", np.where(is_suspect, meanings, "")),
                "row_distance": (("time", "channel"), by_row),
            },
            {"channel": list(self.names), "time": times.rename("time")},
        )
        return found.assign_attrs(verdict=_verdict(found, times[first], times[stretch.stop - 1]))


def _by_step(rows: Rows, ticks: Ticks, times: "pd.Index[Any]") -> tuple[Array, Array, "pd.Index[Any]"]:
    """The cells (row, channel), elapsed steps and labels of the logged rows.

    Readings that came on their own clocks are gathered into whole steps, as those of training were.
    """
    cells = np.c_[rows.observations, rows.controls][ticks.shown]
    elapsed = rows.elapsed[ticks.shown]
    if not rows.is_split:
        return cells, elapsed, times
    steps = np.rint(np.where(np.isinf(rows.elapsed), 1, rows.elapsed).cumsum())[ticks.shown]
    firsts = np.unique(steps, return_index=True)[1]
    return pd.DataFrame(cells).groupby(steps).last().to_numpy(), elapsed[firsts], times[firsts]


def _worst_stretch(distances: Array) -> tuple[slice, float]:
    """The rows with the greatest sum of min(distance, 2) − 1, and that sum: the CUSUM of Page (1954)."""
    sums = np.r_[0, (distances.clip(max=2) - 1).cumsum(dtype=float)]
    rises = sums - np.minimum.accumulate(sums)
    end = int(rises.argmax())
    return slice(int(sums[: end + 1].argmin()), end), float(rises[end])


def _onset(symptom: Array, stretch: slice) -> int:
    """The likeliest row for `symptom` (row,) to have stepped from 0 to its mean over the `stretch`.

    Windows blur a step, and single rows do not. For Gaussian noise it is where Σ m (s − m / 2) is least.
    """
    known = np.ma.masked_invalid(symptom[: stretch.stop])
    shift = known[stretch].mean() if known[stretch].count() else 0.0
    return int(np.r_[0, (shift * (known - shift / 2)).filled(0).cumsum()[:-1]].argmin())


def _meaning(sizes: Array, signed: Array) -> str:
    """Of the greatest of one channel's distances (symptom, column)."""
    kind, column = np.unravel_index(sizes.argmax(), sizes.shape)
    return SYMPTOMS[kind].low if signed[kind, column] < 0 else SYMPTOMS[kind].high


def _verdict(found: xr.Dataset, first: Any, last: Any) -> str:
    if not found["is_stale"]:
        return "This run is like the training runs."
    times = found.get_index("time")
    span = "from its start" if first == times[0] else f"since time {first}"
    span += "" if last == times[-1] else f", until time {last}"
    suspects = found[["distance", "symptom"]].to_dataframe()[found["is_suspect"].to_numpy()]
    named = suspects.nlargest(MOST_NAMED, "distance")
    notes = [f"{name} {own.symptom} ({own.distance:.1f} times the limit)" for name, own in named.iterrows()]
    if others := len(suspects) - len(named):
        notes.append(f"and {others} more")
    return f"This run is unlike the training runs {span}: {'; '.join(notes)}."
