"""Members whose log likelihoods are those of Gaussian innovations, some of which grow on the day."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import wander
from scipy.stats import norm

import kbfilter as kb
from kbfilter.filters.adaptation import Adaptation

ROWS, SHARES = 2000, np.array([0.4, 0.4, 0.2])


def likelihoods(growth, seed):
    """The last member has no likelihood, as a decoder has none."""
    common, *own = np.random.default_rng(seed).normal(size=(3, ROWS))
    logs = norm.logpdf(np.array(growth)[:, None] * (0.8 * common + 0.6 * np.array(own)))
    return np.r_[logs, np.full((1, ROWS), np.nan)]


def adapted(logs, start=None):
    adaptation, count = Adaptation.fit(likelihoods([1, 1], 0), np.ones(ROWS), 4.0), logs.shape[1]
    return adaptation.run(
        adaptation.start() if start is None else start, logs, np.ones(count), np.tile(SHARES, (count, 1))
    )


def test_a_usual_day_widens_nothing_and_favours_no_one():
    shares, inflation, _ = adapted(likelihoods([1, 1], 1))
    assert shares.mean(0) == pytest.approx(SHARES, abs=0.05)
    assert inflation.mean() < 1.01


def test_a_member_that_misfits_hands_its_share_to_one_that_does_not():
    shares = adapted(likelihoods([3, 1], 1))[0][200:]
    assert shares[:, 0].max() < 0.1
    assert shares[:, 2] == pytest.approx(0.2) and shares.sum(1) == pytest.approx(1)


def test_widths_grow_about_as_the_innovations_have():
    assert np.median(adapted(likelihoods([1.7, 1.7], 1))[1]) == pytest.approx(1.7, rel=0.25)


def test_a_misfit_widens_a_mix_less_the_more_of_it_has_no_model_of_the_readings():
    adaptation, logs = Adaptation.fit(likelihoods([1, 1], 0), np.ones(ROWS), 4.0), likelihoods([1.7, 1.7], 1)
    modelled, decoded = (
        np.median(adaptation.run(adaptation.start(), logs, np.ones(ROWS), np.tile(shares, (ROWS, 1)))[1])
        for shares in ([0.5, 0.5, 0], [0.01, 0.01, 0.98])
    )
    assert 1.2 < decoded < 0.85 * modelled


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, ROWS - 1))
def test_it_does_not_depend_on_where_the_rows_are_cut(cut):
    logs = likelihoods([2, 1], 2)
    first = adapted(logs[:, :cut])
    for whole, *parts in zip(adapted(logs), first, adapted(logs[:, cut:], first[2][-1]), strict=True):
        np.testing.assert_array_equal(whole, np.concatenate(parts))


def test_boxes_nearly_hold_on_a_day_when_motion_and_noise_are_both_larger():
    states, readings = wander(1500, 0)
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(states, readings)
    truth, day = (1.55 * part for part in wander(2000, 1))
    low, high = model.filter(day).credible_box(0.9).values[:, 0].T
    assert ((low <= truth) & (truth <= high))[200:].mean() > 0.8  # an exact filter of the usual day holds 0.71
