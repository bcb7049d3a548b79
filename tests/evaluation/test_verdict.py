import numpy as np
import pytest
from scipy.signal import lfilter

import kbfilter as kb
from kbfilter.evaluation.verdict import independent_rows


@pytest.mark.parametrize("keep", [0, 0.9])
def test_independent_rows_match_the_scatter_of_many_means(keep):
    series = lfilter([1], [1, -keep], np.random.default_rng(0).normal(size=(300, 2000)))
    assert np.median([independent_rows(own) for own in series]) == pytest.approx(
        1 / series.mean(1).var() * series.var(), rel=0.25
    )


def test_the_verdict_tells_a_good_run_from_a_biased_one(linear):
    model, test = linear
    good = model.evaluate(*test).attrs["verdict"]
    assert "about the same as a Kalman decoder's" in good and "no clear bias" in good and "bars hold" in good
    truth = test.states + np.array([0.8, 0])
    report = model.evaluate(truth, test.observations)
    errors = model.filter(test.observations).mean().to_numpy() - truth.to_numpy()
    np.testing.assert_allclose(report["state_scores"].sel(state_metric="bias"), errors.mean(0), atol=1e-6)
    assert f"position is too low on {(errors[:, 0] < 0).mean():.0%} of the rows" in report.attrs["verdict"]
    assert "too narrow" in report.attrs["verdict"]
    np.testing.assert_allclose(kb.plots.errors(report, "position").lines[0].get_ydata(), errors[:, 0], atol=1e-6)
    assert kb.plots.stretch(report).get_ylabel() == "position"


def test_a_short_run_does_not_convict_the_error_bars(linear):
    model, test = linear
    assert "too few to judge" in model.evaluate(test.states[:6], test.observations[:6]).attrs["verdict"]
