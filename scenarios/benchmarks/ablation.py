"""What each mechanism of the default is worth: the scores with it switched off, against those with everything on.

    python scenarios/benchmarks/ablation.py PROBLEM ... [--data FOLDER] [--off MECHANISM ...]

A measured problem is scored on the last third of its training file, so that its test rows never inform the design.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import problems

import kbfilter as kb
from kbfilter.selection.calibration import ROUGH
from kbfilter.selection.families import FAMILIES
from kbfilter.simulators import Track


def _calibrating(**changes: float) -> AbstractContextManager:
    """The prior for data that is not Markov, with other slopes."""
    return patch("kbfilter.selection.calibration.ROUGH", ROUGH._replace(slopes=ROUGH.slopes._replace(**changes)))


SWITCHES = {
    family.__name__.removesuffix("Family").lower(): patch.object(family, "starts", lambda _: []) for family in FAMILIES
} | {
    "products": patch(
        "kbfilter.regression.sparse._shortlist", lambda table, *_: [(0, 0, j) for j in range(1, len(table))]
    ),
    "exact-slopes": patch("kbfilter.regression.products._with_exact_slope", lambda fit, *_: fit),
    "slow-decay": patch("kbfilter.regression.products._with_decay", lambda fit, *_: fit),
    "faults": patch("kbfilter.filters.faults.diagnosis.FaultModel.fit", lambda _: None),
    "analogue-gap": patch("kbfilter.filters.points.analogue.NEARNESS", 0),
    "windings": patch("kbfilter.regression.trend.winding_numbers", lambda x, _, y, __: np.zeros((len(y), len(x)))),
    "hidden-errors": patch("kbfilter.regression.persistence.LIFETIMES", np.zeros(0)),
    "common-factors": patch("kbfilter.models.hidden.MOST_FACTORS", 0),
    "invariants": patch("kbfilter.models.invariants.MOST_COORDINATES", 0),
    "splitting": patch("kbfilter.filters.gaussian.filter.SPLIT_ROUNDS", 0),
    "memory": patch("kbfilter.selection.parts.MEMORIES", ((),)),
    "reweighting": _calibrating(misfit=0),
    "yielding": _calibrating(variance=0),
    "inflation": _calibrating(inflation=0),
    "disagreement": _calibrating(disagreement=0),
    "distance": _calibrating(distance=0),
    "optimism": patch("kbfilter.selection.calibration.OPTIMISM", 0),
    "pull": patch("kbfilter.selection.calibration.PULLS", (0.0,)),
    "increments": patch("kbfilter.models.decoder.committee.Recruitment._summed", []),
    "network": patch("kbfilter.selection.families.decoder.DecoderFamily.finished", lambda _, spec: spec),
    "opening": patch("kbfilter.regression.sequence.banks.Bank.opened", lambda bank, _: bank),
    "roots": patch("kbfilter.models.decoder.channels.SKEWED", np.inf),
    "held-out-copula": patch("kbfilter.regression.noise.ChannelNoise.without", lambda noise, _: noise),
    "relocation": patch("kbfilter.filters.points.relocation.Locator.fit", lambda *_: None),
}


def split(runs: list[Track]) -> tuple[list[Track], list[Track]]:
    """Whole later runs, or the end of the only one."""
    if len(runs) > 2:
        return runs[: 2 * len(runs) // 3], runs[2 * len(runs) // 3 :]

    def part(run: Track, start: int, stop: int) -> Track:
        return Track(
            *(None if rows is None else rows.iloc[start * len(rows) // 3 : stop * len(rows) // 3] for rows in run)
        )

    return [part(run, 0, 2) for run in runs], [part(run, 2, 3) for run in runs]


def scores(train: list[Track], test: list[Track], settings: dict, switch: AbstractContextManager) -> np.ndarray:
    with switch:
        model = kb.KernelBayesFilter(rng=0, **settings).fit(*problems.by_role(train))
        report = model.evaluate(*problems.by_role(test))
    return np.array([report["rmse"], report["nll"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="+")
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--off", nargs="*", default=list(SWITCHES), choices=SWITCHES)
    options = parser.parse_args()
    print("| Problem | Without | RMSE, times | NLL, plus |\n|---|---|--:|--:|")
    for name in options.problems:
        if name in problems.SIMULATED:
            given = *problems.draw(name, 2000, 0), {}
        else:
            runs, _, settings = problems.read_folder(options.data / name)
            given = *split(runs), settings
        whole = scores(*given, nullcontext())
        for mechanism in options.off:
            rmse, nll = scores(*given, SWITCHES[mechanism])
            print(f"| {name} | {mechanism} | {rmse / whole[0]:.2f} | {nll - whole[1]:+.2f} |", flush=True)
