"""Whole figures and the HTML report, made without a screen."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from string import Template
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kbfilter.core.errors import InputError
from kbfilter.data.arguments import as_path
from kbfilter.data.stretches import telling_stretches
from kbfilter.plots import summary
from kbfilter.plots.diagnostics import draw_diagnostics, informative
from kbfilter.plots.insight import MOST_CHANNELS, check
from kbfilter.plots.misses import errors, stretch
from kbfilter.plots.plottable import Plottable
from kbfilter.plots.scores import calibration, pit
from kbfilter.plots.series import backtest

MOST_PANELS = 6
REPORT_STEPS = 300
DRAWN_STRETCHES = 3
PAGE = Template("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>$heading</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
img { max-width: 100% } pre { background: #f4f4f4; padding: 1rem; white-space: pre-wrap }
table { border-collapse: collapse } th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
</style>
<h1>$heading</h1>
$body
</html>
""")


def figure_of(
    result: Plottable | xr.Dataset, kind: str, truth: Any = None, states: Sequence[int] | None = None
) -> Figure:
    """Of a posterior, or of a summary with no density. `states` are positions; the default is the first few."""
    count = result.sizes["state"] if isinstance(result, xr.Dataset) else len(result.states)
    if kind == "diagnostics":
        found = result if isinstance(result, xr.Dataset) else result.diagnostics()
        if not (panels := len(informative(found))):
            raise InputError("this result holds no diagnostics")
        figure = _figure(10, 1 + 1.5 * panels)
        draw_diagnostics(found, figure.subplots(panels, sharex=True))
    elif kind == "track":
        pair = list(states or range(min(count, 2)))
        if len(set(pair)) != 2 or len(pair) != 2:
            raise InputError("a track needs two different states")
        figure = _figure(6.5, 6)
        if isinstance(result, xr.Dataset):
            summary.in_plane(result, pair, truth, figure.subplots())
        else:
            result.plot.track(pair, truth, ax=figure.subplots())
    else:
        draw = partial(summary.over_time, result) if isinstance(result, xr.Dataset) else getattr(result.plot, kind)
        figure = _panels(states or range(min(count, MOST_PANELS)), lambda state, ax: draw(state, truth, ax=ax))
    return figure


def check_figure(found: xr.Dataset) -> Figure:
    figure = _figure(10, 1.6 + 0.25 * min(found.sizes["channel"], MOST_CHANNELS))
    check(found, figure.subplots())
    return figure


def report_page(title: str, model: str, learned: str, report: xr.Dataset, posterior: Plottable, truth: Any) -> str:
    """`model` is plain text, and `learned` is escaped HTML. `posterior` and `truth` are those of the first run."""
    states = range(min(report.sizes["state"], MOST_PANELS))
    opening = posterior.isel(time=slice(REPORT_STEPS))
    truth = as_path(truth, posterior.frame, posterior.space)[:REPORT_STEPS]
    checks = _figure(10, 3.8)
    for draw, ax in zip((calibration, pit), checks.subplots(1, 2), strict=True):
        draw(report, ax)
    sections = {
        "Verdict": "\n".join(f"<p>{escape(line)}</p>" for line in report.attrs["verdict"].split("\n")),
        "Error over time": _image(
            _panels(states, lambda state, ax: errors(report, state, ax)), "The estimate less the truth"
        ),
        "Worst stretches": _stretches(report),
        "Scores": "<p>Coverage is that of the 90% box. For the rest, lower is better.</p>" + _table(report["scores"]),
        "By state": "<p>In each state's own units. Spread is the standard deviation over the real error, and should "
        "be 1. Bias is the estimate less the truth.</p>" + _table(report["state_scores"]),
        "By run": _table(report["sequence_scores"]) if report.sizes["sequence"] > 1 else "",
        "Calibration": _image(checks, "Coverage of the boxes, and where the truth fell in each marginal"),
        "Start of the first run": _image(figure_of(opening, "density", truth), "The density over time")
        + _image(figure_of(opening, "diagnostics"), "Its diagnostics"),
        "Model": f"<pre>{escape(model)}</pre><details><summary>What it learned</summary>{learned}</details>",
    }
    return _page(title, sections)


def _stretches(report: xr.Dataset) -> str:
    if not (count := min(report.sizes["stretch"], DRAWN_STRETCHES)):
        return ""
    figure = _figure(10, 3)
    for number, ax in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        stretch(report, number, ax=ax)
    table = telling_stretches(report).rename(columns=lambda name: name.replace("_", " "))
    formats = dict.fromkeys(("rmse", "nll"), "{:.4g}".format)
    return _image(figure, "The estimate and the truth there") + table.to_html(formatters=formats, border=0, index=False)


def _panels(states: Sequence[int], draw: Callable[[int, Axes], object]) -> Figure:
    """One above another, with one legend and one time axis."""
    figure = _figure(10, 1 + 2.2 * len(states))
    for place, (state, ax) in enumerate(
        zip(states, figure.subplots(len(states), sharex=True, squeeze=False)[:, 0], strict=True)
    ):
        draw(state, ax)
        ax.label_outer()
        if place and (legend := ax.get_legend()):
            legend.remove()
    return figure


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
    body = "\n".join(f"<h2>{name}</h2>\n{content}" for name, content in sections.items() if content)
    return PAGE.substitute(heading=escape(f"kbfilter on {title}"), body=body)


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=120, layout="constrained")


def _table(scores: xr.DataArray) -> str:
    frame = scores.to_dataframe("score")["score"].unstack(sort=False).rename_axis(index=None, columns=None)
    frame = frame.dropna(axis=1, how="all").dropna(how="all").rename(columns=lambda name: str(name).replace("_", " "))
    return frame.to_html(float_format="{:.4g}".format, border=0, na_rep="")


def _image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'
