import numpy as np
import pytest

from kbfilter.filters.monitor import Monitor

ACCURATE = Monitor(usual=0.0, spread=1.0, limit=2.5, closeness=1e-4)


def watched(log_likelihood, **options):
    return ACCURATE.run(log_likelihood, np.ones(len(log_likelihood)), **options)


def test_a_short_alarm_barely_widens_an_accurate_filter_and_a_long_one_gives_it_up():
    lost = watched(np.r_[np.zeros(5), np.full(60, -6.0), np.zeros(9)]).lost
    assert not lost[:6].any() and not lost[-5:].any()
    assert 1e-4 < lost[6] < lost[10] < 1e-3
    assert lost[56] == 1


def test_the_alarm_and_its_streak_carry_across_calls():
    log_likelihood = np.full(30, -6.0)
    first = watched(log_likelihood[:11])
    second = watched(log_likelihood[11:], alarm=first.alarms[-1], streak=first.streak)
    assert np.r_[first.lost, second.lost] == pytest.approx(watched(log_likelihood).lost)


def test_a_filter_that_finds_itself_is_never_given_up():
    assert 1e-4 < watched(np.full(60, -6.0), finds_itself=True).lost.max() < 0.05
