"""Speed, as ratios taken in one run with one thread on each side. A ratio above 1 is in kbfilter's favour.

    python scenarios/benchmarks/speed.py [GROUP ...] [--data FOLDER]

FOLDER holds further problems, as for accuracy.py. The peers need jax, filterpy and torch. A group whose peer is
missing is left out.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false")

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import peers
import problems
import rivals
import xarray as xr
from scipy import stats
from timing import seconds

import kbfilter as kb
from kbfilter.simulators import Track

Row = tuple[str, float, float, str]  # what, ratio, target, detail
LEVEL = 0.95  # for two times that should be equal, given the noise of timing
ROWS = 1500
folders: dict[str, Path] = {}


def versus(what: str, ours: float, theirs: float, target: float, note: str = "") -> Row:
    unit, scale = ("µs", 1e6) if min(ours, theirs) < 0.01 else ("s", 1)
    return (
        what,
        theirs / ours,
        target,
        f"{ours * scale:,.{1 + (unit == 's')}f} against {theirs * scale:,.{1 + (unit == 's')}f} {unit}{note}",
    )


class Case(NamedTuple):
    model: kb.KernelBayesFilter
    train: list[Track]
    test: Track
    fit_seconds: float

    def step(self, method: str = "filter", result: str = "mean") -> float:
        call, (_, readings, controls) = getattr(self.model, method), self.test
        return seconds(lambda: getattr(call(readings, controls), result)(), 2) / len(readings)

    def unscented_step(self) -> float:
        return seconds(peers.unscented(self.test.states.shape[1], self.test.observations.shape[1], 200)) / 200


@cache
def fitted(name: str) -> Case:
    if name in folders:
        (train, test, settings) = problems.read_folder(folders[name])
    else:
        train, test, settings = *([problems.STANDARD[name].simulate(2000, seed)] for seed in (0, 1)), {}
    model, short = kb.KernelBayesFilter(rng=0, **settings), Track(*(None if p is None else p[:ROWS] for p in test[0]))
    return Case(model, train, short, seconds(lambda: model.fit(*problems.by_role(train)), 1))


def overall(what: str, rows: list[Row], target: float) -> Row:
    return f"{what}, geometric mean", stats.gmean([row[1] for row in rows]), target, ""


def jax() -> Iterator[Row]:
    for name, system in problems.STANDARD.items():
        case = fitted(name)
        yield versus(
            f"filter, {name} / JAX particles", case.step(), seconds(peers.jax_particles(system, case.test)) / ROWS, 2
        )


def unscented() -> Iterator[Row]:
    filters, summaries = [], []
    for name in [*problems.STANDARD, *folders]:
        case = fitted(name)
        ours, theirs = case.step(), case.unscented_step()
        summaries.append(versus("", max(case.step(result="summary") - ours, 1e-6), 2 * theirs, 1))
        if name in folders:
            filters.append(versus(f"filter, {name} / UKF", ours, theirs, 0.3))
            yield filters[-1]
    if filters:
        yield overall("filter / UKF", filters, 1)
    yield overall("summary / 2 UKF steps", summaries, 1)


def live() -> Iterator[Row]:
    for name in ("volatility", "oscillator"):
        case = fitted(name)
        tracker, readings = case.model.start(), case.test.observations.to_numpy()
        times = [seconds(lambda: tracker.step(reading).mean(), 1) for reading in readings]  # noqa: B023
        yield versus(f"live step, {name} / UKF", np.median(times), case.unscented_step(), 2)
    with tempfile.TemporaryDirectory() as folder:
        case.model.save(path := Path(folder, "model.nc"))
        command = [sys.executable, "-m", "kbfilter", "filter", path, "-"]
        tables = (pd.concat([case.test.observations] * 4)[:rows].to_csv(index=False) for rows in (1, 5001))
        one, many = (seconds(lambda: subprocess.check_output(command, input=table, text=True), 1) for table in tables)  # noqa: B023
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:
            header, first, *lines = case.test.observations[:200].to_csv(index=False).splitlines(keepends=True)
            child.stdin.write(header + first)
            child.stdout.readline(), child.stdout.readline()
            waits = [seconds(lambda: (child.stdin.write(line), child.stdout.readline()), 1) for line in lines]  # noqa: B023
    yield versus("a row through standard input, of many that wait / 1 ms", (many - one) / 5000, 1e-3, 1)
    yield versus("a lone row through standard input / 1 ms", np.median(waits), 1e-3, 1)


def calls() -> Iterator[Row]:
    """The worst of the standard problems."""

    def backward(case: Case, method: str) -> Row:
        readings, controls = (None if part is None else part[:300] for part in case.test[1:])
        ours = (
            seconds(lambda: getattr(case.model, method)(readings, controls=controls), 2) / 300
        )  # the first may compile
        return versus(f"{method} / 4 filters", ours, 4 * case.step(), 1)

    def asked(case: Case) -> Row:
        def alone(call: str) -> float:
            return seconds(getattr(case.model.filter(*case.test[1:]), call), 1) / ROWS

        slowest, call = max((alone(call), call) for call in ("kurtosis", "entropy", "modes", "credible_interval"))
        return versus("other calls / summary", slowest, alone("summary"), 1, f", for {call}")

    for measure in (*(partial(backward, method=m) for m in ("smooth", "sample_paths", "most_probable_path")), asked):
        measure(fitted("ranges"))  # compiles
        (what, *figures, detail), name = min(
            ((measure(fitted(n)), n) for n in problems.STANDARD), key=lambda r: r[0][1]
        )
        yield what, *figures, f"{detail}, on {name}"


def fit() -> Iterator[Row]:
    for name in folders:
        case = fitted(name)
        yield versus(
            f"fit, {name} / GRU ensemble", case.fit_seconds, seconds(partial(rivals.recurrent, case.train), 1), 1
        )


def demo() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kbfilter", "demo", "--out", Path(folder, "demo")]
        run = partial(subprocess.check_output, command, env=os.environ | {"NUMBA_CACHE_DIR": folder})
        yield versus("the first demo, compiling included / 30 s", seconds(run, 1), 30, 1)
        yield versus("a later demo / 6 s", seconds(run, 1), 6, 1)


def apart(job: str, size: int, threads: int = 1) -> tuple[float, float]:
    """The seconds and the peak gigabytes of one of alone.py's jobs."""
    limits = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    command = [sys.executable, Path(__file__).with_name("alone.py"), job, str(size)]
    return tuple(json.loads(subprocess.check_output(command, env=os.environ | limits)))


