"""From time labels to steps. Jitter is one step, a gap is missing rows, and uneven steps are measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import LONGEST_GAP, require_within
from kbfilter.core.tags import stored
from kbfilter.data.sequences import Run, is_row_count

JITTER = 0.25
EARLIEST = 0.5
SHORTEST_DAY = 23 * 3600


class Ticks(NamedTuple):
    """A run's rows, with hidden ones where its gaps are."""

    elapsed: Array  # (tick,)
    shown: Array  # (row,) each real row's tick

    def spread(self, values: Array) -> Array:
        if len(self.shown) == len(self.elapsed):
            return values
        spread = np.full((len(self.elapsed), values.shape[1]), np.nan, values.dtype)
        spread[self.shown] = values
        return spread


def kind_of(times: "pd.Index[Any] | None") -> str:
    """Labels that are not times, such as words, count as rows."""
    if times is None or is_row_count(times):
        return "rows"
    if isinstance(times, pd.PeriodIndex):
        return "numbers"
    return {"M": "dates", "m": "numbers", "i": "numbers", "u": "numbers", "f": "numbers"}.get(times.dtype.kind, "rows")


def intervals(run: Run) -> Array:
    """The time (row − 1,) from each row to the next, in seconds for dates."""
    times = run.times
    if times is None or (kind_of(times) == "rows" and not is_row_count(times)):
        return np.ones(max(len(run) - 1, 0))
    if times.hasnans:
        raise InputError(f"the time is missing in {run.place(int(times.isna().argmax()))}")
    if times.dtype.kind in "Mm":
        gaps = np.diff(times.to_numpy(cast(Any, times.dtype).base)) / np.timedelta64(1, "s")  # zoned dates give UTC
    else:
        numbers = (
            times.asi8
            if isinstance(times, pd.PeriodIndex)
            else times.to_numpy(float if times.dtype.kind == "f" else np.int64)
        )
        gaps = np.diff(numbers).astype(float)
    if not (is_fine := (gaps > 0) & (gaps < np.inf)).all():
        row = int(is_fine.argmin()) + 1
        raise InputError(
            f"times must increase, but {run.place(row)} has {times[row]} after {times[row - 1]}; "
            "sort the rows, drop repeats, or mark separate runs in a sequence column"
        )
    return np.asarray(gaps)


