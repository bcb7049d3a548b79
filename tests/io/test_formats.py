"""Models and trackers that earlier releases stored carry on as well as they did then.

Beside each file is a CSV of the rows that follow: readings `y`, controls `u`, true states `x`, and that release's
mean, sd and log density at the truth. Never regenerate either.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kbfilter as kb

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEEN = 30  # rows before a tracker was saved
HORIZON = 3
NLL_TOLERANCE = {"format-1": 0.05, "format-2": 0.15}  # a migration may replace a retired part by the nearest new one


def drift(states, control):
    return 0.9 * states + 0.3 * control


def noisy_drift(states, control, rng):
    return drift(states, control) + 0.3 * rng.standard_normal(states.shape)


def bend(states):
    return states + 0.5 * np.sin(states)


def noisy_bend(states, rng):
    return bend(states) + 0.5 * rng.standard_normal(states.shape)


def laplace_bend(states, observation):
    return -2 * abs(observation - bend(states)).sum(1)


def cauchy_kernel(a, b):
    return 1 / (1 + ((a[:, None] - b) ** 2).sum(2))


# Each file, with the user's own code that it needs. A "fitted" file is a model.
FORMAT_1 = {
    "fitted-history": {},  # two history decoders share the mix with a filter
    "fitted-lattice-controls": {},
    "fitted-series": {},
    "fitted-whitened": {},
    "tracker-analogue-memory": {},
    "tracker-angle-bounds": {},
    "tracker-counts": {},
    "tracker-given-gaussian": {"transition": kb.GaussianModel(drift, 0.09), "sensor": kb.GaussianModel(bend, 0.25)},
    "tracker-given-likelihood": {"transition": kb.Simulator(noisy_drift), "sensor": kb.Likelihood(laplace_bend)},
    "tracker-herded-sum-rule": {"transition": kb.Simulator(noisy_drift), "sensor": kb.Simulator(noisy_bend)},
    "tracker-history": {},
    "tracker-kalman-rule": {},
    "tracker-laplace-kernel": {},
    "tracker-lattice-controls": {},
    "tracker-locator": {},  # saved one row after the target jumped far away
    "tracker-matern-kernel": {},
    "tracker-memory-controls": {},  # the sensor feels the velocity and the control
    "tracker-model-sum-rule": {"transition": kb.GaussianModel(drift, 0.09)},
    "tracker-off-lattice": {},
    "tracker-own-kernel": {"kernel": cauchy_kernel},
    "tracker-prior": {},  # saved before its first row
    "tracker-saturation": {},
    "tracker-series": {},  # a committee of lags
    "tracker-shifting": {},
    "tracker-tiles": {},
    "tracker-uneven-times": {},
    "tracker-whitened": {},
    "tracker-zoned-dates": {},  # a gap and a change of the clocks follow the save
}
FORMAT_2 = {
    "fitted-chain": {},
    "fitted-decoder": {},  # a soft sensor, whose decoder has no network
    "fitted-decoder-classes": {},  # text classes, which the CSV gives as their places in sorted order
    "fitted-decoder-network": {},
    "fitted-gaussian": {},
    "fitted-iw": {},
    "fitted-series": {},
    "tracker-chain": {},
    "tracker-class-angle-bounds": {},
    "tracker-decoder-angle": {},
    "tracker-decoder-coordinates": {},
    "tracker-decoder-gaps": {},  # saved while a channel is missing
    "tracker-decoder-known-states": {},  # saved three rows after a known state
    "tracker-decoder-network": {},
    "tracker-decoder-prior": {},  # saved before its first row
    "tracker-invariants": {},
    "tracker-joint-branches": {},
    "tracker-joint-patches": {},
    "tracker-kalman-rule": {},
    "tracker-kbr-controls": {},
    "tracker-offsets": {},  # known states have shown that the sensor is off
    "tracker-pinned": {},  # saved on a known state
    "tracker-products": {},
    "tracker-series-lags": {},
    "tracker-series-months": {},
    "tracker-series-weeks": {},
    "tracker-shifted-channel": {},  # one of eight channels has been off since row 10
    "tracker-window": {},  # the reading of time 28 has not come yet
}
# Files of format 1 that were loaded and saved again. Some tags come about in no other way.
MIGRATED = """
    fitted-history tracker-given-gaussian tracker-given-likelihood tracker-herded-sum-rule tracker-history
    tracker-laplace-kernel tracker-locator tracker-matern-kernel tracker-model-sum-rule tracker-own-kernel
    tracker-saturation tracker-series tracker-whitened
