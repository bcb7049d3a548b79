"""Checks too long for the test suite: mutated files, killed writes and a million steps. Linux only.

python scenarios/benchmarks/robustness.py [fuzz] [kill] [million] [--mutants N]
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import kbfilter as kb

COMMAND = [sys.executable, "-m", "kbfilter", "filter", "model.nc", "long.csv", "-o"]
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


def fuzz(model: kb.KernelBayesFilter, mutants: int) -> None:
    table = kb.simulators.oscillator().simulate(6, 1).table().round(3)
    dated = table.assign(time=pd.date_range("2026-01-12", periods=6), sequence="a")
    table.to_csv("plain.csv", index=False)
    dated.to_csv("european.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-16")
    dated.to_csv("dated.tsv", index=False, sep="\t")
    table.to_parquet("table.parquet")
    table.to_excel("table.xlsx", index=False)
    model.filter(np.zeros((3, 2))).save("result.nc")
    logged = dated.drop(columns="time").assign(date=dated["time"].dt.strftime("%d-%b-%y"), time="1:30:00 PM")
    header, rows = logged.to_csv(index=False).split("\n", 1)
    Path("logger.csv").write_text(f"Logger 7, site A\n# {header}\n{'m,' * 6}s\n{rows}")
    table.to_csv("spaced.txt", index=False, sep=" ")
    texts = ("plain.csv", "european.csv", "dated.tsv", "logger.csv", "spaced.txt")
    uses = dict.fromkeys((*texts, "table.parquet", "table.xlsx"), kb.read_table)
    uses |= {
        "model.nc": lambda path: kb.load(path).filter(np.zeros((2, 2))).mean(),
        "result.nc": lambda path: kb.load(path).mean(),
    }
    outcomes: collections.Counter[str] = collections.Counter()
    for number in range(mutants):
        name = list(uses)[number % len(uses)]
        Path(f"mutant-{name}").write_bytes(mutated(Path(name).read_bytes(), np.random.default_rng(number)))
        try:
            uses[name](f"mutant-{name}")
            outcomes["result"] += 1
        except kb.InputError:
            outcomes["clear error"] += 1
        except Exception as error:
            outcomes["other"] += 1
            print(f"mutant {number} of {name}: {error!r}"[:200], flush=True)
    print(f"{mutants:,} mutants: {dict(outcomes)}")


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
        checks = {"fuzz": lambda: fuzz(fitted, options.mutants), "kill": kill, "million": million}
        for check in options.checks:
            checks[check]()
