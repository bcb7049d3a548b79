"""Time labels from several clocks, as numbers on one line."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.sequences import is_row_count, read_table, usable_times

SAME = 1e-6  # labels that differ by less than this share of the usual gap are one time


def comparable(times: "pd.Index[Any]", like: "pd.Index[Any]") -> "pd.Index[Any]":
    """The same times, in the zone of the others."""
    if isinstance(times, pd.DatetimeIndex) and isinstance(like, pd.DatetimeIndex):
        if (times.tz is None) != (like.tz is None):
            raise InputError("either all dates have a time zone, or none has")
        return times.tz_convert(like.tz) if like.tz else times
    is_numeric = times.dtype.kind in "iuf" and like.dtype.kind in "iuf"
    if len(times) and not (is_numeric or times.dtype.kind == like.dtype.kind == "m" or _are_periods(times, like)):
        raise InputError(f"times must all be numbers or all be dates, not {times.dtype} beside {like.dtype}")
    return times


def _are_periods(times: "pd.Index[Any]", like: "pd.Index[Any]") -> bool:
    return isinstance(times, pd.PeriodIndex) and times.dtype == like.dtype


def offsets(times: "pd.Index[Any]", like: "pd.Index[Any]") -> Array:
    """How long after the first of `like` each time is, in seconds for dates."""
    if not len(times := comparable(times, like)):
        return np.zeros(0)
    if isinstance(times, pd.PeriodIndex):
        return np.asarray(times.asi8 - like[0].ordinal, float)
    if times.dtype.kind in "Mm":
        return np.asarray(cast(Any, times - like[0]) / pd.Timedelta(seconds=1), float)
    kind = np.int64 if times.dtype.kind in "iu" and like.dtype.kind in "iu" else float
    return np.asarray(times.to_numpy(kind) - like.to_numpy(kind)[0], float)


def labels_at(numbers: Array, like: "pd.Index[Any]") -> "pd.Index[Any]":
    """The inverse of `offsets`."""
    if isinstance(like, pd.PeriodIndex):
        return pd.PeriodIndex.from_ordinals(like[0].ordinal + numbers.round().astype(int), freq=like.freqstr)
    gaps = pd.to_timedelta(numbers, "s") if like.dtype.kind in "Mm" else numbers
    return cast("pd.Index[Any]", pd.Index(like[0] + gaps, name="time"))


def union(indexes: Sequence["pd.Index[Any]"]) -> tuple["pd.Index[Any]", list[Array]]:
    """Every time in order, and where each index's own are among them. An earlier index's spelling is kept."""
    filled = [own for own in indexes if len(own)]
    if not filled:
        return indexes[0], [np.zeros(0, int)] * len(indexes)
    numbers = [offsets(own, filled[0]) for own in indexes]
    usual = min((np.median(np.diff(own)) for own in numbers if len(own) > 1), default=1e-3)
    order = np.argsort(flat := np.concatenate(numbers), kind="stable")
    places = np.empty(len(flat), int)
    places[order] = np.r_[0, np.cumsum(np.diff(flat[order]) > SAME * usual)]
    labels = filled[0].append([comparable(own, filled[0]) for own in filled[1:]])[np.unique(places, True)[1]]
    name = next((own.name for own in indexes if own.name is not None), None)
    return labels.rename(name), np.split(places, np.cumsum(list(map(len, indexes)))[:-1])


def as_times(given: Any, like: "pd.Index[Any]") -> "pd.Index[Any]":
    """The times that results are asked for. Dates may be text, and without a zone they are in that of the data."""
    if isinstance(given, pd.DataFrame):
        given = read_table(given, "at").times
    try:
        times = pd.Index(given if isinstance(given, pd.Index | pd.Series) else np.atleast_1d(given)).rename(None)
        if isinstance(like, pd.DatetimeIndex) and times.dtype.kind not in "iuf":
            times = pd.DatetimeIndex(times)
            times = times.tz_localize(like.tz) if times.tz is None else times
        times = comparable(cast("pd.Index[Any]", usable_times(times)), like)
    except (TypeError, ValueError) as error:
        raise InputError(f"at must be times like those of the rows ({error})") from None
    if is_row_count(like) and times.dtype.kind not in "iu":
        raise InputError("these rows have no times, so at must be whole row numbers; or give them a time column")
    if not (len(times) and times.is_monotonic_increasing and times.is_unique) or np.isinf(offsets(times, times)).any():
        raise InputError("at must be one or more times that increase")
    return times