@stored("clock")
@dataclass(frozen=True)
class Clock:
    kind: str  # "rows", "numbers" or "dates"
    step: float
    uneven: tuple[float, float] | None = None  # the range of steps that the motion has learned, if they vary

    @classmethod
    def fit(cls, runs: Sequence[Run]) -> "Clock":
        timed = [run for run in runs if kind_of(run.times) != "rows"]
        kinds = {kind_of(run.times) for run in timed}
        if len(kinds) > 1:
            raise InputError("some sequences are timed by dates and others by numbers")
        gaps = np.concatenate([intervals(run) for run in timed or runs])
        if not len(gaps):
            return cls("rows", 1.0)
        kind = kinds.pop() if kinds else "rows"
        # The step is the typical gap or, where rows often drop out, the typical short one.
        for guess in np.quantile(gaps, [0.1, 0.5], method="nearest"):
            step = float(np.median(gaps[abs(gaps / guess - 1) < 0.45]))
            ratios = gaps / step
            counted = ratios[ratios < 8]
            if (abs(counted - counted.round().clip(1)) > JITTER).mean() < 0.05 and ratios.min() >= EARLIEST:
                return cls(kind, step)
        step = float(np.median(gaps))
        return cls(kind, step, (float(gaps.min() / step), float(np.quantile(gaps, 0.995, method="nearest") / step)))

    def step_for(self, run: Run) -> float:
        """One step in this run's own labels."""
        kind = kind_of(run.times)
        if kind == self.kind:
            return self.step
        if kind == "rows":
            if self.uneven:
                raise InputError("the model was trained on uneven time steps, so it needs time labels")
            return 1.0
        if self.kind != "rows":
            raise InputError(f"the model was trained on times given as {self.kind}, but these are {kind}")
        return self.step if len(run) < 2 else Clock.fit([run]).step

    def ticks(self, run: Run, step: float | None = None) -> Ticks:
        if run.times is None and not self.uneven:
            return Ticks(np.r_[np.inf, np.ones(len(run))][: len(run)], np.arange(len(run)))
        step = step or self.step_for(run)
        ratios = intervals(run) / step
        if self.uneven:
            counts = np.where(ratios <= self.uneven[1] * 1.001, 1, np.maximum(ratios.round(), 2))
            lengths = ratios / counts
        else:
            counts, lengths = ratios.round().clip(1), np.ones(len(ratios))
            self._require_even(run, ratios, counts, step)
        is_long = counts > LONGEST_GAP + 1
        counts = np.r_[1, np.where(is_long, 1, counts)][: len(run)].astype(int)
        require_within("rows in one call, counting those in gaps", counts.sum())
        lengths = np.r_[np.inf, np.where(is_long, np.inf, lengths)][: len(run)]
        return Ticks(np.repeat(lengths, counts), counts.cumsum() - 1)

    def known_step(self, run: Run) -> float | None:
        """None while a model trained without times has seen too little of this run's."""
        is_unknown = self.kind == "rows" != kind_of(run.times) and len(run.times if run.times is not None else ()) < 2
        return None if is_unknown else self.step_for(run)

    def ticks_after(self, recent: "pd.Index[Any] | None", run: Run, step: float | None) -> Ticks:
        """For rows that continue a run whose last labels were `recent`."""
        if recent is None or run.times is None or kind_of(recent) != kind_of(run.times):
            if recent is None and kind_of(run.times) == "rows" and not self.uneven:
                ticks = self.ticks(run)
                return ticks._replace(elapsed=np.r_[1, ticks.elapsed[1:]])
            raise InputError("these rows must be timed in the same way as the ones before")
        times = recent[-1:].append(run.times).rename(run.times.name)
        ticks = self.ticks(Run({}, times, positions=np.arange(-1, len(run))), step)
        return Ticks(ticks.elapsed[1:], ticks.shown[1:] - 1)

    def _require_even(self, run: Run, ratios: Array, counts: Array, step: float) -> None:
        misfit = np.where(ratios < 8, abs(ratios - counts), 0)
        is_off = (ratios < EARLIEST) | (misfit > 0.48)
        if len(ratios) >= 8 and (misfit > JITTER).mean() > 0.25:
            is_off |= misfit > JITTER
        if is_off.any():
            row = int(is_off.argmax())
            raise InputError(
                f"{run.place(row + 1)} comes {ratios[row] * step:.4g} after the last, but the model moves in even "
                f"steps of {step:.4g}; resample the data, or train on times as uneven as these"
            )


@stored("moment")
@dataclass(frozen=True)
class Moment:
    """A few time labels, in a form that can be saved."""

    labels: tuple[str | int | float, ...]
    dtype: str
    name: str | None

    @classmethod
    def of(cls, times: "pd.Index[Any]") -> "Moment":
        labels = times.tolist() if times.dtype.kind in "iuf" else map(str, times)
        return cls(tuple(labels), str(times.dtype), None if times.name is None else str(times.name))

    def times(self) -> "pd.Index[Any]":
        if self.dtype.startswith("datetime") and "," in self.dtype:
            return pd.Index(
                pd.to_datetime(list(map(str, self.labels)), utc=True, format="ISO8601"), name=self.name
            ).astype(self.dtype)
        return pd.Index(self.labels, name=self.name).astype(self.dtype)


def following(times: "pd.Index[Any]", step: float, count: int) -> "pd.Index[Any]":
    """The `count` labels after `times`, keeping to the calendar where the dates do."""
    ahead, last = np.arange(1, count + 1), times[-1]
    if isinstance(times, pd.PeriodIndex):
        return pd.PeriodIndex([last + round(k * step) for k in ahead], freq=times.freq)
    is_calendar = isinstance(times, pd.DatetimeIndex) and len(times) > 2 and step >= SHORTEST_DAY
    if is_calendar and (frequency := pd.infer_freq(pd.DatetimeIndex(times))):
        return pd.date_range(last, periods=count + 1, freq=frequency)[1:]
    if times.dtype.kind not in "Mmiuf":
        return pd.Index(ahead)
    stride: Any = int(step) if times.dtype.kind in "iu" and float(step).is_integer() else step
    if times.dtype.kind in "Mm":
        stride = pd.Timedelta(seconds=step).round("us" if step > 1e-3 else "ns")
    future: pd.Index[Any] = pd.Index(ahead) * stride + last
    return future.rename(times.name)