"""
FORMAT_2 |= {name.replace("-", "-migrated-", 1): FORMAT_1[name] for name in MIGRATED.split()}
CASES = {f"format-1/{name}": code for name, code in FORMAT_1.items()}
CASES |= {f"format-2/{name}": code for name, code in FORMAT_2.items()}
# Here a member with no share answered for the decoder, which now answers itself. So the truth is the yardstick.
STOOD_IN = ("format-2/tracker-decoder-known-states", "format-2/tracker-decoder-prior")
TRAINING_ROWS = {  # of the models that did not have 400
    "format-2/fitted-decoder": 600,
    "format-2/fitted-decoder-classes": 500,
    "format-2/fitted-decoder-network": 600,
    "format-2/fitted-iw": 200,
    "format-2/fitted-series": 500,
}

FORMAT_1_TAGS = """
    Analogues Basis BayesUpdate Belief Candidate Carry ChannelNoise Clock Columns Committee CountSensor Decoder
    DensityUpdate Ensemble ExampleObservations Filter Fitted GaussianKernel GivenMotion GivenSensor HerdedSumRule
    HistoryFilter Innovations KalmanDecoder KalmanSumRule KalmanUpdate LagMotion LaplaceKernel Lattice LearnedMotion
    Locator LowRankFeatures MaternKernel Mixture ModelSumRule Moment MovingAtoms NoiseDraws Position Progress
    ReadingSensor Region Regression RevealUpdate Role RunningAverages SaturatingSensor Schema SensorBank ShiftUpdate
    Space SumRule Tiling TrainingAtoms Trend Usage Watch Widening
"""
FORMAT_2_TAGS = """
    adaptation analogues backlog basis bayes-update belief candidate chain channel-noise checkpoint class-moves clock
    columns committee count-sensor decoder decoder-channels decoder-committee decoder-panel decoder-readout
    decoder-spread decoder-state decoder-targets density-update ensemble example-observations feature-belief filter-bank
    filtered-readout fitted forest frozen-check gaussian-atoms gaussian-filter gaussian-kernel given-motion given-sensor
    herded-sum-rule history-decoder history-decoder-state invariants joint-branches joint-layout joint-patches
    joint-sensor kalman-decoder kalman-sum-rule kalman-update kernel-readout lag-motion laplace-kernel latest-belief
    lattice learned-motion linear-readout locator low-rank-features matern-kernel missed-belief mixture model-sum-rule
    moment monitor months motion-errors noise-check noise-draws novelty offsets particles pinned-belief position
    power-transform product-kernel products progress reading-sensor recurrent-network region regression
    relocating-filter reveal-update role running-averages saturating-sensor schema screen screen-state sensor-bank
    sensor-errors sensor-moments series-blend shift-check space structural-filter structural-state structure
    structure-moments sum-rule tiling training-atoms trend unguided-learner usage weeks weighted-filter whitened-filter
    whitened-state widening
