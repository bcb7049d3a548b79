"""The sizes past which the library refuses at once, rather than run out of time or memory."""

from kbfilter.core.errors import InputError

LIMITS = {
    "state coordinates": 64,
    "observation channels": 2048,
    "controls": 64,
    "training rows": 20_000_000,
    "atoms": 50_000,
    "rows in one call, counting those in gaps": 50_000_000,
    "forecast steps": 1_000_000,
    "numbers in one result": 250_000_000,
    "columns in one table": 50_000,
    "cells in one table": 500_000_000,
    "bytes in one unpacked file": 1_000_000_000,
    "bytes in one unpacked line": 50_000_000,
}
LONGEST_GAP = 2000
"""After more missing steps than this, a belief starts again from the training prior."""


def require_within(what: str, count: float, advice: str = "") -> None:
    if count > LIMITS[what]:
        raise InputError(f"too many {what}: {count:,.0f}, and the limit is {LIMITS[what]:,}{advice and '. '}{advice}")
