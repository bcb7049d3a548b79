"""`kbfilter evaluate` on a model of a plain series."""

import json
from argparse import Namespace
from collections.abc import Sequence

import pandas as pd

from kbfilter.cli import inputs
from kbfilter.cli.roles import TableRun
from kbfilter.estimator.model import KernelBayesFilter
from kbfilter.io import files


def run_backtest(options: Namespace, model: KernelBayesFilter, runs: Sequence[TableRun]) -> None:
    report = model.evaluate(**inputs.by_role(runs), smooth=options.smooth, steps=options.steps, start=options.start)
    if options.report:
        from kbfilter.plots.pages import backtest_page

        with files.replacing(options.report) as fresh:
            fresh.write_text(backtest_page(options.table.name, repr(model), report), "utf-8")
    tables = [pd.DataFrame(table.to_pandas()) for table in (report["scores"], report["horizon_scores"][0])]
    if options.json:
        methods, horizons = (json.loads(table.to_json(orient="index", double_precision=15)) for table in tables)
        details = {"origins": report.sizes["origin"], "baselines": methods, "horizons": horizons}
        print(json.dumps(methods.pop("kbfilter") | details, indent=2))
    else:
        plain = (
            table.rename_axis(index=None, columns=title) for table, title in zip(tables, ("", "steps"), strict=True)
        )
        print(*(table.to_string(float_format="{:.4g}".format) for table in plain), sep="\n\n")
