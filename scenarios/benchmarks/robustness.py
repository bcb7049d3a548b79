"""Checks too long for the test suite: mutated files, killed writes and a million steps. Linux only.

python scenarios/benchmarks/robustness.py [fuzz] [kill] [million] [--mutants N]
"""

import argparse
import collections
import gzip
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.io import savemat

import kbfilter as kb

COMMAND = [sys.executable, "-m", "kbfilter", "filter", "model.nc", "long.csv", "-o"]
MOST_BYTES = 4 * 2**30  # of address space, while mutants are read
MOST_SECONDS = 10  # for one mutant
SNIPPETS = [
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b'"',
    b"\x00",
    b"\xff\xfe",
    b"1e999",
    b"NaN",
    b"-",
    b".",
    b" ",
    b"time",
    b"#",
    b"13/13/2026",
    b"24:00",
    b"99999999999999999999",
    b"\xe2\x88\x92",
]


def mutated(content: bytes, rng: np.random.Generator) -> bytes:
    for _ in range(rng.integers(1, 5)):
        at, length = rng.integers(len(content) + 1), rng.choice([0, 1, 1, 4, 40])
        patch = [rng.bytes(length), SNIPPETS[rng.integers(len(SNIPPETS))], b"", content[at : at + length] * 2][
            rng.integers(4)
        ]
        if len(content) > 5000 and rng.random() < 0.9:
            length = len(patch)  # a shift would only ever break a binary file in the same way
        content = content[:at] + patch + content[at + length :] * (rng.random() > 0.03)
    return content


def write_tables() -> dict[str, Callable[[str], object]]:
    """One small file of each format and layout, and the call that reads it."""
    table = kb.simulators.oscillator().simulate(6, 1).table().round(3)
    dates = pd.date_range("2026-10-24 23:00", periods=6, freq="h")
    dated = table.assign(time=pd.date_range("2026-01-12", periods=6), sequence="a")
    table.to_csv("plain.csv", index=False)
    dated.to_csv("european.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-16")
    dated.to_csv("dated.tsv", index=False, sep="\t")
    logged = dated.drop(columns="time").assign(date=dated["time"].dt.strftime("%d-%b-%y"), time="1:30:00 PM")
    header, rows = logged.to_csv(index=False).split("\n", 1)
    Path("logger.csv").write_text(f"Logger 7, site A\n# {header}\n{'m,' * 6}s\n{rows}")
    table.to_csv("spaced.txt", index=False, sep=" ")
    layouts = {
        "buoy.txt": ("#YY MM DD hh mm BARO\n#yr mo dy hr mn hPa\n", "%Y %m %d %H %M 1000.5\n", ""),
        "figures.csv": ("time,y\n", "%Y%m%d%H,1.5\n", "\ny: level, in m\n"),
        "clock.csv": ("DAY,PST,y\n", "%m/%d/%Y,%H:%M,1.5\n", "END\n"),
        "offset.csv": ("Gain,Rate\n2,10\n\ntime,arm,\n,x,y\n", "%a %b %d %Y %H:%M:%S GMT+0200,1.5,2\n", ""),
        "zoned.csv": ("Run 4\ntime,y\n", "%Y-%m-%d %H:%M,MM\n", ""),
    }
    for name, (top, row, bottom) in layouts.items():
        Path(name).write_text(top + "".join(dates.strftime(row)) + bottom)
    table.assign(time=dates).melt("time").to_csv("tags.csv", index=False)
    table.to_parquet("table.parquet")
    table.to_excel("table.xlsx", index=False)
    table.to_json("table.jsonl", orient="records", lines=True)
    arrays = {"time": table["time"].to_numpy(), "y": table.filter(like="y_").to_numpy()}
    np.savez_compressed("table.npz", **arrays)
    savemat("table.mat", {"log": arrays})
    Path("plain.csv.gz").write_bytes(gzip.compress(Path("plain.csv").read_bytes()))
    with zipfile.ZipFile("plain.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("plain.csv")
    texts = ("plain.csv", "european.csv", "dated.tsv", "logger.csv", "spaced.txt", *layouts, "table.jsonl")
    binaries = ("table.parquet", "table.xlsx", "table.npz", "table.mat", "plain.csv.gz", "plain.zip")
    return dict.fromkeys((*texts, *binaries), kb.read_table) | {
        "zoned.csv": partial(kb.read_table, zone="Europe/Berlin", header=2, missing="MM"),
        "tags.csv": partial(kb.read_table, long=("variable", "value")),
    }


class TooSlow(BaseException):
    """No `Exception`, which a reader would report as a damaged file."""


def give_up(*_: object) -> None:
    raise TooSlow


def fuzz(model: kb.KernelBayesFilter, mutants: int) -> bool:
    """Whether every mutant gave a result or a clear error, within the caps on memory and time."""
    model.filter(np.zeros((3, 2))).save("result.nc")
    uses = write_tables() | {
        "model.nc": lambda path: kb.load(path).filter(np.zeros((2, 2))).mean(),
        "result.nc": lambda path: kb.load(path).mean(),
    }
    for name, use in uses.items():
        use(name)
    caps = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, caps[1]))
    signal.signal(signal.SIGALRM, give_up)
    outcomes: collections.Counter[str] = collections.Counter()
    for number in range(mutants):
        name = list(uses)[number % len(uses)]
        Path(f"mutant-{name}").write_bytes(mutated(Path(name).read_bytes(), np.random.default_rng(number)))
        signal.alarm(MOST_SECONDS)
        try:
            uses[name](f"mutant-{name}")
            outcomes["result"] += 1
        except (Exception, TooSlow) as error:
            is_clear = isinstance(error, kb.InputError) and "MemoryError" not in str(error)
            outcomes["clear error" if is_clear else "other"] += 1
            if not is_clear:
                print(f"mutant {number} of {name}: {error!r}"[:200], flush=True)
        signal.alarm(0)
    resource.setrlimit(resource.RLIMIT_AS, caps)
    print(f"{mutants:,} mutants of {len(uses)} files: {dict(outcomes)}")
    return not outcomes["other"]


