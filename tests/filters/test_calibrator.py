"""Members whose log likelihoods are those of Gaussian innovations, some of which grow on the day."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import coverage, wander
from scipy.stats import norm

import kbfilter as kb
from kbfilter.filters.calibrator import Calibrator, MisfitScale, Signs
from kbfilter.filters.monitor import Monitor
from kbfilter.selection.calibration import EXACT, ROUGH

ROWS, SHARES, RANGES = 2000, np.array([0.4, 0.4, 0.2]), np.array([[-7.0], [7.0]])


def likelihoods(growth, seed):
    """The last member has no likelihood, as a decoder from an old file has none."""
    common, *own = np.random.default_rng(seed).normal(size=(3, ROWS))
    logs = norm.logpdf(np.array(growth)[:, None] * (0.8 * common + 0.6 * np.array(own)))
    return np.r_[logs, np.full((1, ROWS), np.nan)]


def mixed(logs, start=(0, 0, 0), prior=EXACT, means=(0, 0, 0), variances=(1, 1, 1)):
    scale, count = MisfitScale.fit(likelihoods([1, 1], 0), np.ones(ROWS), prior.margin), logs.shape[1]
    neutral = Calibrator.neutral(SHARES, 1, Monitor(0, 1, 1))
    calibrator = replace(neutral, slopes=np.array(prior.slopes), misfit=scale, pull=0.5, ranges=RANGES)
    misfits = scale.run(np.array(start), logs, np.ones(count))
    moments = (np.tile(np.array(part, float)[:, None], (count, 1, 1)) for part in (means, variances))
    return calibrator(Signs(misfits, *moments)), misfits


def test_a_usual_day_widens_nothing_and_favours_no_one():
    mix = mixed(likelihoods([1, 1], 1))[0]
    assert mix.shares.mean(0) == pytest.approx(SHARES, abs=0.05)
    assert mix.widths.mean() < 1.01


def test_a_member_that_misfits_hands_its_share_to_one_that_does_not():
    shares = mixed(likelihoods([3, 1], 1))[0].shares[200:]
    assert (shares[:, 1] > 2.5 * shares[:, 0]).all()
    assert shares[:, 2] == pytest.approx(0.2, abs=0.03) and shares.sum(1) == pytest.approx(1)


def test_widths_grow_about_as_the_innovations_have():
    assert np.median(mixed(likelihoods([1.7, 1.7], 1))[0].widths) == pytest.approx(1.7, rel=0.25)


def test_a_member_that_has_lost_its_readings_yields_and_one_that_learned_more_gains():
    usual = likelihoods([1, 1], 1)
    assert mixed(usual, prior=ROUGH, variances=(1, 1, 1000))[0].shares[:, 2].max() < 0.02
    assert mixed(usual, prior=ROUGH, variances=(1, 1, 0.01))[0].shares[:, 2].min() > 0.4


def test_disagreement_widens_the_members_and_pulling_them_keeps_the_mean():
    usual, means = likelihoods([1, 1], 1), np.array([-3.0, 1.0, 6.0])
    agreed, apart = (mixed(usual, prior=ROUGH, means=own)[0] for own in (0 * means, means))
    assert (apart.widths > 1.3 * agreed.widths).all()
    assert (apart.shares * apart.shifts[..., 0]).sum(1) == pytest.approx(0)
    assert np.ptp(means + apart.shifts[..., 0], axis=1) == pytest.approx(np.ptp(means) / 2)


def test_a_rough_model_is_less_sure_beyond_the_training_states_and_an_exact_one_is_not():
    usual = likelihoods([1, 1], 1)
    for prior, least, most in ((ROUGH, 1.8, 2.3), (EXACT, 0.999, 1.001)):
        inside, outside = (mixed(usual, prior=prior, means=[place] * 3)[0].widths for place in (6.9, 9))
        assert least < (outside / inside).min() <= (outside / inside).max() < most


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, ROWS - 1))
def test_it_does_not_depend_on_where_the_rows_are_cut(cut):
    logs = likelihoods([2, 1], 2)
    first, misfits = mixed(logs[:, :cut])
    for whole, *parts in zip(mixed(logs)[0], first, mixed(logs[:, cut:], misfits[-1])[0], strict=True):
        np.testing.assert_array_equal(whole, np.concatenate(parts))


def test_boxes_nearly_hold_on_a_day_when_motion_and_noise_are_both_larger():
    states, readings = wander(1500, 0)
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(states, readings)
    truth, day = (1.55 * part for part in wander(2000, 1))
    low, high = model.filter(day).credible_box(0.9).values[:, 0].T
    assert ((low <= truth) & (truth <= high))[200:].mean() > 0.8  # an exact filter of the usual day holds 0.71


def test_calibrating_again_changes_nothing_and_few_rows_change_little(tmp_path):
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(*wander(1500, 0))
    readings = wander(200, 1)[1]
    before = model.filter(readings).std().mean().item()
    ratios = [model.calibrate(*wander(32, seed)).filter(readings).std().mean().item() / before for seed in range(2, 10)]
    assert min(ratios) > 0.8 and max(ratios) < 1.25
    model.save(tmp_path / "once.nc")
    twice = kb.load(tmp_path / "once.nc").calibrate(*wander(32, 9))
    np.testing.assert_array_equal(twice.filter(readings).std(), model.filter(readings).std())


def test_what_calibrating_finds_holds_for_smoothing_and_paths_too():
    def jittered(rows, seed):
        states, readings = wander(rows, seed)
        return np.random.default_rng(seed + 100).normal(states, 0.4), readings

    model = kb.KernelBayesFilter("gaussian", rng=0).fit(*wander(1500, 0)).calibrate(*jittered(1000, 1))
    states, readings = jittered(500, 2)
    smoothed = model.smooth(readings)
    assert coverage(model.filter(readings), states) > 0.85 and coverage(smoothed, states) > 0.78  # from 0.56 and 0.5
    scatter = model.sample_paths(readings, 200, rng=0).std("sample")
    assert (scatter / smoothed.std()).median() == pytest.approx(1, abs=0.05)