"""


def read_rows(case):
    rows = pd.read_csv(FIXTURES / f"{case}.csv")
    if "date" in rows:
        return rows.set_index(pd.DatetimeIndex(pd.to_datetime(rows["date"], utc=True)).tz_convert("Europe/Paris"))
    return rows.set_index("time") if "time" in rows else rows.set_axis(pd.RangeIndex(SEEN, SEEN + len(rows)))


def columns(rows, prefix):
    found = rows.filter(regex=f"^{prefix}")
    return found if found.shape[1] else None


def as_tracker(loaded):
    return loaded if isinstance(loaded, kb.Tracker) else loaded.start()


def carry_on(tracker, rows):
    """Means, sds and log densities at the truth. A series has no hidden state, so its forecasts are scored."""
    readings, truth = columns(rows, "y"), columns(rows, "x")
    if truth is not None:
        scored = [(tracker.extend(readings, columns(rows, "u")), truth)]
    else:
        scored = []
        for start in range(0, len(rows), HORIZON):
            coming = readings.iloc[start : start + HORIZON]
            scored.append((tracker.forecast(HORIZON), coming))
            tracker.extend(coming)
    parts = [(found.mean(), found.std(), found.log_density(path.to_numpy())) for found, path in scored]
    return [np.concatenate(values) for values in zip(*parts, strict=True)]


def misses(mean, rows):
    """From the recorded means, in recorded sds. Angles are compared the short way round."""
    recorded = columns(rows, "mean_")
    gaps = mean - recorded.to_numpy()
    gaps = np.where(recorded.columns.str.contains("angle"), (gaps + np.pi) % (2 * np.pi) - np.pi, gaps)
    return gaps / columns(rows, "sd_").to_numpy()


def rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize("case", CASES)
def test_a_released_file_carries_on_as_it_did(case):
    rows = read_rows(case)
    mean, _, log_density = carry_on(as_tracker(kb.load(FIXTURES / f"{case}.nc", **CASES[case])), rows)
    assert log_density.mean() >= rows["log_density"].mean() - NLL_TOLERANCE[Path(case).parent.name]
    if case in STOOD_IN:
        truth = columns(rows, "x").to_numpy()
        assert rms(mean - truth) < 1.02 * rms(columns(rows, "mean_").to_numpy() - truth)
        assert rms(mean[0] - truth[0]) < 0.5 * rows["sd_x0"].iloc[0]
        return
    assert rms(misses(mean, rows)) < 0.3
    assert rms(misses(mean, rows)[0]) < 0.5  # a lost belief shows here, as most first rows have no reading


@pytest.mark.parametrize("case", CASES)
def test_a_released_file_forecasts_and_is_saved_again_unchanged(case, tmp_path):
    rows = read_rows(case).iloc[:HORIZON]
    loaded = kb.load(FIXTURES / f"{case}.nc", **CASES[case])
    loaded.save(tmp_path / "again.nc")
    first, second = as_tracker(loaded), as_tracker(kb.load(tmp_path / "again.nc", **CASES[case]))
    ahead, again = (tracker.forecast(HORIZON, columns(rows, "u")) for tracker in (first, second))
    assert len(ahead) == HORIZON and np.isfinite(ahead.mean()).all() and (ahead.std() > 0).all()
    xr.testing.assert_allclose(again.mean(), ahead.mean())
    for found, expected in zip(carry_on(second, rows), carry_on(first, rows), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if "/fitted" in case])
def test_a_released_model_smooths_and_keeps_its_record(case):
    rows, model = read_rows(case).iloc[:40], kb.load(FIXTURES / f"{case}.nc")
    readings, truth = columns(rows, "y"), columns(rows, "x")
    path = (readings if truth is None else truth).to_numpy()
    smoothed = model.smooth(readings, columns(rows, "u")).mean().to_numpy()
    # Where the readings cause the state, as in the decoders' files, later ones have nothing to add.
    allowed = 1.1 if "decoder" in case else 1
    assert rms(smoothed - path) < allowed * rms(columns(rows, "mean_").to_numpy() - path)
    assert model.candidates_["share"].sum() == pytest.approx(1) and model.usage_.rows == TRAINING_ROWS.get(case, 400)


def test_a_released_tracker_keeps_its_dates_and_their_zone():
    ahead = kb.load(FIXTURES / "format-1/tracker-zoned-dates.nc").forecast(1).time.to_index()
    assert ahead[0] == pd.Timestamp("2026-03-28 06:00", tz="Europe/Paris") and str(ahead.tz) == "Europe/Paris"


def test_a_released_tracker_takes_a_late_reading_into_its_window():
    low, high = (kb.load(FIXTURES / "format-2/tracker-window.nc").step({"y0": y}, time=28.0) for y in (-1, 1))
    assert low.time == high.time == SEEN - 1
    assert low.mean().item() < high.mean().item() - 0.1


def test_a_released_result_keeps_its_classes_angles_bounds_and_dates():
    rows = read_rows("format-2/result-class-angle-bounds")
    result = kb.load(FIXTURES / "format-2/result-class-angle-bounds.nc")
    assert list(result.time.to_index()) == list(rows.index)
    np.testing.assert_allclose(result.mean(), columns(rows, "mean_"), atol=1e-4)
    np.testing.assert_allclose(result.std(), columns(rows, "sd_"), atol=1e-4)
    np.testing.assert_allclose(result.log_density(columns(rows, "x").to_numpy()), rows["log_density"], atol=1e-3)


@pytest.mark.parametrize(
    ("folder", "tags", "count"),
    [("format-1", FORMAT_1_TAGS, 58), ("format-2", FORMAT_2_TAGS, 109)],
    ids=["format-1", "format-2"],
)
def test_the_files_hold_every_released_class(folder, tags, count):
    found = set()
    for case in CASES:
        if case.startswith(folder):
            tree = json.loads(xr.load_dataset(FIXTURES / f"{case}.nc")["tree"].to_numpy().tobytes())
            found |= {node["class"] for node in tree["nodes"] if "class" in node}
    assert found == set(tags.split()) and len(found) == count
