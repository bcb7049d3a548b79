"""The filter that users fit and run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError, NotFittedError
from kbfilter.core.limits import require_within
from kbfilter.core.threads import one_thread
from kbfilter.data.arguments import as_count
from kbfilter.data.batches import read_batch
from kbfilter.data.columns import Missing, some_of
from kbfilter.data.fitted import Fitted
from kbfilter.data.recipe import Recipe, Rule
from kbfilter.data.sequences import Run
from kbfilter.data.simulated import simulate_states
from kbfilter.data.training import Bounds, Declared, Discrete, Periods, Usage, read_examples
from kbfilter.embeddings.kernels import Kernel
from kbfilter.estimator import importance, scoring
from kbfilter.estimator import settings as recorded
from kbfilter.estimator.fitting import learn
from kbfilter.estimator.learning_curve import learning_curve
from kbfilter.estimator.priors import as_belief
from kbfilter.estimator.running import Runner, progress_bar
from kbfilter.estimator.series import component_names, components, evaluate_series, future_paths
from kbfilter.estimator.studies import Study
from kbfilter.filters import smoothing
from kbfilter.insight.equations import as_frame
from kbfilter.insight.explanation import Explanation
from kbfilter.insight.learned import Insight
from kbfilter.io import models
from kbfilter.io.files import PathLike
from kbfilter.models.given import GaussianModel, Likelihood, Simulator
from kbfilter.posterior.eager import Posterior
from kbfilter.posterior.lazy import LazyPosterior, is_lazy
from kbfilter.selection.mixing import calibrated
from kbfilter.tracker import Subject, Tracker

if TYPE_CHECKING:
    from kbfilter.plots.model import ModelPlots

Single = Array | pd.DataFrame | pd.Series | xr.DataArray | xr.Dataset | dict[str, Any]
Several = Sequence[Single]


class KernelBayesFilter:
    """Learns a filter from examples of true states beside observations.

    rule: "auto" mixes whatever scores best on held-out rows. "residual", "gaussian", "analogue", "joint", "chain" and
        "decoder" are its families. "kbr", "iw" and "kalman" are the published rules, and a `PublishedRule` fixes their
        settings. A subclass of `Family` is a filter of your own.
    transition, sensor: a `Simulator`, a `GaussianModel` or (sensor only) a `Likelihood`; learned if None.
    periodic, periodic_observations, periodic_controls: `{name or index: period}` for angles.
    bounds: `{name or index: (low, high)}` for states; None is open.
    discrete: the names or indexes of states that are classes, which may be numbers or text.
    missing: values that mean "no reading", for all observations or as `{name: values}`.
    memory: rates of the running averages of velocity that widen the state; `()` for none.
    power: tempers the likelihood where it is below 1.
    atoms: how many atoms a belief has.
    kernel, state_kernel: for the observations and for the states, under a published rule. Under the default, they ask
        for the decoder, and are for its learned features and for its embeddings.
    season: a plain series' period or periods, in rows; found by itself if None, and `()` for none.
    rng: a seed or a generator. A fitted model always gives the same result for the same rows.
    """

    _last_insight: Insight | None = None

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
        """The settings by name, as in scikit-learn: those that the constructor takes, which may be a subclass's."""
        return {name: getattr(self, name) for name in recorded.names_of(type(self))}

    def set_params(self, **settings: Any) -> Self:
        """Change settings, as in scikit-learn. They are checked, and take effect, at the next `fit`."""
        if unknown := set(settings) - set(self.get_params()):
            raise InputError(f"there is no setting {unknown.pop()!r}; there are {', '.join(self.get_params())}")
        vars(self).update(settings)
        return self

    def __sklearn_tags__(self) -> Any:
        """Only scikit-learn itself calls this, so it is no dependency."""
        from sklearn.utils import InputTags, Tags, TargetTags

        return Tags(None, TargetTags(required=True, multi_output=True), input_tags=InputTags(allow_nan=True))

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError("the filter is not fitted yet; call fit first")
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
    def equations_(self) -> pd.DataFrame:
        """Sparse laws of the training rows, indexed by (target, term), with the columns `coefficient` and `sd`.

        A state's rows give its next value, and a channel's its reading, in your units. Terms read "1", "x", "x*v" or
        "cos(heading)*speed", and "u[-3]" is u three rows earlier. `attrs["unexplained"]` has the share of each
        target's variance that its law leaves; for a state, of its change. The first use takes up to a few seconds.
        """
        return as_frame(self._insight.equations)

    def explain(self) -> Explanation:
        """What the model learned, in words: its laws, delays, noise levels, hidden states and members.

        The result prints as text, and shows as HTML in a notebook.
        """
        return self._insight.explanation()

    @property
    def plot(self) -> "ModelPlots":
        from kbfilter.plots.model import ModelPlots  # matplotlib is slow to import

        return ModelPlots(self.fitted)

    def fit(self, states: Any = None, observations: Any = None, controls: Any = None, *, ordered: bool = True) -> Self:
        """Learn from one or more runs.

        With no `states`, the observations are a series that is its own state. With no `observations`,
        they are drawn from the given sensor, or if there is none, the state is inferred from the `controls` alone.
        `ordered=False` marks loose pairs, such as a survey of fingerprints, which need a given transition.
        """
        if observations is None and (states is None or (self.sensor is None and controls is None)):
            raise InputError(
                "fit needs observations or controls; for a series with no true states, call fit(observations=series)"
            )
        runs = read_batch(states=states, observations=observations, controls=controls).runs
        self._fitted = self._learned(runs, ordered)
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

    def calibrate(self, states: Any, observations: Any = None, controls: Any = None) -> Self:
        """Refit the members' shares and widths on new labelled runs, and keep all that they have learned.

        It starts from those that `fit` found, so it replaces any earlier calibration, and few rows change little.
        """
        fitted = self.fitted
        examples = read_examples(
            read_batch(states=states, observations=observations, controls=controls).runs, fitted.schema
        )
        fitted.require_able(examples.rows)
        with one_thread():
            ensemble, candidates = calibrated(fitted.ensemble, fitted.candidates, examples)
        self._fitted = replace(fitted, ensemble=ensemble, candidates=candidates)
        return self

    def start(self, prior: Any = None, *, window: Any = None) -> Tracker:
        """For live use. `prior` is as for `filter`.

        With a `window`, sensors may report on their own clocks, and that much late: a timedelta, or a number in the
        units of the times, which for dates is seconds.
        """
        return self._runner(prior).tracker(window)

    @overload
    def filter(
        self,
        observations: Single | None = None,
        controls: Any = None,
        *,
        prior: Any = None,
        known_states: Any = None,
        at: Any = None,
    ) -> Posterior: ...
    @overload
    def filter(
        self,
        observations: Several,
        controls: Any = None,
        *,
        prior: Any = None,
        known_states: Any = None,
        at: Any = None,
    ) -> list[Posterior]: ...
    def filter(
        self,
        observations: Any = None,
        controls: Any = None,
        *,
        prior: Any = None,
        known_states: Any = None,
        at: Any = None,
    ) -> Any:
        """p(x_t | y_1..t) at every row. A list of sequences, or a long table, gives a list.

        observations, controls: each may have its own times, and may be a dict of tables, one for each sensor.
        prior: for the first row. A SciPy distribution, a point, a labelled row or a mapping (whole or in part),
            samples (n, state), an `Embedding`, or a `Posterior`'s last step.
        known_states: rows like the states, NaN where unknown. They also correct the errors that persist.
        at: the times to give results at.

        Dask-backed tracks give a `LazyPosterior`.
        """
        if is_lazy(observations):
            return LazyPosterior.of(partial(self.filter, prior=prior), observations, controls, known_states, at)
        batch = read_batch(at, observations=observations, controls=controls, known_states=known_states)
        runner = self._runner(prior)
        return runner.posteriors(batch, [outcome for _, outcome in runner.filtered(batch.runs)])

    @overload
    def smooth(self, observations: Single | None = None, controls: Any = None, **options: Any) -> Posterior: ...
    @overload
    def smooth(self, observations: Several, controls: Any = None, **options: Any) -> list[Posterior]: ...
    def smooth(  # type: ignore[misc]
        self,
        observations: Any = None,
        controls: Any = None,
        *,
        lag: int | None = None,
        prior: Any = None,
        known_states: Any = None,
        at: Any = None,
    ) -> Any:
        """p(x_t | y_1..T) at every row, or with a `lag`, p(x_t | y_1..t+lag). The rest is as for `filter`."""
        if is_lazy(observations):
            return LazyPosterior.of(
                partial(self.smooth, lag=lag, prior=prior), observations, controls, known_states, at
            )
        batch = read_batch(at, observations=observations, controls=controls, known_states=known_states)
        runner = self._runner(prior)
        return runner.posteriors(batch, runner.smoothed(batch.runs, lag if lag is None else as_count(lag, "lag", 0)))

    def forecast(
        self,
        observations: Any = None,
        steps: int = 20,
        controls: Any = None,
        future_controls: Any = None,
        *,
        of: Subject = "states",
        prior: Any = None,
        known_states: Any = None,
    ) -> Any:
        """The `steps` rows after the last, as a `Posterior` of the states or `of` the "observations"."""
        batch = read_batch(observations=observations, controls=controls, known_states=known_states)
        runner = self._runner(prior)
        with one_thread():
            outcomes = [tracker.ahead(steps, plan, of) for tracker, plan in runner.planned(batch.runs, future_controls)]
        return runner.posteriors(batch, outcomes, getattr(self.fitted.schema, of).columns)

    def sample_paths(
        self,
        observations: Any = None,
        count: int = 100,
        controls: Any = None,
        rng: int | np.random.Generator | None = None,
        *,
        steps: int | None = None,
        future_controls: Any = None,
        prior: Any = None,
        known_states: Any = None,
        at: Any = None,
    ) -> Any:
        """Whole paths (time, sample, state) drawn given all the observations.

        With `steps`, they are paths of a plain series through that many rows after the last.
        """
        generator, count, runner = np.random.default_rng(rng), as_count(count, "count"), self._runner(prior)
        batch = read_batch(at, observations=observations, controls=controls, known_states=known_states)
        if steps is None:
            return runner.paths(batch, partial(smoothing.sample_paths, count=count, rng=generator), count, "sample")
        found = []
        with one_thread():
            for tracker, plan in runner.planned(batch.runs, future_controls):
                rows, times = tracker.upcoming(steps, plan)
                found.append((future_paths(self.fitted, tracker.position.progress, rows, count, generator), times))
        return runner.labelled(batch, found, "sample")

    def most_probable_path(
        self,
        observations: Any = None,
        controls: Any = None,
        *,
        prior: Any = None,
        known_states: Any = None,
        at: Any = None,
    ) -> Any:
        """The likeliest whole path (time, state) through the filter's atoms."""
        batch = read_batch(at, observations=observations, controls=controls, known_states=known_states)
        return self._runner(prior).paths(batch, smoothing.most_probable_path, 1)

    def components(self, observations: Any, controls: Any = None) -> Any:
        """A plain series' parts (time, component, state), given all its rows.

        "level", "season", "controls", "cycle" and "noise" add up to it, and "trend" is the level's growth in a row.
        """
        batch, runner = read_batch(observations=observations, controls=controls), self._runner(None)
        if not all(map(len, batch.runs)):
            raise InputError("components need at least one row")
        found = runner.each(batch.runs, lambda rows, shown: components(self.fitted, rows)[shown])
        return runner.labelled(batch, found, "component", component=component_names(self.fitted))

    def evaluate(
        self,
        states: Any = None,
        observations: Any = None,
        controls: Any = None,
        *,
        smooth: bool = False,
        prior: Any = None,
        known_states: Any = None,
        steps: int | None = None,
        start: Any = None,
    ) -> xr.Dataset:
        """Scores on runs that were not used in training, beside the training marginal and a Kalman decoder.

        `state_scores` gives each state's in its own units, and the variables `stretch_*` describe the worst stretches.
        The attribute `verdict` sums them up in a few sentences.

        With no `states`, a backtest of a plain series: forecasts of `steps` rows (1 by default) from rolling origins,
        beside the naive ones. Rows before the time `start`, such as the training rows, are only history.
        """
        strays = (smooth or None, prior, known_states) if states is None else (steps, start)
        if (observations is None and (states is None or controls is None)) or any(
            stray is not None for stray in strays
        ):
            raise InputError("evaluate takes states, observations and smooth, or observations, steps and start")
        runs = read_batch(states=states, observations=observations, controls=controls, known_states=known_states).runs
        if states is not None:
            return scoring.evaluate(self._runner(prior), runs, smooth)
        prepared = [self.start().prepare(run) for run in runs]
        with one_thread():
            return evaluate_series(self.fitted, prepared, 1 if steps is None else steps, start)

    def score(self, states: Any, observations: Any = None, controls: Any = None) -> float:
        """The mean log density of the true states under the filter, so that higher is better, as in scikit-learn."""
        runs = read_batch(states=states, observations=observations, controls=controls).runs
        return scoring.mean_log_density(self._runner(None), runs)

    def cross_validate(
        self,
        states: Any,
        observations: Any = None,
        controls: Any = None,
        *,
        folds: int = 4,
        by: Literal["run", "time"] | None = None,
        smooth: bool = False,
    ) -> xr.Dataset:
        """`evaluate`'s scores on each `fold`, from a fit on the others with these settings. This model is unchanged.

        A fold is some whole runs, or a block of time from every run. The default is by run where there are enough.
        Rows of a class that the other folds lack are not scored, and `new_class_rows` counts them. A fold has NaN
        scores if that leaves it no row, or if the others hold only one class.
        """
        runs = read_batch(states=states, observations=observations, controls=controls).runs
        return scoring.cross_validate(lambda own: Runner(self._learned(own), self._code), runs, folds, by, smooth)

    def importance(
        self, states: Any, observations: Any = None, controls: Any = None, *, channels: importance.Groups = None
    ) -> xr.Dataset:
        """What a fit without each channel or control loses on held-out rows. This model is unchanged.

        states, observations, controls: as for `fit`, which need not have been called.
        channels: the names to leave out one at a time, or `{label: names}` to leave out groups. The default is all.

        Returns a Dataset over `channel`. `rmse_ratio` is the error without it over the error with it, and `nll_gain`
        the nats a row that it adds. Each has its standard error, as `rmse_ratio_sd` and `nll_gain_sd`.
        """
        return importance.importance(self._study(states, observations, controls), channels)

    def learning_curve(
        self, states: Any, observations: Any = None, controls: Any = None, *, points: int = 4
    ) -> xr.Dataset:
        """Whether more data would help: held-out scores of fits on all of the rows, on half, on a quarter, and so on.

        states, observations, controls: as for `fit`, which need not have been called. This model is unchanged.
        points: how many fits, where the rows allow so many.

        Returns a Dataset over `rows`, with `rmse` and `nll`. Its attribute `verdict` says what they suggest.
        """
        return learning_curve(self._study(states, observations, controls), points)

    def check(self, observations: Any = None, controls: Any = None) -> Any:
        """Whether a run is like the training runs. It needs no truth. Several runs give a list.

        observations, controls: as for `filter`.

        Returns a Dataset, whose attribute `verdict` puts it in words:
        `is_stale`; `since` and `until`, the times between which it differs; over `channel`, `distance` from what the
        other channels and the training rows call for, where 1 is the limit, `is_suspect` and `symptom`; and
        `row_distance` (time, channel).
        """
        batch = read_batch(observations=observations, controls=controls)
        found = [self._insight.reference.check(*self.start().prepare(run)) for run in batch.runs]
        return found[0] if batch.form == "one" else found

    def save(self, path: PathLike, *, training_rows: bool = True) -> None:
        """To netCDF. A given transition, sensor or kernel is not stored, and must be passed to `load`.

        `training_rows=False` leaves out the sample of them that `equations_` and `check` need.
        """
        fitted = self.fitted if training_rows else replace(self.fitted, training=None)
        models.save(path, "model", fitted, fitted.settings, self._code)

    @classmethod
    def restored(cls, fitted: Fitted, **code: Any) -> "KernelBayesFilter":
        model = cls()
        vars(model).update(
            recorded.from_json(fitted.settings, recorded.names_of(KernelBayesFilter)) | code, _fitted=fitted
        )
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

    def _runner(self, prior: Any) -> Runner:
        return Runner(self.fitted, self._code, None if prior is None else as_belief(prior, self.fitted))

    @property
    def _insight(self) -> Insight:
        if self._last_insight is None or self._last_insight.fitted is not self.fitted:
            self._last_insight = Insight(self.fitted)
        return self._last_insight

    def _study(self, states: Any, observations: Any, controls: Any) -> Study:
        runs = read_batch(states=states, observations=observations, controls=controls).runs
        return Study.of(runs, self._recipe(), self._declared(), self._seed())

    def _seed(self) -> int:
        given = self.rng if isinstance(self.rng, int | np.integer) else np.random.default_rng(self.rng).integers(2**31)
        return int(given) % 2**63

    def _declared(self) -> Declared:
        return Declared(
            self.periodic, self.bounds, self.periodic_observations, self.missing, self.periodic_controls, self.discrete
        )

    def _learned(self, runs: Sequence[Run], ordered: bool = True) -> Fitted:
        seed = self._seed()
        declared = self._declared()
        recipe = self._recipe()
        settings = recorded.as_json({name: getattr(self, name) for name in recorded.names_of(KernelBayesFilter)}, seed)
        with one_thread(), progress_bar("fitting", " candidates") as bar:
            return learn(runs, recipe, declared, ordered, seed, settings, lambda _: bar.update())
