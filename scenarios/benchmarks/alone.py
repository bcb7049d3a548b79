"""Jobs that speed.py runs in a fresh process. Each prints its seconds and the process's peak gigabytes (on Linux)."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

from timing import seconds

import kbfilter as kb


def fit(rows: int) -> Callable[[], object]:
    train, model = kb.simulators.lorenz().simulate(rows, 0), kb.KernelBayesFilter(rng=0)
    return lambda: model.fit(*train)


def stream(rows: int) -> Callable[[], object]:
    train, test = (kb.simulators.oscillator().simulate(2000, seed) for seed in (0, 1))
    tracker, readings = kb.KernelBayesFilter(rng=0).fit(*train).start(), test.observations.to_numpy()
    return lambda: sum(tracker.extend(readings).mean().to_numpy() for _ in range(rows // len(readings)))


def small(rows: int) -> Callable[[], object]:
    train, test = (kb.simulators.lorenz().simulate(rows, seed) for seed in (0, 1))
    models = [kb.KernelBayesFilter(rule, rng=0) for rule in ("auto", "iw")]
    return lambda: [model.fit(*train).filter(test.observations).summary() for model in models]


if __name__ == "__main__":
    work = {job.__name__: job for job in (fit, stream, small)}[sys.argv[1]](int(sys.argv[2]))
    taken = seconds(work, repeats=1)
    # getrusage would count the parent's peak too.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps([taken, int(kilobytes) / 1e6]))