def scale() -> Iterator[Row]:
    (small, _), (large, peak) = apart("fit", 20_000), apart("fit", 200_000)
    yield versus("fit, 200,000 rows / 10 fits of 20,000", large, 10 * small, 1, f"; peak {peak:.2f} GB")
    (small, least), (large, peak) = apart("stream", 100_000), apart("stream", 1_000_000)
    yield versus("streaming 1,000,000 rows / 10 streams of 100,000", large, 10 * small, LEVEL)
    yield "their peak memory", least / peak, LEVEL, f"{peak:.3f} against {least:.3f} GB"
    threads = os.cpu_count() or 1
    ours, theirs = (min(apart("small", 500, count)[0] for _ in range(3)) for count in (threads, 1))
    yield versus(f"a small job, {threads} BLAS threads / one", ours, theirs, LEVEL)
    case = fitted("oscillator")
    model, readings = case.model, case.test.observations[:1000].to_numpy()
    long = np.tile(readings, (100, 1))
    whole = seconds(lambda: model.filter(long).mean())
    yield versus("a step of 100,000 in one call / a step of 1,500", whole / len(long), case.step(), LEVEL)
    fleet = xr.DataArray(long.reshape(1000, 100, 2), dims=("track", "time", "channel"))
    yield versus("1,000 tracks of 100 / 1.5 long ones", seconds(lambda: model.filter(fleet).mean()), 1.5 * whole, 1)
    commands = ([sys.executable, "-m", "kbfilter", "--help"], [sys.executable, "-c", "import numpy"])
    ours, theirs = (seconds(lambda: subprocess.check_output(command), 5) for command in commands)  # noqa: B023
    yield versus("--help / 3 imports of NumPy", ours, 3 * theirs, 1)


def dask() -> Iterator[Row]:
    from distributed import Client, LocalCluster

    model, readings = fitted("lorenz").model, fitted("lorenz").test.observations.to_numpy()
    fleet = xr.DataArray(np.tile(readings[:1000, 0], (16, 1)), dims=("track", "time")).chunk(track=1)
    times = []
    for workers in (1, 2):
        options = {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
        with LocalCluster(**options) as cluster, Client(cluster), tempfile.TemporaryDirectory() as folder:
            model.filter(fleet[:4, :5]).summary().compute()  # the workers' imports
            times.append(seconds(lambda: model.filter(fleet).save(Path(folder, "fleet.zarr")), 1))
    yield versus("two Dask workers / one", times[1], times[0], 1.6)


GROUPS = {group.__name__: group for group in (jax, unscented, live, calls, fit, demo, scale, dask)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    folders.update(
        {name: path for name, path in problems.folders(options.data).items() if name not in problems.STANDARD}
    )
    print("| Work / peer | Ratio | Target | Met | Detail |\n|---|--:|--:|---|---|")
    for group in options.groups or GROUPS:
        try:
            for what, ratio, target, detail in GROUPS[group]():
                shown = f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2f}"
                print(
                    f"| {what} | {shown} | {target:,g} | {'yes' if ratio >= target else '**no**'} | {detail} |",
                    flush=True,
                )
        except ModuleNotFoundError as error:
            print(f"{group}: left out, as {error.name} is not installed", file=sys.stderr)
