"""The filter that users fit and run."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, is_dataclass
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import pandas as pd
import xarray as xr
from tqdm import tqdm

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.core.threads import one_thread
from kbfilter.data.arguments import as_count, as_points
from kbfilter.data.columns import Columns, Missing, some_of
from kbfilter.data.fitted import Fitted, learn
from kbfilter.data.frame import Frame
from kbfilter.data.recipe import Recipe
from kbfilter.data.sequences import Batch, read_batch
from kbfilter.data.simulated import simulate_states
from kbfilter.data.training import Bounds, Declared, Periods, Usage
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.embedding import Embedding
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.mixture import chain
from kbfilter.evaluation.report import report
from kbfilter.filters import smoothing
from kbfilter.io import models as saving
from kbfilter.io.files import PathLike
from kbfilter.models.given import GaussianModel, Likelihood, Simulator
from kbfilter.posterior.eager import Posterior
from kbfilter.posterior.lazy import LazyPosterior, is_lazy
from kbfilter.posterior.recover import recover
from kbfilter.recovery.density import Density
from kbfilter.recovery.series import Series
from kbfilter.selection.baselines import training_marginal
from kbfilter.selection.settings import PublishedRule
from kbfilter.tracker import Subject, Tracker

if TYPE_CHECKING:
    from kbfilter.plots.model import ModelPlots

Single = Array | pd.DataFrame | pd.Series | xr.DataArray | xr.Dataset
Several = Sequence[Single]
Outcome = tuple[Series, "pd.Index[Any]"]


class KernelBayesFilter:
    """Learns a filter from examples of true states beside observations.

    rule: "auto" mixes whatever scores best on held-out rows. "residual" and "analogue" are two of its
        families; "kbr", "iw" and "kalman" are the published rules, and a `PublishedRule` fixes their settings.
    transition, sensor: a `Simulator`, a `GaussianModel` or (sensor only) a `Likelihood`; learned if None.
    periodic, periodic_observations: `{name or index: period}` for angles.
    bounds: `{name or index: (low, high)}` for states; None is open.
    missing: values that mean "no reading", for all observations or as `{name: values}`.
    memory: rates of the running averages of velocity that widen the state; `()` for none.
    power: tempers the likelihood where it is below 1.
    atoms: how many atoms a belief has.
    kernel: for the observations, under a published rule.
    rng: a seed or a generator. A fitted model always gives the same result for the same rows.
    """

    def __init__(
        self,
        rule: str | PublishedRule = "auto",
        *,
        transition: Simulator | GaussianModel | None = None,
        sensor: Simulator | GaussianModel | Likelihood | None = None,
        periodic: Periods = None,
        periodic_observations: Periods = None,
        bounds: Bounds = None,
        missing: Missing = None,
        memory: Sequence[float] | None = None,
        power: float | None = None,
        atoms: int | None = None,
        kernel: Kernel | None = None,
        rng: int | np.random.Generator | None = None,
    ) -> None:
        self.rule, self.transition, self.sensor, self.kernel = rule, transition, sensor, kernel
        self.periodic, self.periodic_observations, self.bounds, self.missing = (
            periodic,
            periodic_observations,
            bounds,
            missing,
        )
        self.memory, self.power, self.atoms, self.rng = memory, power, atoms, rng
        self._fitted: Fitted | None = None
        self._recipe()

    def __repr__(self) -> str:
        if self._fitted is None:
            return f"KernelBayesFilter(rule={self.rule!r}), not fitted"
        schema = self._fitted.schema
        roles = [role.columns for role in (schema.states, schema.observations, schema.controls)]
        names = [f"  {columns.role}: {some_of(columns.names)}" for columns in roles if len(columns)]
        chosen = [c for c in self._fitted.candidates if c.share]
        lines = [
            f"  {c.share:4.0%}  {c.name} (held-out NLL {c.nll:.3f})" for c in sorted(chosen, key=lambda c: -c.share)
        ]
        return "\n".join(["KernelBayesFilter", *names, f"  used: {self.usage_}", *lines])

    def _repr_html_(self) -> str:
        table = (
            ""
            if self._fitted is None
            else f"<details><summary>Candidates</summary>{self.candidates_.to_html()}</details>"
        )
        return f"<pre>{escape(repr(self))}</pre>{table}"

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise InputError("the filter is not fitted yet; call fit first")
        return self._fitted

    @property
    def usage_(self) -> Usage:
        """How many training rows and transitions were used, and what was set aside."""
        return self.fitted.usage

    @property
    def candidates_(self) -> pd.DataFrame:
        """Every candidate that was tried, with its held-out scores and its share of the final mix."""
        return pd.DataFrame(map(asdict, self.fitted.candidates)).set_index("name")

    @property
    def plot(self) -> "ModelPlots":
        from kbfilter.plots.model import ModelPlots  # matplotlib is slow to import

        return ModelPlots(self.fitted)

    def fit(self, states: Any = None, observations: Any = None, controls: Any = None, *, ordered: bool = True) -> Self:
        """Learn from one or more runs.

        With no `states`, the observations are a series that is its own state. With no `observations`,
        they are drawn from the given sensor. `ordered=False` marks loose pairs, such as a survey of
        fingerprints, which need a given transition.
        """
        if observations is None and (states is None or self.sensor is None):
            raise InputError("fit needs observations; for a series with no true states, call fit(observations=series)")
        runs = read_batch(states=states, observations=observations, controls=controls).runs
        seed = (
            int(self.rng if isinstance(self.rng, int | np.integer) else np.random.default_rng(self.rng).integers(2**31))
            % 2**63
        )
        declared = Declared(self.periodic, self.bounds, self.periodic_observations, self.missing)
        with one_thread(), _bar(desc="fitting", unit=" candidates") as bar:
            self._fitted = learn(
                runs, self._recipe(), declared, ordered, seed, self._recorded(seed), lambda _: bar.update()
            )
        return self

    def fit_simulator(self, start: Any, steps: int = 20_000, controls: Any = None) -> Self:
        """Learn from the given transition and sensor alone, by simulating one run from the state `start`.

        `controls` has one row per step, or is a function `(state, rng)` that gives the next one.
        """
        require_within("training rows", as_count(steps, "steps"))
        states, used = simulate_states(
            self.transition, start, steps, controls, np.random.default_rng(self.rng).spawn(1)[0]
        )
        return self.fit(states, None, used if used.size else None)

    def start(self, prior: Any = None) -> Tracker:
        """For live use. `prior` is for row 0: samples (n, state), an `Embedding`, or a `Posterior`'s last step."""
        position = saving.Position(self.fitted.ensemble.start(None if prior is None else self._belief(prior)))
        return Tracker(self.fitted, position, self._code)

    @overload
    def filter(self, observations: Single, controls: Any = None, *, prior: Any = None) -> Posterior: ...
    @overload
    def filter(self, observations: Several, controls: Any = None, *, prior: Any = None) -> list[Posterior]: ...
    def filter(self, observations: Any, controls: Any = None, *, prior: Any = None) -> Any:
        """p(x_t | y_1..t) at every row. A list of sequences, or a long table, gives a list.

        Dask-backed tracks give a `LazyPosterior`.
        """
        if is_lazy(observations):
            return LazyPosterior(partial(self.filter, prior=prior), observations, controls)
        batch = read_batch(observations=observations, controls=controls)
        return self._posteriors(batch, [outcome for _, outcome in self._filtered(batch, prior)])

    @overload
    def smooth(self, observations: Single, controls: Any = None, *, lag: int | None = None) -> Posterior: ...
    @overload
    def smooth(self, observations: Several, controls: Any = None, *, lag: int | None = None) -> list[Posterior]: ...
    def smooth(self, observations: Any, controls: Any = None, *, lag: int | None = None) -> Any:
        """p(x_t | y_1..T) at every row, or with a `lag`, p(x_t | y_1..t+lag)."""
        if is_lazy(observations):
            return LazyPosterior(partial(self.smooth, lag=lag), observations, controls)
        batch = read_batch(observations=observations, controls=controls)
        return self._posteriors(batch, self._smoothed(batch, lag if lag is None else as_count(lag, "lag", 0)))

    def forecast(
        self,
        observations: Any,
        steps: int = 20,
        controls: Any = None,
        future_controls: Any = None,
        *,
        of: Subject = "states",
    ) -> Any:
        """The `steps` rows after the last, as a `Posterior` of the states or `of` the "observations"."""
        batch = read_batch(observations=observations, controls=controls)
        planned = [None] * len(batch.runs) if future_controls is None else read_batch(controls=future_controls).runs
        if len(planned) != len(batch.runs):
            raise InputError(f"expected future_controls for {len(batch.runs)} sequences, got {len(planned)}")
        with one_thread():
            pairs = zip(self._filtered(batch, None, keep=False), planned, strict=True)
            outcomes = [
                tracker.ahead(steps, None if plan is None else plan.tables["controls"], of)
                for (tracker, _), plan in pairs
            ]
        return self._posteriors(batch, outcomes, getattr(self.fitted.schema, of).columns)

    def sample_paths(
        self, observations: Any, count: int = 100, controls: Any = None, rng: int | np.random.Generator | None = None
    ) -> Any:
        """Whole paths (time, sample, state) drawn given all the observations."""
        generator, count = np.random.default_rng(rng), as_count(count, "count")
        return self._paths(
            observations,
            controls,
            count,
            lambda rows: smoothing.sample_paths(self.fitted.ensemble, rows, count, generator),
            "sample",
        )

    def most_probable_path(self, observations: Any, controls: Any = None) -> Any:
        """The likeliest whole path (time, state) through the filter's atoms."""
        return self._paths(
            observations, controls, 1, lambda rows: smoothing.most_probable_path(self.fitted.ensemble, rows)
        )

    def evaluate(self, states: Any, observations: Any, controls: Any = None, *, smooth: bool = False) -> xr.Dataset:
        """Scores on runs that were not used in training, beside the training marginal and a Kalman decoder."""
        batch, fitted = read_batch(states=states, observations=observations, controls=controls), self.fitted
        schema, space, runs = fitted.schema, fitted.schema.states.space, batch.runs
        truth = np.concatenate([schema.states.read(run) for run in runs])
        outcomes = self._smoothed(batch, None) if smooth else [outcome for _, outcome in self._filtered(batch, None)]
        with one_thread():
            densities = {
                "kbfilter": Series([part for series, _ in outcomes for part in series.parts], space).density,
                "kalman decoder": Density(
                    chain([m for m, _ in self._each(batch, lambda rows, shown: fitted.baseline(rows)[shown])]), space
                ),
                "training marginal": Density(
                    training_marginal(fitted.ensemble.region.states)[np.zeros(len(truth), int)], space
                ),
            }
            numbers = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
            labels = [0 if run.label is None else run.label for run in runs]
            times = np.concatenate(
                [times.to_numpy("M8[us]" if times.dtype.kind == "M" else None) for _, times in outcomes]
            )
            return report(densities, truth, numbers, labels, times, schema.states.columns.names)

    def save(self, path: PathLike) -> None:
        """To netCDF. A given transition, sensor or kernel is not stored, and must be passed to `load`."""
        saving.save(path, "model", self.fitted, self.fitted.settings, self._code)

    @classmethod
    def restored(cls, fitted: Fitted, **code: Any) -> "KernelBayesFilter":
        settings = json.loads(fitted.settings)
        rule, model = settings["rule"], cls()
        model.rule = PublishedRule(**rule) if isinstance(rule, dict) else rule
        model.periodic, model.periodic_observations, model.bounds = (
            settings[name] and dict(settings[name]) for name in ("periodic", "periodic_observations", "bounds")
        )
        model.missing, model.memory, model.power, model.atoms = (
            settings[name] for name in ("missing", "memory", "power", "atoms")
        )
        model.transition, model.sensor, model.kernel = (code.get(name) for name in ("transition", "sensor", "kernel"))
        model.rng, model._fitted = fitted.seed, fitted
        return model

    @property
    def _code(self) -> dict[str, Any]:
        return {"transition": self.transition, "sensor": self.sensor, "kernel": self.kernel}

    def _recipe(self) -> Recipe:
        memory = None if self.memory is None else tuple(np.ravel(self.memory).astype(float).tolist())
        return Recipe(self.rule, self.transition, self.sensor, self.kernel, memory, self.power, self.atoms)

    def _recorded(self, seed: int) -> str:
        """The settings as JSON. Mappings become pairs, as their keys may be numbers."""
        keyed = {
            name: getattr(self, name) and list(getattr(self, name).items())
            for name in ("periodic", "periodic_observations", "bounds")
        }
        code = {role: part and type(part).__name__ for role, part in self._code.items()}
        plain = {
            "rule": asdict(self.rule) if is_dataclass(self.rule) else self.rule,
            "missing": self.missing,
            "memory": self.memory,
            "power": self.power,
            "atoms": self.atoms,
        }
        return json.dumps(plain | keyed | code | {"seed": seed}, default=lambda value: np.asarray(value).tolist())

    def _belief(self, prior: Any) -> Belief:
        states = self.fitted.schema.states
        if isinstance(prior, Embedding):
            prior = recover(prior, states=states.columns.names)
        if isinstance(prior, Posterior):
            prior = prior.isel(time=[-1]).sample(2048, rng=self.fitted.seed).isel(time=0, drop=True)
        points = states.space.standardise(as_points(prior, states.columns))
        if not len(points) or np.isnan(points).any():
            raise InputError("the prior needs one or more samples with no missing values")
        return Belief.even(states.space.fold(points).T)

    def _filtered(self, batch: Batch, prior: Any, keep: bool = True) -> list[tuple[Tracker, Outcome]]:
        origin = self.start(prior).position
        trackers = [Tracker(self.fitted, origin, self._code) for _ in batch.runs]
        prepared = [
            tracker.prepare(run) for tracker, run in zip(trackers, batch.runs, strict=True)
        ]  # every error before any work
        results = []
        with one_thread(), _bar(desc="filtering", total=sum(map(len, batch.runs)), unit=" rows") as bar:
            for tracker, run, (rows, ticks, times) in zip(trackers, batch.runs, prepared, strict=True):
                parts = [part for part in tracker.advance(run, rows, ticks, bar.update) if keep]
                results.append((tracker, (Series(parts, self.fitted.ensemble.space), times)))
        return results

    def _smoothed(self, batch: Batch, lag: int | None) -> list[Outcome]:
        ensemble = self.fitted.ensemble

        def smoothed(rows: Rows, shown: Array) -> Series:
            part = smoothing.smooth(ensemble, rows, lag)[shown] if len(rows) else ensemble.nothing(rows)
            return Series([part], ensemble.space)

        return self._each(batch, smoothed)

    def _each(self, batch: Batch, work: Callable[[Rows, Array], Any]) -> list[tuple[Any, "pd.Index[Any]"]]:
        prepared = [self.start().prepare(run) for run in batch.runs]
        results = []
        with one_thread(), _bar("working", " rows", sum(map(len, batch.runs))) as bar:
            for rows, ticks, times in prepared:
                results.append((work(rows, ticks.shown), times))
                bar.update(len(times))
        return results

    def _paths(self, observations: Any, controls: Any, count: int, draw: Callable[[Rows], Array], *dims: str) -> Any:
        batch, states = read_batch(observations=observations, controls=controls), self.fitted.schema.states
        require_within("numbers in one result", count * states.space.size * sum(map(len, batch.runs)))
        if not all(map(len, batch.runs)):
            raise InputError("a path needs at least one row")
        found = self._each(batch, lambda rows, shown: states.space.restore_within(draw(rows)[shown]))
        paths = [
            Frame({"time": times}, states.columns).label(path, *dims, "state", in_units=True) for path, times in found
        ]
        if batch.form == "tracks":
            return xr.concat(paths, pd.Index([run.label for run in batch.runs], name="track"))
        return paths[0] if batch.form == "one" else paths

    def _posteriors(self, batch: Batch, outcomes: Sequence[Outcome], columns: Columns | None = None) -> Any:
        fitted = self.fitted
        columns = columns or fitted.schema.states.columns
        if batch.form == "tracks":
            series = Series([part for one, _ in outcomes for part in one.parts], outcomes[0][0].space)
            axes = {"track": pd.Index([run.label for run in batch.runs]), "time": outcomes[0][1]}
            return Posterior(series, Frame(axes, columns), fitted.settings)
        labels = [{} if run.positions is None else {"sequence": run.label} for run in batch.runs]
        posteriors = [
            Posterior(series, Frame({"time": times}, columns, label), fitted.settings)
            for (series, times), label in zip(outcomes, labels, strict=True)
        ]
        return posteriors[0] if batch.form == "one" else posteriors


def _bar(desc: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    """Shown only on a terminal, and only once the work has taken a while."""
    return tqdm(desc=desc, unit=unit, total=total, disable=None, delay=1.5, leave=False)
