import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.patches import Rectangle

import kbfilter as kb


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
    ax = model.plot.sensor(test.states, test.observations)
    states, readings = drawn(ax, "learned curve").T
    np.testing.assert_allclose(readings, states**2 / 20, atol=0.4)
    states, edges = ax.collections[0].get_paths()[0].vertices.T
    assert np.median(abs(edges - states**2 / 20)) == pytest.approx(1.645, rel=0.15)  # the noise has an sd of 1
    ax = model.plot.motion(test.states, test.controls)
    assert np.std(drawn(ax, "drawn from the model")[:, 1] - drawn(ax, "data")[:, 1]) == pytest.approx(20**0.5, rel=0.15)


def test_limits_follow_the_bulk_and_not_a_vague_first_row():
    rng = np.random.default_rng(0)
    path = np.c_[np.linspace(0, 10, 40), np.linspace(0, 5, 40)]
    widths = np.r_[300, np.full(39, 0.2)]
    clouds = [kb.Embedding(rng.normal(point, width, (100, 2))) for point, width in zip(path, widths, strict=True)]
    posterior = kb.recover(clouds)
    track, density = posterior.plot.track(truth=path), posterior.plot.density(0, path)
    for low, high in (track.get_xlim(), density.get_ylim()):
        assert -2 < low < 0 and 10 < high < 12
    assert max(box.get_width() for box in track.patches if isinstance(box, Rectangle)) < 2
    assert density.collections[0].colorbar.ax.get_ylabel() == "density"


def test_a_density_thinner_than_a_cell_is_still_drawn():
    rng = np.random.default_rng(0)
    posterior = kb.recover([kb.Embedding(rng.normal(place, 0.001, 50)) for place in rng.uniform(0, 1000, 10)])
    assert (posterior.plot.density().collections[0].get_array().max(0) > 0.1).all()


def test_score_pictures(growth):
    model, test = growth
    report = model.evaluate(*test)
    assert drawn(kb.plots.calibration(report), "kbfilter")[2, 1] == report["coverage"]
    assert kb.plots.pit(report).patches[0].get_data().values.mean() == pytest.approx(1)


def test_names_are_not_read_as_markup():
    posterior = kb.recover([kb.Embedding([0, 1, 3])] * 2, states=[r"<i>$\cost{$"])
    posterior.plot().figure.canvas.draw()
    assert "<i>" not in posterior._repr_html_()
