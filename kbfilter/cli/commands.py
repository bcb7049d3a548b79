"""What each command does."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter import simulators
from kbfilter.cli import checking, drawing, inputs, knowledge, live, pieces, roles
from kbfilter.cli.backtest import run_backtest
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.arguments import as_count, as_probability
from kbfilter.data.batches import read_batch
from kbfilter.data.stretches import telling_stretches, worst_stretches
from kbfilter.estimator.model import KernelBayesFilter
from kbfilter.estimator.series import is_series
from kbfilter.evaluation.verdict import verdict
from kbfilter.io import files
from kbfilter.io.flat import print_rows

FIXED = ("memory", "power", "atoms", "season")


def run_demo(options: Namespace) -> None:
    from kbfilter.plots.pages import figure_of

    options.out.mkdir(parents=True, exist_ok=True)
    train, test = simulators.growth().simulate(2000, rng=0), simulators.growth().simulate(1000, rng=1)
    print("The sensor sees only the square of the state, so its sign is often in doubt.")
    model = KernelBayesFilter(rng=0).fit(*train)
    print(model, scores_table(model.evaluate(*test)), sep="\n\n")
    posterior = model.filter(test.observations, test.controls)
    posterior.save(options.out / "posterior.nc")
    with files.replacing(options.out / "posterior.png") as fresh:
        figure_of(posterior.isel(time=slice(70)), "density", test.states[:70]).savefig(fresh)
    print(f"\nWrote {options.out / 'posterior.nc'} and {options.out / 'posterior.png'}")


def run_fit(options: Namespace) -> None:
    inputs.require_output(options.out, (".nc",), *inputs.tables(options))
    model, runs, table = _unfitted(options)
    model.fit(**inputs.by_role(runs), ordered=True)
    settings = json.loads(model.fitted.settings) | {"table": table}
    KernelBayesFilter.restored(replace(model.fitted, settings=json.dumps(settings))).save(
        options.out, training_rows=not options.no_training_rows
    )
    print(model)


def run_validate(options: Namespace) -> None:
    if options.series:
        raise InputError("validate needs true states; backtest a series with fit and evaluate")
    model, runs, _ = _unfitted(options)
    report = model.cross_validate(**inputs.by_role(runs), folds=options.folds, by=options.by, smooth=options.smooth)
    print(tables_of({"fold": report["scores"].sel(estimator="kbfilter"), "state": report["state_scores"].mean("fold")}))
    if left_out := int(report["new_class_rows"].sum()):
        print(f"\nRows not scored, as no other fold holds their class: {left_out:,}")


def _unfitted(options: Namespace) -> tuple[KernelBayesFilter, list[roles.TableRun], dict[str, Any]]:
    runs, declared, table = inputs.training_runs(options)
    fixed = {name: getattr(options, name) for name in FIXED}
    return KernelBayesFilter(options.rule, **declared, **fixed, rng=options.seed), runs, table


def run_calibrate(options: Namespace) -> None:
    inputs.require_output(options.out, (".nc",), options.model, *inputs.tables(options))
    model: KernelBayesFilter = inputs.load_as(options.model, KernelBayesFilter)
    model.calibrate(**inputs.by_role(_runs(options, model, ("states", "observations", "controls")))).save(options.out)
    print(model)


def run_show(options: Namespace) -> None:
    print(inputs.load_as(options.model, KernelBayesFilter).explain())


def run_check(options: Namespace) -> int:
    """Returns the exit status."""
    if options.plot:
        inputs.require_output(options.plot, drawing.PICTURES, options.model, *inputs.tables(options))
    model: KernelBayesFilter = inputs.load_as(options.model, KernelBayesFilter)
    return checking.check_runs(model, _runs(options, model, ("observations", "controls")), options)


def run_plot(options: Namespace) -> None:
    drawing.draw_result(options)


def run_filter(options: Namespace) -> None:
    _run(options, {})


def run_smooth(options: Namespace) -> None:
    _run(options, {"lag": options.lag})


def run_forecast(options: Namespace) -> None:
    _run(options, {"steps": 20 if options.steps is None else options.steps, "of": options.of})


def _run(options: Namespace, arguments: dict[str, Any]) -> None:
    future, of = getattr(options, "future", None), arguments.get("of", "states")
    if options.out:
        inputs.require_output(options.out, (".nc", ".zarr", ".csv"), options.model, future, *knowledge.files(options))
    model: KernelBayesFilter = inputs.load_as(options.model, KernelBayesFilter)
    is_flat = not options.out or options.out.suffix.lower() == ".csv"
    if options.grid is not None and is_flat:
        raise InputError("--grid needs a .nc or .zarr output")
    if options.workers is not None:
        as_count(options.workers, "--workers")
    grid = None
    if options.grid is not None:
        require_within("numbers in one result", as_count(options.grid, "--grid", 2) * pieces.PIECE_ROWS * 4)
        grid = pieces.training_grid(model, options.grid, of)
    arguments["prior"] = knowledge.prior(options, model.fitted)
    job = pieces.Job(model, options.command, arguments, as_probability(options.ci_prob, "--ci-prob"), grid, is_flat)
    if str(options.table) == "-":
        if options.command != "filter" or options.out:
            raise InputError("only filter reads standard input, and it then writes to standard output")
        if options.others or options.known or options.at or options.long:
            raise InputError("standard input must be the only table, with no --known, --at or --long")
        live.follow(job, options)
        return
    if getattr(options, "window", None) is not None:
        raise InputError("--window is for standard input; a file's rows must be in order")
    runs = _runs(options, model, ("observations", "controls"))
    if future:
        plans = {str(plan.label): plan.frames["controls"] for plan in _plans(options, model)}
        own = [plans.get(str(run.label), plans.get("None")) for run in runs]
        steps = arguments["steps"] = options.steps or len(next(iter(plans.values())))
        for k, (run, plan) in enumerate(zip(runs, own, strict=True)):
            if plan is None:
                raise InputError(f"{future} has no controls for sequence {run.label}")
            runs[k] = replace(run, frames=run.frames | {"future_controls": plan.iloc[:steps]})
    elif options.command == "forecast" and len(model.fitted.schema.controls.columns):
        raise InputError("the model was trained with controls, so give the planned ones with --future")
    if options.out:
        pieces.write_result(job, runs, options.out, options.workers, options.scheduler)
        return
    for number, piece in enumerate(pieces.in_memory(job, runs)):
        print_rows(piece, header=number == 0)


def _runs(options: Namespace, model: KernelBayesFilter, wanted: tuple[str, ...]) -> list[roles.TableRun]:
    """Checked in full, so that an error in the last run comes before any work."""
    fitted, runs = model.fitted, inputs.read_runs(inputs.tables(options), options, model.fitted, wanted)
    runs = knowledge.attached(runs, options, fitted)
    for run in runs:
        given = {role: part for role, part in run.frames.items() if role != "states"}
        model.start().prepare(replace(read_batch(**given).runs[0], label=run.label))
    return runs


def _plans(options: Namespace, model: KernelBayesFilter) -> list[roles.TableRun]:
    if not len(model.fitted.schema.controls.columns):
        raise InputError("the model was trained without controls, so --future has no use")
    return inputs.read_plans(options, model.fitted)


def run_evaluate(options: Namespace) -> None:
    if options.report:
        inputs.require_output(options.report, (".html",), options.model, *knowledge.files(options))
    model: KernelBayesFilter = inputs.load_as(options.model, KernelBayesFilter)
    if is_series(model.fitted) and not options.states:
        return run_backtest(options, model, _runs(options, model, ("observations", "controls")))
    runs = _runs(options, model, ("states", "observations", "controls"))
    prior, labels = knowledge.prior(options, model.fitted), np.array([run.label or 0 for run in runs])
    given = {name: getattr(options, name) for name in ("smooth", "steps", "start")}
    report = model.evaluate(**inputs.by_role(runs), prior=prior, **given).assign_coords(sequence=labels)
    report["stretch_sequence"] = "stretch", labels[report["stretch_sequence"]]
    report = report.assign_coords(row_sequence=("row", labels[report["row_sequence"]]))
    report.attrs["verdict"] = verdict(report)
    if options.report:
        from kbfilter.plots.pages import report_page

        first = dict(runs[0].frames)
        truth = first.pop("states")
        truth = pd.concat(truth.values(), axis=1, sort=True) if isinstance(truth, dict) else truth
        posterior = getattr(model, "smooth" if options.smooth else "filter")(**first, prior=prior)
        page = report_page(options.table.name, repr(model), model.explain()._repr_html_(), report, posterior, truth)
        with files.replacing(options.report) as fresh:
            fresh.write_text(page, "utf-8")
    print(scores_json(report) if options.json else scores_table(report))


def scores_table(report: xr.Dataset) -> str:
    tables = {"": report["scores"], "state": report["state_scores"], "coverage at": report["level_coverage"]}
    if report.sizes["sequence"] > 1:
        tables["sequence"] = report["sequence_scores"]
    worst = telling_stretches(report).to_string(index=False, formatters=dict.fromkeys(("rmse", "nll"), "{:.4g}".format))
    return f"{report.attrs['verdict']}\n\n{tables_of(tables)}\n\nworst stretches\n{worst}"


def tables_of(tables: dict[str, xr.DataArray]) -> str:
    frames = (pd.DataFrame(table.to_pandas()).rename_axis(index=None, columns=title) for title, table in tables.items())
    return "\n\n".join(frame.dropna(axis=1, how="all").to_string(float_format="{:.4g}".format) for frame in frames)


def scores_json(report: xr.Dataset) -> str:
    def rows(table: xr.DataArray) -> dict[str, dict[str, float | None]]:
        return {
            str(key): {str(k): float(v) if np.isfinite(v) else None for k, v in row.items()}
            for key, row in table.to_pandas().iterrows()
        }

    methods = rows(report["scores"])
    details = {"rows": report.sizes["row"], "coverage_by_level": rows(report["level_coverage"])["kbfilter"]}
    details["verdict"] = report.attrs["verdict"]
    details["states"] = rows(report["state_scores"])
    details["worst_stretches"] = json.loads(worst_stretches(report).to_json(orient="records", date_format="iso"))
    return json.dumps(
        methods.pop("kbfilter") | details | {"baselines": methods, "sequences": rows(report["sequence_scores"])},
        indent=2,
    )
