"""Whole figures and the HTML report, made without a screen."""

import base64
import io
from html import escape
from string import Template
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from kbfilter.data.arguments import as_path
from kbfilter.data.stretches import worst_stretches
from kbfilter.plots.plottable import Plottable
from kbfilter.plots.scores import calibration, pit
from kbfilter.plots.series import backtest

MOST_PANELS = 6
REPORT_STEPS = 600
PAGE = Template("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>$heading</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
img { max-width: 100% } pre { background: #f4f4f4; padding: 1rem; overflow-x: auto }
table { border-collapse: collapse } th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
</style>
<h1>$heading</h1>
$body
</html>
""")


def figure_of(posterior: Plottable, kind: str, truth: Any = None) -> Figure:
    plots = posterior.plot
    if kind == "track":
        figure = _figure(6.5, 6)
        plots.track(truth=truth, ax=figure.subplots())
    elif kind == "diagnostics":
        figure = _figure(10, 5)
        plots.diagnostics(figure.subplots(2 + ("surprise" in posterior.isel(time=[0]).diagnostics()), sharex=True))
    else:
        count = min(len(posterior.states), MOST_PANELS)
        figure = _figure(10, 1.2 + 2.6 * count)
        for state, ax in enumerate(figure.subplots(count, sharex=True, squeeze=False)[:, 0]):
            getattr(plots, kind)(state, truth, ax=ax)
    return figure


def report_page(title: str, model: str, report: xr.Dataset, posterior: Plottable, truth: Any) -> str:
    checks = _figure(10, 3.8)
    for draw, ax in zip((calibration, pit), checks.subplots(1, 2), strict=True):
        draw(report, ax)
    opening, truth = posterior.isel(time=slice(REPORT_STEPS)), as_path(truth, posterior.frame, posterior.space)
    sections = {
        "Model": f"<pre>{escape(model)}</pre>",
        "Scores": "<p>Coverage is that of the 90% box. For the rest, lower is better.</p>" + _table(report["scores"]),
        "By state": "<p>In each state's own units. A spread of 1 is an honest standard deviation.</p>"
        + _table(report["state_scores"]),
        "Worst stretches": worst_stretches(report).to_html(float_format="{:.4g}".format, border=0, index=False),
        "By sequence": _table(report["sequence_scores"]),
        "Calibration": _image(checks, "Coverage of the boxes, and where the truth fell in each marginal"),
        "Start of the first sequence": _image(
            figure_of(opening, "density", truth[:REPORT_STEPS]), "The density over time"
        ),
        "Its diagnostics": _image(figure_of(opening, "diagnostics"), "Surprise, effective atoms and repaired mass"),
    }
    return _page(title, sections)


def backtest_page(title: str, model: str, report: xr.Dataset) -> str:
    curves = _figure(10, 3.8)
    for metric, ax in zip(("mase", "crps", "coverage"), curves.subplots(1, 3), strict=True):
        backtest(report, metric, ax)
    sections = {
        "Model": f"<pre>{escape(model)}</pre>",
        "Scores": "<p>Coverage should be 0.9. For the rest, lower is better.</p>" + _table(report["scores"]),
        "By horizon": _image(curves, "The scores against the number of steps ahead"),
    }
    return _page(title, sections)


def _page(title: str, sections: dict[str, str]) -> str:
    body = "\n".join(f"<h2>{name}</h2>\n{content}" for name, content in sections.items())
    return PAGE.substitute(heading=escape(f"kbfilter on {title}"), body=body)


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=120, layout="constrained")


def _table(scores: xr.DataArray) -> str:
    frame = scores.to_dataframe("score")["score"].unstack(sort=False).rename_axis(index=None, columns=None)
    return frame.to_html(float_format="{:.4g}".format, border=0)


def _image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'