def write_long(steps: int) -> None:
    readings = kb.simulators.oscillator().simulate(min(steps, 50_000), 1).table().filter(like="y_").round(4)
    pd.concat([readings] * (steps // len(readings)), ignore_index=True).to_csv("long.csv", index_label="time")


def kill() -> None:
    write_long(25_000)
    start = time.perf_counter()
    subprocess.run([*COMMAND, "whole.nc"], check=True)
    duration, whole, rng = time.perf_counter() - start, xr.load_dataset("whole.nc"), np.random.default_rng(0)
    earlier, intact, equal = Path("model.nc").read_bytes(), 0, 0
    for _ in range(20):
        Path("out.nc").write_bytes(earlier)
        with subprocess.Popen([*COMMAND, "out.nc"]) as process:
            time.sleep(rng.uniform(0.3, 1) * duration)
            process.kill()
        intact += Path("out.nc").read_bytes() == earlier or xr.load_dataset("out.nc").equals(whole)
        subprocess.run([*COMMAND, "out.nc"], check=True)
        equal += xr.load_dataset("out.nc").equals(whole)
    print(
        f"20 kills: the output was the earlier file or the finished one {intact} times; "
        f"resuming gave the same result {equal} times"
    )


def million() -> None:
    write_long(1_000_000)
    watch = (
        "import sys; from kbfilter.cli import main; main(sys.argv[1:]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", watch, *COMMAND[3:], "million.nc"]))
    with xr.open_dataset("million.nc") as result:
        is_finite = all(
            np.isfinite(result[name]).all() for name in ("state_mean", "state_cov", "state_map", "state_box")
        )
        print(
            f"{result.sizes['time']:,} steps in {time.perf_counter() - start:.0f} s, "
            f"peak {peak / 1e6:.2f} GB, finite: {is_finite}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", default=["fuzz", "kill", "million"])
    parser.add_argument("--mutants", type=int, default=13_500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train = kb.simulators.oscillator().simulate(2000, 0).table()
        fitted = kb.KernelBayesFilter(rng=0).fit(train.filter(like="x_"), train.filter(like="y_"))
        fitted.save("model.nc")
        for check in options.checks:
            if check != "fuzz":
                {"kill": kill, "million": million}[check]()
            elif not fuzz(fitted, options.mutants):
                sys.exit("some mutants gave neither a result nor a clear error")
