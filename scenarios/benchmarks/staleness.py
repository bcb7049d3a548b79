"""How often `check` calls a clean run stale, and how often it finds a fault.

    python scenarios/benchmarks/staleness.py FOLDER [--seed 0]

FOLDER holds one folder per problem, each with a train.csv, a test.csv and perhaps a settings.json. The test runs are
cut into pieces. Each piece is checked as it is, and with a fault in a random channel or control from a third of the
way in. Every problem counts alike.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import problems

import kbfilter as kb

LONGEST, SHORTEST = 1000, 100  # rows of a piece
MOST_PIECES = 6
DRAWS = 3  # of each fault, for each piece
FAULTS = ("flipped sign", "swapped cables", "offset of 1 sd", "offset of 3 sd", "gain of 1.5", "gain of 3", "stuck")
# `check` reads only the training rows, whatever the rule, so the quickest fit will do.
QUICK = kb.PublishedRule("iw", 0.5, 0.5, 0.01, 0.01)


def pieces(tracks: list[problems.Track]) -> list[pd.DataFrame]:
    """The observations beside the controls."""
    runs = [pd.concat([track.observations, track.controls], axis=1) for track in tracks]
    cut = [run.iloc[rows] for run in runs for rows in np.array_split(range(len(run)), -(-len(run) // LONGEST))]
    long = [piece for piece in cut if len(piece) >= SHORTEST]
    return long[:: max(-(-len(long) // MOST_PIECES), 1)]


def with_fault(piece: pd.DataFrame, fault: str, names: list[str], onset: int, deviations: pd.Series) -> pd.DataFrame:
    values = piece[names].iloc[onset:].to_numpy()
    changed = {
        "flipped sign": -values,
        "swapped cables": values[:, ::-1],
        "offset of 1 sd": values + deviations[names].to_numpy(),
        "offset of 3 sd": values + 3 * deviations[names].to_numpy(),
        "gain of 1.5": 1.5 * values,
        "gain of 3": 3 * values,
        "stuck": 0 * values + pd.DataFrame(values).bfill().to_numpy()[0],
    }
    faulty = piece.astype(float)
    faulty.loc[piece.index[onset:], names] = changed[fault]
    return faulty


def trials(folder: Path, rng: np.random.Generator) -> Iterator[dict]:
    train, test, settings = problems.read_folder(folder)
    model = kb.KernelBayesFilter(QUICK, atoms=100, rng=0, **settings).fit(*problems.by_role(train))
    deviations = pd.concat([pd.concat([track.observations, track.controls], axis=1) for track in train]).std()
    has_controls = train[0].controls is not None
    for piece in pieces(test):
        yield {"fault": "none", "stale": bool(model.check(piece, piece if has_controls else None)["is_stale"])}
        onset = len(piece) // 3
        later = piece.iloc[onset:]
        usable = piece.columns[(later.notna().mean() > 0.1) & (later.std() > 0) & (deviations > 0)]
        for fault in FAULTS * DRAWS:
            count = 2 if fault == "swapped cables" else 1
            if len(usable) < count:
                continue
            names = list(rng.choice(usable, count, replace=False))
            faulty = with_fault(piece, fault, names, onset, deviations)
            found = model.check(faulty, faulty if has_controls else None)
            trial = {"fault": fault, "stale": bool(found["is_stale"])}
            if trial["stale"]:
                trial["named"] = bool(found["is_suspect"].sel(channel=names).any())
                trial["named first"] = found["distance"].idxmax().item() in names
                trial["onset within 20 rows"] = abs(piece.index.get_loc(found["since"].item()) - onset) <= 20
            yield trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    found = pd.DataFrame(
        trial | {"problem": name}
        for name, folder in problems.folders(options.folder).items()
        for trial in trials(folder, np.random.default_rng(options.seed))
    )
    if found.empty:
        parser.error(f"{options.folder} holds no problem with a test run of {SHORTEST} rows")
    rates = found.set_index(["problem", "fault"]).astype(float).groupby(["problem", "fault"], sort=False).mean()
    print(rates["stale"].unstack(sort=False).to_string(float_format="{:.0%}".format), end="\n\n")
    print(rates.groupby("fault", sort=False).mean().to_string(float_format="{:.0%}".format, na_rep=""))
    clean = found.loc[found["fault"] == "none", "stale"]
    print(f"\n{clean.sum()} of {len(clean)} clean pieces were called stale.")


if __name__ == "__main__":
    main()
