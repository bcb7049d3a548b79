"""Time zones as text, so that a file can hold them, and local times as instants."""

import datetime
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.errors import InputError


def zone_name(times: pd.DatetimeIndex) -> str:
    """A name that opens on any machine: the zone's key in the IANA database, or else its offset from UTC."""
    sample = pd.DatetimeIndex(times[:1].append(times[-1:]))
    for name in (*re.findall(r"zoneinfo/([\w/+-]+)", repr(times.tz)), *re.findall(r"[A-Z][\w/+:-]+", str(times.tz))):
        with suppress(KeyError, ValueError):
            if sample.tz_convert(name).tz_localize(None).equals(sample.tz_localize(None)):
                return str(name)
    return str(datetime.timezone(sample[0].utcoffset() or datetime.timedelta())) if len(sample) else "UTC"


def in_zone(times: pd.DatetimeIndex, name: str) -> pd.DatetimeIndex:
    """Dates in UTC, on the clock of a named zone. They stay in UTC if this machine does not know it."""
    times = times.tz_localize("UTC") if times.tz is None else times
    with suppress(KeyError, ValueError):
        return times.tz_convert(name)
    return times


def require_zone(name: str) -> None:
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError, TypeError, OSError):
        raise InputError(f"there is no time zone {name!r}; give one such as Europe/Berlin or +01:00") from None


def localised(times: "pd.Series[Any]", zone: str, runs: "pd.Series[Any] | None" = None) -> "pd.Series[Any]":
    """Dates in a zone, with NaT for those that its clocks skip. Rows with the same label in `runs` follow each other.

    In the hour that autumn repeats, the second pass starts where the stamps step back. pandas' own inference needs
    one run, and refuses one that ends within that hour.
    """
    if times.dt.tz is not None:
        return pd.Series(times.dt.tz_convert(zone))
    earlier, later = _both_instants(times, zone)
    is_open = (earlier < later).to_numpy()
    labels = np.zeros(len(times)) if runs is None else runs.to_numpy()
    steps = times.groupby(labels).diff().dt.total_seconds()
    if (steps < 0).sum() > (steps > 0).sum() and is_open.any():  # the newest row is first
        return localised(times[::-1], zone, None if runs is None else runs[::-1])[::-1]
    nights = [labels[is_open], earlier[is_open].dt.tz_convert(None).dt.year.to_numpy()]
    is_back = times[is_open].groupby(nights).diff() <= pd.Timedelta(0)
    # A run that starts within the hour and leaves it without stepping back was in the second pass all along.
    starts_within = steps[is_open].isna().groupby(nights).transform("any")
    is_left = (times != times.groupby(labels).transform("last"))[is_open].groupby(nights).transform("all")
    is_second = np.zeros(len(times), bool)
    is_second[is_open] = is_back.groupby(nights).cummax()
    is_second[is_open] |= starts_within & is_left & ~is_back.groupby(nights).transform("any")
    return earlier.mask(is_second, later)


def not_before(times: "pd.Index[Any]", zone: str, latest: Any, window: float) -> "pd.Index[Any]":
    """For rows that follow the `latest`, give or take `window` seconds: in the repeated hour, its second pass."""
    if not isinstance(times, pd.DatetimeIndex) or times.tz is None:
        return times
    later = _both_instants(times.tz_localize(None).to_series(), zone)[1]
    return times.where(times > latest - pd.Timedelta(seconds=window), pd.DatetimeIndex(later))


def _both_instants(times: "pd.Series[Any]", zone: str) -> tuple["pd.Series[Any]", "pd.Series[Any]"]:
    """The earlier and the later instant at which a zone's clocks show each time. Mostly they are the same."""
    summer, winter = (times.dt.tz_localize(zone, np.full(len(times), flag), "NaT") for flag in (True, False))
    return summer.mask(winter < summer, winter), winter.mask(winter < summer, summer)
