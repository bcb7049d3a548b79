"""Save models and trackers. The classes listed here, with their fields, are the file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xarray as xr

from kbfilter.core.errors import InputError
from kbfilter.data import clock, columns, fitted, schema, training
from kbfilter.embeddings import belief, features, kernels, mixture, space
from kbfilter.filters import ensemble, filtering
from kbfilter.filters.points import analogue, lattice, shift
from kbfilter.filters.points import particles as moving
from kbfilter.filters.points import update as density
from kbfilter.filters.published import atoms, bayes, modelled
from kbfilter.filters.published import sum_rule as published
from kbfilter.filters.published.kalman import KalmanSumRule
from kbfilter.filters.published.kalman_update import KalmanUpdate
from kbfilter.filters.series import reveal
from kbfilter.io import files, objects
from kbfilter.models import counts, decoder, given, history, lags, locator, motion, readings, saturation, sensor
from kbfilter.recovery import estimate
from kbfilter.regression import basis as regression
from kbfilter.regression import committee, noise, tiles, trend
from kbfilter.selection import baselines, mixing


@dataclass(frozen=True)
class Position:
    """Where a tracker has got to."""

    progress: ensemble.Progress
    ticks: int = 0  # rows so far, counting those in gaps
    rows: int = 0
    step: float | None = None  # in the run's own time labels
    recent: clock.Moment | None = None


CLASSES = (
    Position, fitted.Fitted, baselines.KalmanDecoder, mixing.Candidate, training.Usage,
    schema.Schema, schema.Role, columns.Columns, clock.Clock, clock.Moment,
    ensemble.Ensemble, ensemble.Watch, ensemble.Progress, estimate.Region, estimate.Widening,
    filtering.Filter, filtering.HistoryFilter, filtering.Carry, belief.Belief,
    moving.MovingAtoms, lattice.Lattice, analogue.Analogues, published.SumRule, KalmanSumRule,
    modelled.ModelSumRule, modelled.HerdedSumRule,
    density.DensityUpdate, shift.ShiftUpdate,
    bayes.BayesUpdate, bayes.ExampleObservations, KalmanUpdate, reveal.RevealUpdate,
    motion.LearnedMotion, lags.LagMotion, given.GivenMotion, given.GivenSensor,
    sensor.SensorBank, locator.Locator, saturation.SaturatingSensor,
    readings.ReadingSensor, counts.CountSensor, decoder.Decoder,
    history.RunningAverages, history.Innovations, noise.NoiseDraws, noise.ChannelNoise,
    trend.Trend, committee.Committee, tiles.Tiling, regression.Regression, regression.Basis,
    atoms.TrainingAtoms, features.LowRankFeatures, mixture.Mixture, space.Space,
    kernels.GaussianKernel, kernels.LaplaceKernel, kernels.MaternKernel,
)  # fmt: skip


def encode(root: Any, code: Mapping[str, Any]) -> xr.Dataset:
    return objects.encode(
        root, CLASSES, {role: part for role, part in _functions(code).items() if type(part) not in CLASSES}
    )


def decode(dataset: xr.Dataset, code: Mapping[str, Any]) -> Any:
    return objects.decode(dataset, CLASSES, _functions(code))


def save(path: files.PathLike, kind: str, root: Any, settings: str, code: Mapping[str, Any]) -> None:
    if str(path).lower().endswith(".csv"):
        raise InputError(f"a {kind} cannot be a CSV file; name it .nc")
    files.write(path, [encode(root, code).assign_attrs(files.stamp(kind), settings=settings)])


def _functions(code: Mapping[str, Any]) -> dict[str, Any]:
    return {role: getattr(part, "function", part) for role, part in code.items() if part is not None}
