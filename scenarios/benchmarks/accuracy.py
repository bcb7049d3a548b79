"""How close each filter comes to the truth, with no settings.

    python scenarios/benchmarks/accuracy.py [PROBLEM ...] [--data FOLDER] [--against kbr iw gp gru]

FOLDER holds one folder per measured problem, each with a train.csv, a test.csv and perhaps a settings.json.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import problems
import rivals
from exact import exact_filter
from scipy import stats

import kbfilter as kb
from kbfilter.simulators import System, Track

RIVALS = {"gp": rivals.gp_particles, "gru": rivals.recurrent}


def scored(run: rivals.Rival, test: list[Track], floor: object = None) -> dict[str, float]:
    means, logs = (np.concatenate(part) for part in zip(*map(run, test), strict=True))
    truth = np.concatenate([track.states for track in test])
    if floor is not None:  # a hundredth of a broad density spares a rival the full cost of a lost track
        logs = np.logaddexp(np.log(0.99) + logs, np.log(0.01) + floor.logpdf(truth))
    return {"rmse": np.sqrt(((means - truth) ** 2).sum(1).mean()), "nll": -logs.mean()}


def measure(name: str, train: list[Track], test: list[Track], against: list[str], settings: dict) -> pd.DataFrame:
    rows, states = {}, np.concatenate([track.states for track in train])
    for method in ["auto", *against]:
        start = time.perf_counter()
        if method == "exact":
            if isinstance(system := problems.SIMULATED.get(name), System):
                rows[method] = scored(lambda track: exact_filter(system, track), test)
        elif method in RIVALS:
            if method == "gru" or not any(track.observations.isna().any(axis=None) for track in train + test):
                run, seconds = RIVALS[method](train), time.perf_counter() - start
                broad = stats.multivariate_normal(states.mean(0), np.cov(states.T))
                rows[method] = scored(run, test, broad) | {"fit_s": seconds}
        else:
            model = kb.KernelBayesFilter(method, **settings).fit(*problems.by_role(train))
            seconds, report = time.perf_counter() - start, model.evaluate(*problems.by_role(test))
            scores = report["scores"].to_pandas()[["rmse", "nll", "coverage"]]
            rows["kalman decoder"], rows[method] = (
                dict(scores.loc["kalman decoder"]),
                dict(scores.loc["kbfilter"]) | {"fit_s": seconds},
            )
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--against",
        nargs="*",
        default=["exact", "kbr", "iw"],
        choices=["exact", "gaussian", "joint", "kbr", "iw", "kalman", *RIVALS],
    )
    parser.add_argument("--rows", type=int, default=2000, help="training rows of a simulated problem")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="also write the table as CSV")
    options = parser.parse_args()
    folders = problems.folders(options.data)
    tables = {}
    for name in options.problems or dict.fromkeys([*problems.SIMULATED, *folders]):
        if name in problems.SIMULATED:
            train, test, settings = *problems.draw(name, options.rows, options.seed), {}
        else:
            train, test, settings = problems.read_folder(folders[name])
        tables[name] = measure(name, train, test, options.against, settings | {"rng": options.seed})
        print(f"\n{name}\n{tables[name].to_string(float_format='{:.4g}'.format, na_rep='')}", flush=True)
    if options.out:
        pd.concat(tables, names=["problem", "filter"]).to_csv(options.out)


if __name__ == "__main__":
    main()
