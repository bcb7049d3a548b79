import numpy as np
import pytest
from scipy.signal import lfilter

from kbfilter.regression.persistence import split_errors

ROWS = 20_000


@pytest.mark.parametrize("seed", range(3))
def test_white_noise_has_no_other_part(seed):
    parts = split_errors(np.random.default_rng(seed).normal(0, 2, ROWS), with_jitter=True)
    assert parts.white == pytest.approx(4, rel=0.15) and not parts.jitter and not len(parts.wandering)


@pytest.mark.parametrize("every", [1, 4])
def test_a_small_slow_drift_is_found_under_white_noise(every):
    rng = np.random.default_rng(0)
    errors = lfilter([0.4 * (1 - 0.992**2) ** 0.5], [1, -0.992], rng.normal(size=ROWS)) + rng.normal(size=ROWS)
    parts = split_errors(np.where(np.arange(ROWS) % every, np.nan, errors))
    assert parts.white == pytest.approx(1, rel=0.15) and parts.wandering.sum() == pytest.approx(0.16, rel=0.35)
    assert 0.97 < parts.persistence[parts.wandering.argmax()] < 0.999


def test_jitter_in_a_recorded_path_is_told_from_its_steps():
    rng = np.random.default_rng(0)
    parts = split_errors(np.diff(rng.normal(0, 0.3, ROWS).cumsum() + rng.normal(size=ROWS)), with_jitter=True)
    assert parts.white == pytest.approx(0.09, rel=0.25) and parts.jitter == pytest.approx(1, rel=0.15)
