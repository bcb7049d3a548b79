"""What the scenario scripts share: their options, and one fit-score-save-draw routine."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import kbfilter as kb
from kbfilter.plots.pages import figure_of
from kbfilter.simulators import Track


def parse(description: str | None, add: Callable[[argparse.ArgumentParser], Any] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("scenario-output"))
    parser.add_argument("--rows", type=int, default=2000, help="training rows; a test run has half as many")
    if add:
        add(parser)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def tracks(system: kb.simulators.System, options: argparse.Namespace) -> tuple[Track, Track]:
    return system.simulate(options.rows, 2 * options.seed), system.simulate(options.rows // 2, 2 * options.seed + 1)


def show(table: pd.DataFrame) -> None:
    print(table.to_string(float_format="{:.4g}".format), end="\n\n")


def figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=120, layout="constrained")


def study(
    name: str, model: kb.KernelBayesFilter, test: Track, out: Path, kind: str = "density", shown: slice = slice(120)
) -> kb.Posterior:
    """Print the model's scores beside the baselines, and write its posterior and a picture of the rows `shown`."""
    print(model)
    show(model.evaluate(*test)["scores"].to_pandas())
    posterior = model.filter(test.observations, test.controls)
    posterior.save(out / f"{name}.nc")
    figure_of(posterior.isel(time=shown), kind, test.states.iloc[shown]).savefig(out / f"{name}.png")
    return posterior
