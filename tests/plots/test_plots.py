import numpy as np
import pytest
from matplotlib import pyplot

import kbfilter as kb


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def drawn(ax, label):
    ax.figure.canvas.draw()
    return next(line for line in ax.lines if line.get_label() == label).get_xydata()


def test_pictures_show_the_posteriors_own_numbers(linear):
    model, test = linear
    posterior, truth, (_, ax) = model.filter(test.observations[:50]), test.states[:50], pyplot.subplots()
    assert posterior.plot.density("velocity", truth, ax=ax) is ax and ax.get_ylabel() == "velocity"
    np.testing.assert_allclose(drawn(ax, "MAP")[:, 1], posterior.map()[:, 1])
    np.testing.assert_allclose(drawn(posterior.plot.track(truth=truth), "mean"), posterior.mean())
    future = model.forecast(test.observations[:50], 5)
    np.testing.assert_allclose(
        drawn(future.plot.fan(history=posterior), "median"), np.c_[50:55, future.quantile(0.5)[:, 0]], atol=1e-5
    )
    np.testing.assert_allclose(posterior.plot.step(7, truth)[1, 0].lines[0].get_xydata()[0], truth.iloc[7])
    np.testing.assert_allclose(
        posterior.plot.diagnostics()[0].lines[0].get_ydata(), posterior.diagnostics()["surprise"]
    )
    assert posterior.plot.animate(truth=truth, most=3).to_jshtml().count("image/png") == 3


def test_the_models_draws_match_the_data(growth):
    model, test = growth
    states, readings = drawn(model.plot.sensor(test.states, test.observations), "drawn from the model").T
    assert np.std(readings - states**2 / 20) == pytest.approx(1, abs=0.15)
    ax = model.plot.motion(test.states, test.controls)
    assert np.std(drawn(ax, "drawn from the model")[:, 1] - drawn(ax, "data")[:, 1]) == pytest.approx(20**0.5, rel=0.15)


def test_score_pictures(growth):
    model, test = growth
    report = model.evaluate(*test)
    assert drawn(kb.plots.calibration(report), "kbfilter")[2, 1] == report["coverage"]
    assert kb.plots.pit(report).patches[0].get_data().values.mean() == pytest.approx(1)


def test_names_are_not_read_as_markup():
    posterior = kb.recover([kb.Embedding([0, 1, 3])] * 2, states=[r"<i>$\cost{$"])
    posterior.plot().figure.canvas.draw()
    assert "<i>" not in posterior._repr_html_()
