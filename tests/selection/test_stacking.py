"""Shares, for members whose answers are Gaussians with made-up errors about states of unit variance."""

import numpy as np
import pytest
from scipy.stats import norm

from kbfilter.recovery.estimate import WIDTHS
from kbfilter.selection.stacking import Evidence, stack

ROWS = 2000


def evidence(*members):
    """Each member is its errors and the spread that it claims."""
    densities = [norm.pdf(errors[:, None], scale=np.r_[claimed * WIDTHS, 2**0.5]) for errors, claimed in members]
    return Evidence(
        np.array(densities) + 1e-100, np.array([errors for errors, _ in members])[..., None], np.ones(len(members))
    )


def noise(spread, seed):
    return np.random.default_rng(seed).normal(0, spread, ROWS)


def test_an_exact_member_stands_alone_and_as_it_is():
    errors = noise(0.1, 0)
    shares = stack(evidence((errors + noise(0.1, 1), 0.14), (errors, 0.1)), hedged=False)
    assert shares == pytest.approx([0, 1])


def test_members_that_err_apart_are_averaged_and_a_useless_one_is_left_out():
    shares = stack(evidence((noise(0.1, 0), 0.1), (noise(0.1, 1), 0.1), (noise(1, 2), 1)), hedged=True)
    assert shares == pytest.approx([0.5, 0.5, 0], abs=0.06)


def test_a_spike_on_a_repeated_value_does_not_excuse_a_poor_mean():
    shared = noise(0.2, 0)
    stuck = np.where(abs(shared) > 0.26, 5 * shared, 0)
    assert stack(evidence((stuck, 1e-6), (shared, 0.2)), hedged=True)[0] < 0.35
