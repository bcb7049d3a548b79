"""Time zones as text, so that a file can hold them."""

import datetime
import re
from contextlib import suppress

import pandas as pd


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
