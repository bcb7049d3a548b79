"""Training runs that differ in their columns, or log several rows at a time."""

import numpy as np
import pandas as pd
import pytest
from references import wander

from kbfilter.data.batches import read_batch
from kbfilter.data.training import Declared, read_training

STATES, READINGS = wander(200, 0)


def trained(times, states, readings):
    index = pd.Index(times, name="time")
    runs = read_batch(states=pd.Series(states, index), observations=pd.DataFrame(readings, index)).runs
    return read_training(runs, Declared())


@pytest.mark.parametrize("order", [1, -1])
def test_a_channel_that_one_run_lacks_is_missing_there(order):
    both = pd.DataFrame({"coarse": READINGS, "fine": STATES})
    tables = [both.loc[:79, ["coarse"]], both.loc[80:, ["fine", "coarse"]]]
    runs = read_batch(states=[STATES[:80], STATES[80:]][::order], observations=tables[::order]).runs
    schema, examples, _ = read_training(runs, Declared())
    counts = np.isfinite(examples.rows.observations).sum(0)
    assert dict(zip(schema.observations.columns.names, counts, strict=True)) == {"coarse": 200, "fine": 120}


@pytest.mark.parametrize(("most", "delay"), [(2, 1e-4), (2, 0.5), (6, 0.01)])
def test_a_burst_of_rows_is_one_moment(most, delay):
    sizes = np.random.default_rng(0).integers(1, most + 1, 200)
    moments = np.repeat(np.arange(200), sizes)
    places = np.concatenate(list(map(np.arange, sizes)))
    schema, examples, usage = trained(10.0 * moments + delay * places, STATES[moments], READINGS[moments] + places)
    assert schema.clock.step == 10 and not schema.clock.uneven
    assert usage.transitions == 199 and usage.rows - usage.rows_used == len(moments) - 200
    np.testing.assert_allclose(schema.observations.restore(examples.rows.observations)[:, 0], READINGS)


def test_sensors_that_report_just_after_each_other_share_a_row():
    readings = np.full((400, 2), np.nan)
    readings[::2, 0] = readings[1::2, 1] = READINGS
    _, examples, _ = trained(np.arange(400) // 2 + np.arange(400) % 2 * 1e-3, STATES.repeat(2), readings)
    assert examples.rows.observations.shape == (200, 2) and np.isfinite(examples.rows.observations).all()


def test_pairs_that_are_the_only_transitions_stay_apart():
    rng = np.random.default_rng(0)
    states = rng.normal(size=100).repeat(2) + rng.normal(0, 0.1, 200)
    schema, _, usage = trained(np.arange(200) // 2 * 5000 + np.arange(200) % 2, states, states)
    assert schema.clock.step == 1 and usage.transitions == 100
