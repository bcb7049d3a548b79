"""The commands and their options."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from kbfilter import __version__

DEFAULT_PATTERNS = {"states": "x_*", "observations": "y_*", "controls": "u_*"}
ROLE_OPTIONS = {"states": "--state", "observations": "--observe", "controls": "--control"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kbfilter: error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(
        prog="kbfilter", description="Bayesian filtering with kernel mean embeddings, learned from examples."
    )
    parser.add_argument("--version", action="version", version=f"kbfilter {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary.capitalize() + ".")

    demo = command("demo", "simulate a two-mode problem, track it, and draw the result")
    demo.add_argument("--out", type=Path, default=Path("kbfilter-demo"), metavar="DIR")
    fit = _add_fit(command("fit", "learn a filter from a table of true states beside observations"))
    fit.add_argument("-o", "--out", type=Path, required=True, metavar="MODEL.nc")
    fit.add_argument("--no-training-rows", action="store_true", help="keep none, though show and check need them")
    filtering = _add_run(command("filter", "estimate the state at each row from the rows so far"))
    filtering.add_argument("--window", type=float, help="on standard input, how late a row may come")
    smooth = _add_run(command("smooth", "estimate the state at each row from all the rows"))
    smooth.add_argument("--lag", type=int, help="look only this many rows ahead")
    for timed in (filtering, smooth):
        timed.add_argument("--at", type=Path, metavar="TABLE", help="give results at this table's times")
    forecast = _add_run(command("forecast", "predict the rows after the last"))
    forecast.add_argument("--steps", type=int, help="default: 20, or the rows of --future")
    forecast.add_argument("--future", type=Path, metavar="TABLE", help="the planned controls, one row per step")
    forecast.add_argument("--of", choices=("states", "observations"), default="states")

    evaluate = command("evaluate", "score a model on a table with true states, or backtest a series")
    evaluate.add_argument("model", type=Path)
    _add_table(evaluate)
    _add_knowledge(evaluate)
    evaluate.add_argument("--smooth", action="store_true", help="score the smoother")
    evaluate.add_argument("--steps", type=int, help="for a series: how far ahead to forecast; default: 1")
    evaluate.add_argument("--start", metavar="TIME", help="for a series: the first time to forecast")
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    evaluate.add_argument("--report", type=Path, metavar="PAGE.html", help="also write a self-contained page")

    calibrate = command("calibrate", "refit a model's mix and error bars on a new table with true states")
    calibrate.add_argument("model", type=Path)
    _add_table(calibrate)
    calibrate.add_argument("-o", "--out", type=Path, required=True, metavar="MODEL.nc")

    validate = _add_fit(command("validate", "cross-validate on a table of true states beside observations"))
    validate.add_argument("--folds", type=int, default=4)
    validate.add_argument("--by", choices=("run", "time"), help="default: by run where there are enough")
    validate.add_argument("--smooth", action="store_true", help="score the smoother")

    show = command("show", "say what a model learned: its equations, delays, noise and members")
    show.add_argument("model", type=Path)

    check = command("check", "say whether runs are like the training runs; the exit status is 1 if one is not")
    check.add_argument("model", type=Path)
    _add_table(check)
    check.add_argument("--json", action="store_true", help="print JSON")
    check.add_argument("--plot", type=Path, metavar="PICTURE", help="also draw the run that differs most")

    plot = command("plot", "draw a stored result")
    plot.add_argument("result", type=Path, help=".nc, .zarr or .csv")
    plot.add_argument("--state", nargs="+", action="extend", metavar="NAMES", help="default: the first few")
    plot.add_argument("--start", metavar="TIME", help="the first time to draw: a number, or as in 2026-03-14T10:30")
    plot.add_argument("--end", metavar="TIME", help="the last")
    plot.add_argument("-o", "--out", type=Path, help="default: the result's name with .png")
    plot.add_argument("--kind", choices=("density", "track", "fan", "diagnostics"), default="density")
    plot.add_argument("--truth", type=Path, metavar="TABLE", help="a table with the true states")
    plot.add_argument("--run", metavar="LABEL", help="which sequence or track to draw; default: the first")
    return parser


def _add_table(command: argparse.ArgumentParser) -> None:
    command.add_argument("table", type=Path, help="CSV, TSV, JSON lines, xlsx, Parquet, netCDF, npz or mat")
    command.add_argument("others", type=Path, nargs="*", metavar="table", help="more columns, on their own clocks")
    group = command.add_argument_group("columns", "COLS is names or patterns, separated by commas or spaces.")
    for role, option in ROLE_OPTIONS.items():
        group.add_argument(
            option,
            dest=role,
            nargs="+",
            action="extend",
            metavar="COLS",
            help=f"default: the model's, or {DEFAULT_PATTERNS[role]}",
        )
    group.add_argument(
        "--time", metavar="COL", help="or several, as in day,clock; default: time, or else the dates; '' for none"
    )
    group.add_argument("--sequence", metavar="COL", help="marks separate runs; default: sequence; '' for none")
    group.add_argument("--long", metavar="NAME,VALUE", help="the two columns of a table with one row for each reading")
    group = command.add_argument_group("spelling")
    group.add_argument(
        "--header", metavar="LINE", help="the line of the names, or several, as in 3-4; default: find it"
    )
    group.add_argument("--decimal", choices=".,", help="the decimal mark, where the table leaves it open")
    group.add_argument(
        "--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, excel or numbers, where the table leaves it open"
    )
    group.add_argument("--zone", help="of dates with no offset, such as Europe/Berlin or +01:00; default: the model's")
    group.add_argument(
        "--missing",
        action="append",
        default=[],
        metavar="[COL=]VALUE",
        help="a word that means no reading or, when fitting, a number",
    )


def _add_knowledge(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--prior",
        action="append",
        default=[],
        metavar="COL=VALUE[:SD]",
        help="a state at the first row; or one file: a result to carry on from, or a table of samples",
    )
    command.add_argument("--known", type=Path, metavar="TABLE", help="true states at some times, whole or in part")


def _add_fit(fit: argparse.ArgumentParser) -> argparse.ArgumentParser:
    _add_table(fit)
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    fit.add_argument(
        "--rule", default="auto", help="one kind of filter, such as gaussian or kbr; default: the best mix"
    )
    fit.add_argument(
        "--series", action="store_true", help="there are no true states; learn the observations' own dynamics"
    )
    fit.add_argument("--season", type=float, nargs="*", metavar="ROWS", help="a series' periods; default: find them")
    fit.add_argument("--periodic", metavar="COL=PERIOD", help="an angle, in any role", **repeatable)
    fit.add_argument("--bounds", metavar="COL=LOW:HIGH", help="a state's range; an empty end is open", **repeatable)
    fit.add_argument("--discrete", metavar="COLS", help="states that are classes: numbers or text", **repeatable)
    fit.add_argument("--memory", type=float, nargs="*", metavar="RATE", help="fix the velocity memory")
    fit.add_argument("--power", type=float, help="fix the tempering of the likelihood")
    fit.add_argument("--atoms", type=int, help="fix the number of atoms")
    fit.add_argument("--seed", type=int, default=0)
    return fit


def _add_run(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    command.add_argument("model", type=Path)
    _add_table(command)
    _add_knowledge(command)
    command.add_argument("-o", "--out", type=Path, help=".nc, .zarr or .csv; default: CSV on standard output")
    command.add_argument("--ci-prob", type=float, default=0.9, help="the mass of the credible box")
    command.add_argument(
        "--grid", type=int, nargs="?", const=100, metavar="POINTS", help="add each state's density on a grid"
    )
    command.add_argument("--workers", type=int, help="share the sequences among this many processes")
    command.add_argument(
        "--scheduler", metavar="ADDRESS", help="share them on a Dask cluster that sees the output's folder"
    )
    return command
