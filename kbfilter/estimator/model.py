"""The filter that users fit and run."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from html import escape
from inspect import signature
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
from kbfilter.data.fitted import Fitted, Position
from kbfilter.data.frame import Frame
from kbfilter.data.recipe import Recipe, Rule
from kbfilter.data.sequences import Batch, Table, read_batch
from kbfilter.data.simulated import simulate_states
from kbfilter.data.training import Bounds, Declared, Discrete, Periods, Usage
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.embedding import Embedding
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.mixture import chain
from kbfilter.estimator import settings as recorded
from kbfilter.estimator.fitting import learn
from kbfilter.estimator.series import component_names, components, evaluate_series, future_paths
from kbfilter.evaluation.report import report
from kbfilter.filters import smoothing
from kbfilter.io import models
from kbfilter.io.files import PathLike
from kbfilter.models.given import GaussianModel, Likelihood, Simulator
from kbfilter.posterior.eager import Posterior
from kbfilter.posterior.lazy import LazyPosterior, is_lazy
from kbfilter.posterior.recover import recover
from kbfilter.recovery.density import Density
from kbfilter.recovery.series import Series
from kbfilter.selection.baselines import training_marginal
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
        A subclass of `Family` is a filter of your own.
    transition, sensor: a `Simulator`, a `GaussianModel` or (sensor only) a `Likelihood`; learned if None.
    periodic, periodic_observations, periodic_controls: `{name or index: period}` for angles.
    bounds: `{name or index: (low, high)}` for states; None is open.
    discrete: the names or indexes of states that are classes, which may be numbers or text.
    missing: values that mean "no reading", for all observations or as `{name: values}`.
    memory: rates of the running averages of velocity that widen the state; `()` for none.
    power: tempers the likelihood where it is below 1.
    atoms: how many atoms a belief has.
    kernel, state_kernel: for the observations and for the states, under a published rule.
    season: a plain series' period or periods, in rows; found by itself if None, and `()` for none.
    rng: a seed or a generator. A fitted model always gives the same result for the same rows.
    """

    def __init__(
        self,
        rule: Rule = "auto",
        *,
        transition: Simulator | GaussianModel | None = None,
        sensor: Simulator | GaussianModel | Likelihood | None = None,
        periodic: Periods = None,
        periodic_observations: Periods = None,
        periodic_controls: Periods = None,
        bounds: Bounds = None,
        discrete: Discrete = None,
        missing: Missing = None,
        memory: Sequence[float] | None = None,
        power: float | None = None,
        atoms: int | None = None,
        kernel: Kernel | None = None,
        state_kernel: Kernel | None = None,
        season: float | Sequence[float] | None = None,
        rng: int | np.random.Generator | None = None,
    ) -> None:
        self.rule, self.transition, self.sensor = rule, transition, sensor
        self.periodic, self.periodic_observations = periodic, periodic_observations
        self.periodic_controls, self.bounds, self.discrete, self.missing = periodic_controls, bounds, discrete, missing
        self.memory, self.power, self.atoms, self.season = memory, power, atoms, season
        self.kernel, self.state_kernel, self.rng = kernel, state_kernel, rng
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

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings by name, as in scikit-learn."""
        return {name: getattr(self, name) for name in signature(KernelBayesFilter).parameters}

    def set_params(self, **settings: Any) -> Self:
        """Change settings, as in scikit-learn. They take effect at the next `fit`."""
        if unknown := set(settings) - set(self.get_params()):
            raise InputError(f"there is no setting {unknown.pop()!r}; there are {', '.join(self.get_params())}")
        vars(self).update(KernelBayesFilter(**self.get_params() | settings).get_params())
        return self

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
        declared = Declared(
            self.periodic, self.bounds, self.periodic_observations, self.missing, self.periodic_controls, self.discrete
        )
        with one_thread(), _bar(desc="fitting", unit=" candidates") as bar:
            self._fitted = learn(
                runs,
                self._recipe(),
                declared,
                ordered,
                seed,
                recorded.as_json(self.get_params(), seed),
                lambda _: bar.update(),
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
        position = Position(self.fitted.ensemble.start(None if prior is None else self._belief(prior)))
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
        with one_thread():
            outcomes = [tracker.ahead(steps, plan, of) for tracker, plan in self._planned(batch, future_controls)]
        return self._posteriors(batch, outcomes, getattr(self.fitted.schema, of).columns)

    def sample_paths(
        self,
        observations: Any,
        count: int = 100,
        controls: Any = None,
        rng: int | np.random.Generator | None = None,
        *,
        steps: int | None = None,
        future_controls: Any = None,
    ) -> Any:
        """Whole paths (time, sample, state) drawn given all the observations.

        With `steps`, they are paths of a plain series through that many rows after the last.
        """
        generator, count = np.random.default_rng(rng), as_count(count, "count")
        if steps is not None:
            batch, found = read_batch(observations=observations, controls=controls), []
            with one_thread():
                for tracker, plan in self._planned(batch, future_controls):
                    rows, times = tracker.upcoming(steps, plan)
                    found.append((future_paths(self.fitted, tracker.position.progress, rows, count, generator), times))
            return self._labelled(batch, found, "sample")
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

    def components(self, observations: Any, controls: Any = None) -> Any:
        """A plain series' parts (time, component, state), given all its rows.

        "level", "season", "controls", "cycle" and "noise" add up to it, and "trend" is the level's growth in a row.
        """
        batch = read_batch(observations=observations, controls=controls)
        if not all(map(len, batch.runs)):
            raise InputError("components need at least one row")
        found = self._each(batch, lambda rows, shown: components(self.fitted, rows)[shown])
        return self._labelled(batch, found, "component", component=component_names(self.fitted))

    def evaluate(
        self,
        states: Any = None,
        observations: Any = None,
        controls: Any = None,
        *,
        smooth: bool = False,
        steps: int | None = None,
        start: Any = None,
    ) -> xr.Dataset:
        """Scores on runs that were not used in training, beside the training marginal and a Kalman decoder.

        With no `states`, a backtest of a plain series: forecasts of `steps` rows (1 by default) from rolling origins,
        beside the naive ones. Rows before the time `start`, such as the training rows, are only history.
        """
        if observations is None or (smooth if states is None else steps is not None or start is not None):
            raise InputError("evaluate takes states, observations and smooth, or observations, steps and start")
        if states is None:
            prepared = [
                self.start().prepare(run) for run in read_batch(observations=observations, controls=controls).runs
            ]
            with one_thread():
                return evaluate_series(self.fitted, prepared, 1 if steps is None else steps, start)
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
        models.save(path, "model", self.fitted, self.fitted.settings, self._code)

    @classmethod
    def restored(cls, fitted: Fitted, **code: Any) -> "KernelBayesFilter":
        model = cls()
        vars(model).update(recorded.from_json(fitted.settings, model.get_params()) | code, _fitted=fitted)
        return model

    @property
    def _code(self) -> dict[str, Any]:
        return {role: getattr(self, role) for role in recorded.CODE}

    def _recipe(self) -> Recipe:
        memory, season = (
            None if given is None else tuple(np.ravel(given).astype(float).tolist())
            for given in (self.memory, self.season)
        )
        parts = self.rule, self.transition, self.sensor, self.kernel
        return Recipe(*parts, memory, self.power, self.atoms, self.state_kernel, season)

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
        found = self._each(batch, lambda rows, shown: states.restore(draw(rows)[shown]))
        return self._labelled(batch, found, *dims)

    def _planned(self, batch: Batch, future_controls: Any) -> list[tuple[Tracker, Table | None]]:
        """A tracker at the end of each run, with the controls that are planned for it."""
        planned = [None] * len(batch.runs) if future_controls is None else read_batch(controls=future_controls).runs
        if len(planned) != len(batch.runs):
            raise InputError(f"expected future_controls for {len(batch.runs)} sequences, got {len(planned)}")
        pairs = zip(self._filtered(batch, None, keep=False), planned, strict=True)
        return [(tracker, None if plan is None else plan.tables["controls"]) for (tracker, _), plan in pairs]

    def _labelled(self, batch: Batch, found: Sequence[tuple[Array, "pd.Index[Any]"]], *dims: str, **coords: Any) -> Any:
        columns = self.fitted.schema.states.columns
        paths = [
            Frame({"time": times}, columns).label(path, *dims, "state", in_units=True).assign_coords(coords)
            for path, times in found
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
