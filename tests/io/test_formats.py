"""Models and trackers that release 0.1.0 stored carry on as well as they did then.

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

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-1"
SEEN = 30  # rows before a tracker was saved
HORIZON = 3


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
CASES = {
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
RELEASED_CLASSES = """
    Analogues Basis BayesUpdate Belief Candidate Carry ChannelNoise Clock Columns Committee CountSensor Decoder
    DensityUpdate Ensemble ExampleObservations Filter Fitted GaussianKernel GivenMotion GivenSensor HerdedSumRule
    HistoryFilter Innovations KalmanDecoder KalmanSumRule KalmanUpdate LagMotion LaplaceKernel Lattice LearnedMotion
    Locator LowRankFeatures MaternKernel Mixture ModelSumRule Moment MovingAtoms NoiseDraws Position Progress
    ReadingSensor Region Regression RevealUpdate Role RunningAverages SaturatingSensor Schema SensorBank ShiftUpdate
    Space SumRule Tiling TrainingAtoms Trend Usage Watch Widening
"""


def read_rows(case):
    rows = pd.read_csv(FOLDER / f"{case}.csv")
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
    mean, _, log_density = carry_on(as_tracker(kb.load(FOLDER / f"{case}.nc", **CASES[case])), rows)
    assert log_density.mean() >= rows["log_density"].mean() - 0.05
    assert rms(misses(mean, rows)) < 0.3
    assert rms(misses(mean, rows)[0]) < 0.5  # a lost belief shows here, as most first rows have no reading


@pytest.mark.parametrize("case", CASES)
def test_a_released_file_forecasts_and_is_saved_again_unchanged(case, tmp_path):
    rows = read_rows(case).iloc[:HORIZON]
    loaded = kb.load(FOLDER / f"{case}.nc", **CASES[case])
    loaded.save(tmp_path / "again.nc")
    first, second = as_tracker(loaded), as_tracker(kb.load(tmp_path / "again.nc", **CASES[case]))
    ahead, again = (tracker.forecast(HORIZON, columns(rows, "u")) for tracker in (first, second))
    assert len(ahead) == HORIZON and np.isfinite(ahead.mean()).all() and (ahead.std() > 0).all()
    xr.testing.assert_allclose(again.mean(), ahead.mean())
    for found, expected in zip(carry_on(second, rows), carry_on(first, rows), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("fitted")])
def test_a_released_model_smooths_and_keeps_its_record(case):
    rows, model = read_rows(case).iloc[:40], kb.load(FOLDER / f"{case}.nc")
    readings, truth = columns(rows, "y"), columns(rows, "x")
    path = (readings if truth is None else truth).to_numpy()
    smoothed = model.smooth(readings, columns(rows, "u")).mean().to_numpy()
    assert rms(smoothed - path) < rms(columns(rows, "mean_").to_numpy() - path)
    assert model.candidates_["share"].sum() == pytest.approx(1) and model.usage_.rows == 400


def test_a_released_tracker_keeps_its_dates_and_their_zone():
    ahead = kb.load(FOLDER / "tracker-zoned-dates.nc").forecast(1).time.to_index()
    assert ahead[0] == pd.Timestamp("2026-03-28 06:00", tz="Europe/Paris") and str(ahead.tz) == "Europe/Paris"


def test_the_files_hold_every_released_class():
    found = set()
    for case in CASES:
        tree = json.loads(xr.load_dataset(FOLDER / f"{case}.nc")["tree"].to_numpy().tobytes())
        found |= {node["class"] for node in tree["nodes"] if "class" in node}
    assert found == set(RELEASED_CLASSES.split()) and len(found) == 58
