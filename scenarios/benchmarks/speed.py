"""Speed, as ratios taken in one run with one thread on each side. A ratio above 1 is in kbfilter's favour.

    python scenarios/benchmarks/speed.py [GROUP ...] [--particles PYTHON]

The peers need jax, filterpy, stonesoup, kkf, scikit-learn and torch. `particles` needs NumPy 1, so PYTHON
is the interpreter of a second environment with particles and pandas. Rows whose peer is missing are left out.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", XLA_FLAGS="--xla_cpu_multi_thread_eigen=false")

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import peers
import problems
import rivals
import xarray as xr
from scipy import stats
from timing import seconds

import kbfilter as kb

Row = tuple[str, float, float, str]  # what, ratio, target, detail
FIXED_ATOMS = ("linear", "volatility", "oscillator", "spikes")
LEVEL = 0.95  # for two times that should be equal, given the noise of timing
particle_steps: dict[str, float] = {}


def versus(what: str, ours: float, theirs: float, target: float, note: str = "") -> Row:
    unit, scale = ("µs", 1e6) if ours < 0.01 else ("s", 1)
    return (
        what,
        theirs / ours,
        target,
        f"{ours * scale:,.{1 + (unit == 's')}f} against {theirs * scale:,.{1 + (unit == 's')}f} {unit}{note}",
    )


@cache
def fitted(name: str, rule: str = "auto") -> tuple[kb.KernelBayesFilter, Any, Any, Any]:
    system = problems.STANDARD[name]
    test = (None if part is None else part.to_numpy() for part in system.simulate(2000, 1))
    return kb.KernelBayesFilter(rule, rng=0).fit(*system.simulate(2000, 0)), *test


def step(name: str, rule: str = "auto", method: str = "filter", result: str = "mean") -> float:
    model, _, readings, controls = fitted(name, rule)
    return seconds(lambda: getattr(getattr(model, method)(readings, controls), result)()) / len(readings)


def against_peer(what: str, rule: str, peer: peers.Peer, steps: int, target: float, repeats: int = 1) -> Row:
    model, states, readings, _ = fitted("oscillator", rule)
    results: list[np.ndarray] = []
    theirs = seconds(lambda: results.append(peer(readings[:steps])), repeats) / steps
    ours, other = (
        np.linalg.norm(means - states[:steps]) for means in (model.filter(readings[:steps]).mean(), results[0])
    )
    return versus(what, step("oscillator", rule), theirs, target, f"; RMSE {ours / other - 1:+.1%}")


def published(rule: str) -> peers.Peer:
    name = fitted("oscillator", rule)[0].candidates_["share"].idxmax()
    settings = map(float, re.findall(r"\d[\d.e-]*", name))
    return peers.dense_rule(problems.STANDARD["oscillator"].simulate(2000, 0), kb.PublishedRule(rule, *settings))


def dense() -> Iterator[Row]:
    textbook = published("kbr")
    yield against_peer("default, oscillator / dense kbr", "auto", textbook, 20, 10_000)
    yield against_peer("kbr / dense kbr", "kbr", textbook, 150, 500)
    yield against_peer("iw / dense iw", "iw", published("iw"), 150, 500)


def particles() -> Iterator[Row]:
    for name, theirs in particle_steps.items():
        yield versus(f"filter, {name} / particles", step(name), theirs, 10 if name in FIXED_ATOMS else 2)
    for name, theirs in particle_steps.items():
        yield versus(f"summary, {name} / particles", step(name, result="summary") - step(name), theirs, 1)


def jax() -> Iterator[Row]:
    yield against_peer("default, oscillator / JAX particles", "auto", peers.jax_particles(), 2000, 2, repeats=3)


def gp() -> Iterator[Row]:
    for name in (name for name in problems.STANDARD if name not in FIXED_ATOMS):
        train, test = (problems.STANDARD[name].simulate(rows, 0) for rows in (2000, 100))
        run = rivals.gp_particles([train])
        yield versus(f"filter, {name} / GP particles", step(name), seconds(lambda: run(test), 1) / 100, 50)  # noqa: B023


def kalman() -> Iterator[Row]:
    yield against_peer("kalman / Stone Soup AKKF", "kalman", peers.adaptive_kernel_kalman(), 300, 10)
    yield against_peer("kalman / kkf", "kalman", peers.koopman_kalman(), 300, 10)


def live() -> Iterator[Row]:
    model, _, readings, _ = fitted("oscillator")
    tracker, ukf = model.start(), peers.unscented()
    times = [seconds(lambda: tracker.step(reading).mean(), 1) for reading in readings]  # noqa: B023
    yield versus("live step / filterpy UKF", np.median(times), seconds(lambda: ukf(readings)) / len(readings), 1)
    yield versus("live step, 99th percentile / 5 medians", np.quantile(times, 0.99), 5 * np.median(times), 1)


def recovery() -> Iterator[Row]:
    model, _, readings, _ = fitted("oscillator")
    line = np.linspace(-2, 2, 50)
    points, posterior = np.stack(np.meshgrid(line, line)).reshape(2, -1), model.filter(readings[:20])
    clouds = [posterior.embedding(t) for t in range(20)]
    theirs = (
        seconds(lambda: [stats.gaussian_kde(cloud.points.T, weights=cloud.weights)(points) for cloud in clouds]) / 20
    )
    yield versus(
        "50 by 50 grid / gaussian_kde", seconds(lambda: model.filter(readings).density(points.T)) / 2000, theirs, 10
    )
    for name in problems.STANDARD:
        yield versus(f"smooth, {name} / 4 filters", step(name, method="smooth"), 4 * step(name), 1)
    for rule in ("analogue", "kbr", "iw", "kalman"):
        ours = step("oscillator", rule, "smooth")
        yield versus(f"smooth, {rule} on oscillator / 4 filters", ours, 4 * step("oscillator", rule), 1)
    largest = max(fitted(name)[0].filter(*fitted(name)[2:]).to_dataset().nbytes / 2000 for name in problems.STANDARD)
    yield "largest stored step / 8 kB", 8000 / largest, 1, f"{largest:,.0f} bytes"


def fit() -> Iterator[Row]:
    for name, system in problems.STANDARD.items():
        train = system.simulate(2000, 0)
        ours = seconds(lambda: kb.KernelBayesFilter(rng=0).fit(*train), 1)  # noqa: B023
        yield versus(f"fit, {name} / GRU ensemble", ours, seconds(lambda: rivals.recurrent([train]), 1), 2)  # noqa: B023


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
    model, _, readings, _ = fitted("oscillator")
    long = np.tile(readings, (50, 1))
    whole = seconds(lambda: model.filter(long).mean())
    yield versus("a step of 100,000 in one call / a step of 2,000", whole / len(long), step("oscillator"), LEVEL)
    fleet = xr.DataArray(long.reshape(1000, 100, 2), dims=("track", "time", "channel"))
    yield versus("1,000 tracks of 100 / 1.5 long ones", seconds(lambda: model.filter(fleet).mean()), 1.5 * whole, 1)
    commands = ([sys.executable, "-m", "kbfilter", "--help"], [sys.executable, "-c", "import numpy"])
    ours, theirs = (seconds(lambda: subprocess.check_output(command), 5) for command in commands)  # noqa: B023
    yield versus("--help / 3 imports of NumPy", ours, 3 * theirs, 1)


def dask() -> Iterator[Row]:
    from distributed import Client, LocalCluster

    model, _, readings, _ = fitted("lorenz")
    fleet = xr.DataArray(np.tile(readings[:1000, 0], (16, 1)), dims=("track", "time")).chunk(track=1)
    times = []
    for workers in (1, 2):
        options = {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
        with LocalCluster(**options) as cluster, Client(cluster), tempfile.TemporaryDirectory() as folder:
            model.filter(fleet[:4, :5]).summary().compute()  # the workers' imports
            times.append(seconds(lambda: model.filter(fleet).save(Path(folder, "fleet.zarr")), 1))
    yield versus("two Dask workers / one", times[1], times[0], 1.6)


GROUPS = {group.__name__: group for group in (particles, jax, gp, dense, kalman, live, recovery, fit, scale, dask)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--particles", metavar="PYTHON")
    options = parser.parse_args()
    if options.particles:
        peer = Path(__file__).with_name("particles_peer.py")
        particle_steps.update(json.loads(subprocess.check_output([options.particles, peer, *problems.STANDARD])))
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
