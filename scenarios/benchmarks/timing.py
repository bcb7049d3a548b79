"""The one way that the benchmarks take a time."""

import math
import time
from collections.abc import Callable
from typing import Any


def seconds(work: Callable[[], Any], repeats: int = 3, enough: float = math.inf) -> float:
    """The best of some runs. One that takes longer than `enough` is not repeated."""
    best = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if (best := min(best, time.perf_counter() - start)) > enough:
            break
    return best
