import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import kbfilter as kb

ONSET = 300


def plant(rows, seed):
    """Two meters and a pump's current follow the flow. The room's temperature has nothing to do with it."""
    rng = np.random.default_rng(seed)
    flow, room = lfilter([0.44], [1, -0.9], rng.normal(size=(2, rows)))
    readings = {"a": flow, "b": 2 * flow, "amps": 1 + flow + 0.3 * flow**2, "room": 20 + room}
    times = pd.date_range("2026-03-01", periods=rows, freq="min", tz="Europe/Berlin")
    return pd.Series(flow, times, name="flow"), pd.DataFrame(readings, times) + rng.normal(0, 0.1, (rows, 4))


@pytest.fixture(scope="module")
def model():
    return kb.KernelBayesFilter(kb.PublishedRule("iw", 0.5, 0.5, 0.01, 0.01), atoms=50, rng=0).fit(*plant(2000, 0))


def test_clean_runs_are_not_stale(model):
    checks = model.check([plant(rows, seed)[1] for seed in range(1, 11) for rows in (40, 600)])
    assert sum(bool(found["is_stale"]) for found in checks) <= 1
    assert checks[1]["since"].isnull() and not checks[1]["is_suspect"].any()


@pytest.mark.parametrize(
    ("channel", "fault"),
    [
        ("a", lambda run: -run["a"]),
        ("a", lambda run: run["b"]),
        ("amps", lambda run: run["amps"] + 0.5),
        ("b", lambda run: 1.5 * run["b"]),  # far from 0 at the onset; a gain does not show at 0
        ("room", lambda run: 0 * run["room"] + 20),
        ("room", lambda run: run["room"] + 10),
        ("b", lambda run: np.nan * run["b"]),
    ],
    ids=["flipped", "wrong cable", "offset", "gain", "stuck", "out of range", "dead"],
)
def test_a_fault_is_found_named_and_dated(model, channel, fault):
    run = plant(600, 20)[1]
    run.loc[run.index[ONSET:], channel] = fault(run)
    found = model.check(run)
    assert found["is_stale"] and found["is_suspect"].sel(channel=channel) and channel in found.attrs["verdict"]
    assert abs(pd.Timestamp(found["since"].item()) - run.index[ONSET]) <= pd.Timedelta("15min")
    assert found["is_suspect"].sel(channel="room") == (channel == "room")
    assert kb.plots.check(found).lines[0].get_xdata()[0] == pd.Timestamp(found["since"].item()).tz_localize(None)


def test_gaps_wild_rows_and_separate_clocks_are_no_fault(model):
    run = plant(700, 21)[1]
    run.iloc[[50, 400], 0] = 1e6
    assert not model.check(run.drop(run.index[100:300]))["is_stale"]
    late = run[["amps", "room"]].set_axis(run.index + pd.Timedelta("20s"))
    gaussian = kb.KernelBayesFilter("gaussian", rng=0).fit(*plant(600, 0))
    assert not gaussian.check({"meters": run[["a", "b"]], "rest": late})["is_stale"]


def test_too_few_rows_are_refused(model):
    with pytest.raises(kb.InputError, match="at least 20 rows"):
        model.check(plant(5, 1)[1])
