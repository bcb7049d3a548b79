"""The time of every call that users make, on a small input and on one ten times as large.

    python scenarios/benchmarks/calls.py

The problem is `kbfilter.simulators.bearings`: four state coordinates, seen through two angles.
"""

import contextlib
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from timing import seconds

import kbfilter as kb
from kbfilter.simulators import Track

SIZES = (500, 5000)
Call = tuple[str, Callable[[], Any]]


def fit(train: Track, rule: str = "auto") -> kb.KernelBayesFilter:
    return kb.KernelBayesFilter(rule, periodic_observations={0: math.tau, 1: math.tau}, rng=0).fit(*train)


def rules(train: Track, test: Track) -> Iterator[Call]:
    for rule in ("auto", "analogue", "kbr", "iw", "kalman"):
        model = fit(train, rule)
        yield f"`fit`, {rule}", partial(fit, train, rule)
        yield f"`filter` with means, {rule}", lambda model=model: model.filter(test.observations).mean()
        yield f"`smooth` with means, {rule}", lambda model=model: model.smooth(test.observations).mean()


def inference(model: kb.KernelBayesFilter, test: Track) -> Iterator[Call]:
    readings, tracker = test.observations, model.start()
    yield "`smooth`, lag 5", lambda: model.smooth(readings, lag=5).mean()
    yield "`sample_paths`, 100", lambda: model.sample_paths(readings, 100)
    yield "`most_probable_path`", lambda: model.most_probable_path(readings)
    yield "`evaluate`", lambda: model.evaluate(*test)
    yield "`step` with its mean, every row", lambda: [tracker.step(row).mean() for row in readings.to_numpy()]
    for of in ("states", "observations"):
        yield f"`forecast` of as many {of}", lambda of=of: tracker.forecast(len(readings), of=of).mean()


def recovery(model: kb.KernelBayesFilter, test: Track) -> Iterator[Call]:
    posterior, truth = model.filter(test.observations), test.states.to_numpy()
    yield "`filter` with densities", lambda: model.filter(test.observations).std()
    posterior.std()
    for method in (
        "map",
        "modes",
        "credible_interval",
        "credible_box",
        "highest_density_region",
        "entropy",
        "kurtosis",
    ):
        yield f"then `{method}`", getattr(posterior, method)
    yield "then the smallest box", partial(posterior.credible_box, kind="smallest")
    yield "then `probability`", partial(posterior.probability, truth - 1, truth + 1)
    yield "then `cdf`", partial(posterior.cdf, truth)
    yield "then `log_density`", partial(posterior.log_density, truth)
    yield "then `density` at 500 points", partial(posterior.density, truth[:500])
    yield "then `expect`", partial(posterior.expect, np.square)
    yield "then `sample`, 100", partial(posterior.sample, 100)
    yield "then `summary`", posterior.summary
    for name in ("result.nc", "result.zarr", "result.csv"):
        yield f"then `save`, {name}", partial(posterior.save, name)
    yield "`save`, model.nc", partial(model.save, "model.nc")
    for name in ("result.nc", "result.zarr", "model.nc"):
        yield f"`load`, {name}", partial(kb.load, name)


def commands(train: Track, test: Track) -> Iterator[Call]:
    def python(*arguments: str, given: bytes = b"") -> None:
        subprocess.run([sys.executable, *arguments], input=given, capture_output=True, check=True)

    train.table().to_csv("train.csv", index=False)
    test.table().to_csv("test.csv", index=False)
    yield "importing `KernelBayesFilter`", partial(python, "-c", "from kbfilter import KernelBayesFilter")
    for words in (
        f"fit train.csv -o model.nc --periodic y_*={math.tau}",
        "filter model.nc test.csv -o result.nc",
        "smooth model.nc test.csv -o result.nc",
        "forecast model.nc test.csv -o result.nc",
        "evaluate model.nc test.csv",
    ):
        yield f"`kbfilter {words.split()[0]}`", partial(python, "-m", "kbfilter", *words.split())
    live = partial(python, "-m", "kbfilter", "filter", "model.nc", "-", given=Path("test.csv").read_bytes())
    yield "`kbfilter filter` on standard input", live


def timed(rows: int) -> dict[str, float]:
    train, test = (kb.simulators.bearings().simulate(rows, seed) for seed in (0, 1))
    model = fit(train)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        groups = rules(train, test), inference(model, test), recovery(model, test), commands(train, test)
        return {what: seconds(work, repeats=2, enough=1.0) for group in groups for what, work in group}


if __name__ == "__main__":
    small, large = (timed(rows) for rows in SIZES)
    print("| Call | {:,} rows, ms | {:,} rows, ms |\n|---|--:|--:|".format(*SIZES))
    for what in small:
        print(f"| {what} | {1e3 * small[what]:,.0f} | {1e3 * large[what]:,.0f} |")
