import numpy as np
import pytest

from kbfilter.filters.monitor import Monitor

ACCURATE = Monitor(usual=0.0, spread=1.0, limit=2.5, closeness=1e-4)


def test_a_short_alarm_barely_widens_an_accurate_filter_and_a_long_one_gives_it_up():
    lost, _ = ACCURATE.lost(np.r_[np.zeros(5), np.full(60, 6.0), np.zeros(5)], 0.0, finds_itself=False)
    assert not lost[:5].any() and not lost[-5:].any()
    assert 1e-4 < lost[5] < lost[9] < 1e-3
    assert lost[55] == 1


def test_the_streak_carries_across_calls():
    alarms = np.full(30, 6.0)
    first, streak = ACCURATE.lost(alarms[:11], 0.0, False)
    second, _ = ACCURATE.lost(alarms[11:], streak, False)
    assert np.r_[first, second] == pytest.approx(ACCURATE.lost(alarms, 0.0, False)[0])


def test_a_filter_that_finds_itself_is_never_given_up():
    lost, _ = ACCURATE.lost(np.full(60, 6.0), 0.0, finds_itself=True)
    assert 1e-4 < lost.max() < 0.05
