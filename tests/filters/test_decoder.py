"""The decoder, on a tank that a pump fills: the reading is the cause of the state, and says nothing at first."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space, wrap
from kbfilter.filters.decoder.training import fit_decoder
from kbfilter.io import objects
from kbfilter.models.decoder.training import RegressionTraining
from kbfilter.models.examples import Examples


def rows_of(readings, run=None):
    numbers = np.arange(len(readings)) % (run or len(readings))
    return Rows(readings.astype(np.float32), np.zeros((len(readings), 0)), np.where(numbers, 1, np.inf), numbers)


def fitted(states, readings, periods=None, has_network=False):
    spaces = Space.around(states, periods), Space.around(readings)
    examples = Examples(states, rows_of(readings), *spaces, np.zeros(readings.shape[1], bool))
    return fit_decoder(RegressionTraining(examples), has_network)


def recovered(trace):
    return trace.cloud.recover(Space.around(np.eye(len(trace.cloud.is_continuous))), 10)


def filtered(decoder, rows):
    return recovered(decoder.run(decoder.start(None), rows)[0])


def errors_and_spreads(density, states):
    return (density.mean() - states)[:, 0], np.sqrt(density.covariance()[:, 0, 0])


def rms(values):
    return np.sqrt(np.mean(values**2))


def tank(count, seed):
    rng = np.random.default_rng(seed)
    pump = lfilter([0.6], [1, -0.8], rng.normal(size=count + 200))
    level = 1.5 * np.tanh(2 * lfilter([0, 0.01], np.poly([0.9, 0.9]), pump)) + 0.05 * rng.normal(size=count + 200)
    return level[200:, None], pump[200:, None]


@pytest.fixture(scope="module")
def decoder():
    return fitted(*tank(1500, 0), has_network=True)


def test_a_warm_run_nears_the_noise_and_its_error_bars_hold(decoder):
    level, pump = tank(3000, 1)
    errors, spreads = (part[100:] for part in errors_and_spreads(filtered(decoder, rows_of(pump)), level))
    assert rms(errors) < 0.075
    assert 0.85 < np.mean(abs(errors) < 1.645 * spreads) < 0.97


def test_a_cold_start_is_as_wide_as_its_errors(decoder):
    level, pump = tank(8000, 2)
    errors, spreads = errors_and_spreads(filtered(decoder, rows_of(pump, run=80)), level)
    for ages in (slice(0, 4), slice(4, 16), slice(16, 40)):
        assert 0.6 < rms(spreads.reshape(-1, 80)[:, ages]) / rms(errors.reshape(-1, 80)[:, ages]) < 2
    assert rms(spreads[::80]) > 3 * rms(spreads[79::80])


@pytest.mark.parametrize("kind", ["missing", "wild", "jump"])
def test_a_gap_widens_the_density_until_it_is_forgotten(decoder, kind):
    rows = rows_of(tank(700, 3)[1])
    if kind == "jump":
        rows.elapsed[299] = 100
    else:
        rows.observations[200:300] = np.nan if kind == "missing" else 1e30
    density = filtered(decoder, rows)
    spreads = np.sqrt(density.covariance()[:, 0, 0])
    assert spreads[299] > 0.5
    assert spreads[-1] < 0.15


def test_cutting_a_run_and_storing_it_change_nothing(decoder):
    rows, parts = rows_of(tank(300, 4)[1], run=170), []
    rows.observations[40:55] = np.nan
    model, state = decoder, decoder.start(None)
    for part in np.split(np.arange(300), [1, 2, 45, 170, 171, 233]):
        trace, state = model.run(state, rows[part])
        parts.append(trace.cloud)
        model, state = objects.build(objects.unpack(objects.encode((model, state), {})), {})
    whole = decoder.run(decoder.start(None), rows)[0].cloud
    for name in ("centres", "roots", "features"):
        assert np.concatenate([getattr(part, name) for part in parts]) == pytest.approx(getattr(whole, name), abs=1e-12)


def test_more_channels_than_rows():
    rng = np.random.default_rng(0)
    states, shared = rng.normal(size=(700, 1)), rng.normal(size=(700, 5)) @ rng.normal(size=(5, 300))
    readings = 0.3 * states * rng.normal(size=300) + shared + 0.5 * rng.normal(size=(700, 300))
    density = filtered(fitted(states[:250], readings[:250]), rows_of(readings[250:]))
    errors, spreads = errors_and_spreads(density, states[250:])
    assert rms(errors) < 0.25 and 0.7 < rms(spreads) / rms(errors) < 1.8


def test_sizes_whose_noise_grows_with_them():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(1500, 2))
    readings = np.exp(states @ rng.normal(0, 0.8, (2, 6))) * rng.gamma(30, 1 / 30, (1500, 6))
    space = Space.around(readings[:400])
    rows = rows_of(space.standardise(readings))
    examples = Examples(states[:400], rows[:400], Space.around(states), space, np.zeros(6, bool))
    density = filtered(fit_decoder(RegressionTraining(examples), False), rows[400:])
    assert rms(density.mean() - states[400:]) < 0.18  # 0.19 without the roots


def test_learners_that_disagree_wildly_leave_it_about_as_wide_as_the_states(decoder):
    rows = rows_of(12 * np.sign(np.random.default_rng(0).normal(size=(50, 1))))  # far out, yet short of wild
    spreads = np.sqrt(filtered(decoder, rows).covariance())[10:]
    assert 0.5 < spreads.max() / tank(1500, 0)[0].std() < 1.6


def test_classes_in_no_order_beside_an_angle():
    rng = np.random.default_rng(0)
    mode, heading = rng.integers(3, size=1200), rng.uniform(-np.pi, np.pi, 1200)
    states = np.c_[np.array([0.0, 1.0, -1.0])[mode], heading]
    readings = np.c_[mode - 1, np.cos(heading), np.sin(heading)] + 0.1 * rng.normal(size=(1200, 3))
    states[:800:7] = np.nan
    density = filtered(fitted(states[:800], readings[:800], np.array([np.nan, 2 * np.pi])), rows_of(readings[800:]))
    on_the_class = (density.weights * (density.means[..., 0] == states[800:, :1])).sum(1)
    assert np.median(on_the_class) > 0.98
    assert rms(wrap(density.mean()[:, 1] - heading[800:])) < 0.15


def test_a_level_that_a_product_of_inputs_pushes():
    rng = np.random.default_rng(0)
    inputs = lfilter([0.44], [1, -0.9], rng.normal(size=(2200, 2)), 0)
    level = lfilter([0.3], [1, -0.9], np.sin(inputs[:, :1]) * np.roll(inputs[:, 1:], 2, 0), 0)
    density = filtered(fitted(level[:1200], inputs[:1200]), rows_of(inputs[1200:]))
    assert rms((density.mean() - level[1200:])[50:]) < 0.35  # 0.40 without the learner of increments


def test_a_channel_that_never_moved_and_a_state_that_never_did():
    readings = np.c_[np.random.default_rng(0).normal(size=120), np.zeros(120), np.full(120, np.nan)]
    rows = rows_of(readings)
    density = filtered(fitted(np.zeros((120, 1)), readings), replace(rows, observations=np.nan_to_num(readings) + 1))
    assert density.mean() == pytest.approx(0) and np.isfinite(density.covariances).all()
