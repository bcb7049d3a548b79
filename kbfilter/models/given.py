"""Motion and sensors that the user supplies, and their adapters to standard units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import Space
from kbfilter.regression.ridge import equal_rows

GUESSES = 16
FARTHEST = 100.0  # spreads; a sensor's noise is held level beyond, where its formula may overflow


@dataclass(frozen=True)
class Simulator:
    """Draws outcomes, and needs no likelihood. `states` is (n, d), in the user's units.

    As a transition: `function(states, control, rng)` gives the next states (n, d).
    As a sensor: `function(states, rng)` gives observations (n, channels).
    `controls` says how many controls a transition takes, where the training data has none.
    A `timed` transition is `function(states, control, elapsed, rng)`, with `elapsed` in seconds for dates.
    """

    function: Callable[..., ArrayLike]
    controls: int = 0
    timed: bool = False

    def draw(self, arguments: tuple[Any, ...], rng: np.random.Generator, shape: tuple[int, int], role: str) -> Array:
        return checked(self.function(*arguments, rng), shape, role)


@dataclass(frozen=True)
class GaussianModel:
    """A known function plus Gaussian noise of `covariance`: a number, one variance each, or a matrix.

    As a transition: `function(states, control)`. As a sensor: `function(states)`.
    The covariance may be a function of the states, which gives one of those forms for each: (n,), (n, d) or (n, d, d).
    A `timed` transition is `function(states, control, elapsed)`, with `elapsed` in seconds for dates. Its covariance
    is then per unit of time, or else `covariance(states, elapsed)`.
    """

    function: Callable[..., ArrayLike]
    covariance: ArrayLike | Callable[..., ArrayLike]
    controls: int = 0
    timed: bool = False

    def draw(self, arguments: tuple[Any, ...], rng: np.random.Generator, shape: tuple[int, int], role: str) -> Array:
        centres = checked(self.function(*arguments), shape, role)
        roots = root_of(self.matrices(arguments[0], centres.shape[1], role, *arguments[2:]))
        return np.asarray(centres + (roots @ rng.standard_normal(centres.shape)[..., None])[..., 0])

    def matrices(self, states: Array, size: int, role: str, *elapsed: float) -> Array:
        """The covariance (n or 1, size, size) at the `states`."""
        if callable(self.covariance):
            return covariances_at(self.covariance, states, size, role, *elapsed)
        given = np.asarray(self.covariance, float)
        if given.shape not in ((), (size,), (size, size)):
            raise InputError(
                f"the {role}'s covariance must be a number, {size} numbers or {size} by {size}, not {given.shape}"
            )
        return _valid(
            (given if given.ndim == 2 else np.eye(size) * given)[None] * np.prod(elapsed), role, role == "sensor"
        )

    def in_standard_units(self, states: Array, space: Space, role: str, *elapsed: float) -> Array:
        """The mean covariance over the `states`."""
        matrices = self.matrices(states[scattered(len(states), 512)], space.size, role, *elapsed)
        return np.asarray(
            _valid(matrices.mean(0)[None], role, role == "sensor")[0] / np.outer(space.scale, space.scale)
        )

    @property
    def noise(self) -> Callable[..., ArrayLike] | None:
        """The covariance, if it is a function."""
        return self.covariance if callable(self.covariance) else None


def covariances_at(function: Callable[..., ArrayLike], states: Array, size: int, role: str, *elapsed: float) -> Array:
    """(n, size, size), from a user's covariance function."""
    given, count = np.asarray(function(states, *elapsed), float), len(states)
    if given.shape not in ((count,), (count, 1), (count, size), (count, size, size)):
        raise InputError(
            f"the {role}'s covariance must return the shape ({count},), ({count}, {size}) or "
            f"({count}, {size}, {size}), not {given.shape}"
        )
    return _valid(given if given.ndim == 3 else np.eye(size) * given.reshape(count, -1, 1), role)


def _valid(matrices: Array, role: str, is_strict: bool = False) -> Array:
    spreads = np.sqrt(abs(matrices.diagonal(0, 1, 2))) + 1e-150
    unit = matrices / spreads[:, None] / spreads[..., None]
    least = np.linalg.eigvalsh(unit).min() if np.isfinite(unit).all() and np.allclose(unit, unit.mT) else -1
    if least < -1e-9:
        raise InputError(f"the {role}'s covariance must be symmetric and positive semi-definite")
    if is_strict and least < 1e-12:
        raise InputError("the sensor's covariance is singular, so its readings have no density; add a little noise")
    return matrices


def root_of(covariance: Array) -> Array:
    """R with R Rᵀ = `covariance`, which may be singular."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes * np.sqrt(variances.clip(0))[..., None, :])


@dataclass(frozen=True)
class Likelihood:
    """A known sensor of any kind: `function(states, observation)` gives log likelihoods (n,).

    An observation with missing cells arrives with NaN in them. One with no cells at all never arrives.
    """

    function: Callable[..., ArrayLike]


def checked(result: ArrayLike, shape: tuple[int, ...], role: str) -> Array:
    """A user's function's result. A size of −1 in `shape` allows any."""
    values = np.asarray(result, float)
    if values.ndim == 1 and len(shape) == 2 and shape[1] in (1, -1):
        values = values[:, None]
    if values.ndim != len(shape) or any(want not in (-1, got) for want, got in zip(shape, values.shape, strict=True)):
        wanted = str(shape).replace("-1", "channels")
        raise InputError(f"the {role} must return an array of shape {wanted}, not {np.shape(result)}")
    if np.isnan(values).any() or (values == np.inf).any() or (len(shape) == 2 and np.isinf(values).any()):
        raise InputError(f"the {role} returned NaN or infinity")
    return values


def _scattered_by(covariances: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Noise (coordinate, atom) of `covariances` (atom or 1, coordinate, coordinate)."""
    roots, noise = root_of(covariances), rng.standard_normal(shape)
    return np.asarray(roots[0] @ noise if len(roots) == 1 else np.einsum("nde,en->dn", roots, noise))


@stored("given-motion")
@dataclass(frozen=True)
class GivenMotion:
    """A function that is not told the elapsed time makes part of a step as that part of its move and its variance."""

    function: Callable[..., ArrayLike]
    covariance: Array | None  # of a usual step; None for a simulator
    space: Space
    control_space: Space
    usual_controls: Array  # (example, control)
    step_spread: Array
    noise: Callable[..., ArrayLike] | None = None  # the covariance as a function of the states
    step: float | None = None  # in the user's units of time, where the function is told the elapsed time
    memory, cost = (), 0.1

    @classmethod
    def adapt(
        cls,
        model: Simulator | GaussianModel,
        space: Space,
        control_space: Space,
        states: Array,
        controls: Array,
        step: float = 1.0,
    ) -> "GivenMotion":
        covariance, noise, told = None, None, step if model.timed else None
        if isinstance(model, GaussianModel):
            covariance = model.in_standard_units(space.restore(states), space, "transition", *[step] * model.timed)
            noise = model.noise
        complete = controls[np.isfinite(controls).all(1)]
        usual = complete[scattered(len(complete), 256)]
        trial = cls(model.function, covariance, space, control_space, usual, np.zeros(0), noise, told)
        control = usual[0] if len(usual) else np.zeros(control_space.size)
        first, second = (trial.move(states[:512].T, control, 1.0, key)[0] for key in (0, 1))
        return replace(trial, step_spread=np.median(abs(space.difference(first.T, second.T)), axis=0) + 1e-3)

    @property
    def is_timed(self) -> bool:
        return self.step is not None

    def centres(self, points: Array, control: Array, rng: np.random.Generator, elapsed: float = 1.0) -> Array:
        """The function's result (coordinate, atom). Where a control is unknown, atoms get different guesses."""
        if np.isnan(control).any():
            guesses, results = self._guesses(control, rng), np.empty(points.shape)
            for k, guess in enumerate(guesses[: points.shape[1]]):
                results[:, k::GUESSES] = self.centres(points[:, k::GUESSES], guess, rng, elapsed)
            return results
        states, last = self.space.restore(points.T), [rng] if self.covariance is None else []
        moved = self.function(states, self.control_space.restore(control), *self._time(elapsed), *last)
        return self.space.standardise(checked(moved, states.shape, "transition")).T

    def move(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        rng = np.random.default_rng(key)
        moved = self.centres(points, control, rng, elapsed)
        if elapsed != 1 and not self.is_timed:
            first = self.space.difference(moved.T, points.T).T
            moved = points + elapsed * first
            if self.covariance is None:  # two draws tell a simulator's noise from its drift
                second = self.space.difference(self.centres(points, control, rng, elapsed).T, points.T).T
                moved += (np.sqrt(elapsed * (2 - elapsed)) - elapsed) * (first - second) / 2
        if self.covariance is not None:
            moved = moved + _scattered_by(self._covariances(points, elapsed), points.shape, rng)
        return moved, np.ones(1, np.float32)

    def __call__(self, points: Array, control: Array, elapsed: float) -> tuple[Array, Array]:
        """The velocity's centre, and its spread over that of the usual covariance."""
        rng, span = np.random.default_rng(0), elapsed if self.is_timed else 1.0
        guesses = self._guesses(control, rng) if np.isnan(control).any() else [control]
        ends = (self.centres(points, guess, rng, elapsed) for guess in guesses)
        moves = np.array([self.space.difference(end.T, points.T).T for end in ends])
        assert self.covariance is not None
        variances = self._covariances(points, span).diagonal(0, 1, 2).T + moves.var(0)
        spreads = np.sqrt((variances + 1e-12) / (self.covariance.diagonal()[:, None] + 1e-12))
        return np.ascontiguousarray(moves.mean(0) / span), np.ascontiguousarray(spreads / span)

    def _time(self, elapsed: float) -> list[float]:
        return [] if self.step is None else [elapsed * self.step]

    def _covariances(self, points: Array, elapsed: float) -> Array:
        """(atom or 1, coordinate, coordinate), of the noise that this many steps add."""
        assert self.covariance is not None
        if self.noise is None:
            return elapsed * self.covariance[None]
        space = self.space
        own = covariances_at(self.noise, space.restore(points.T), space.size, "transition", *self._time(elapsed))
        return np.asarray(own / np.outer(space.scale, space.scale) * (1 if self.is_timed else elapsed))

    def _guesses(self, control: Array, rng: np.random.Generator) -> Array:
        if not len(self.usual_controls):
            raise InputError("a control is missing, and the training data had none to guess it from")
        return np.where(np.isnan(control), rng.choice(self.usual_controls, GUESSES), control)

    def without(self, fold: int) -> "GivenMotion":
        return self


@stored("given-sensor")
@dataclass(frozen=True)
class GivenSensor:
    function: Callable[..., ArrayLike]
    covariance: Array | None  # its mean over the training states; None for a likelihood
    space: Space
    observation_space: Space
    noise: Callable[..., ArrayLike] | None = None  # the covariance as a function of the states
    cost = 0.1

    @classmethod
    def adapt(cls, model: GaussianModel | Likelihood, space: Space, readings: Space, states: Array) -> "GivenSensor":
        if isinstance(model, Likelihood):
            return cls(model.function, None, space, readings)
        covariance = model.in_standard_units(space.restore(states), readings, "sensor")
        return cls(model.function, covariance, space, readings, model.noise)

    @property
    def channels(self) -> Array:
        return np.arange(self.observation_space.size)

    @property
    def is_curved(self) -> bool:
        return False

    def respond(self, points: Array) -> Any:
        """For a likelihood the states; otherwise centres (atom, channel) and covariances (atom or 1, ...)."""
        states, space = self.space.restore(points[: self.space.size].T), self.observation_space
        if self.covariance is None:
            return states
        centres = space.standardise(checked(self.function(states), (len(states), space.size), "sensor"))
        if self.noise is None:
            return centres, self.covariance[None]
        near = self.space.restore(points[: self.space.size].T.clip(-FARTHEST, FARTHEST))
        own = covariances_at(self.noise, near, space.size, "sensor") / np.outer(space.scale, space.scale)
        return centres, own + 1e-9 * self.covariance  # it may vanish at some states

    def log_likelihood(self, response: Any, observations: Array) -> Array:
        atoms = len(response if self.covariance is None else response[0])
        logs, space = np.zeros((len(observations), atoms)), self.observation_space
        for rows in equal_rows(np.isfinite(observations)):
            if not (seen := np.isfinite(observations[rows[0]])).any():
                continue
            if self.covariance is None:
                results = [self.function(response, reading) for reading in space.restore(observations[rows])]
                logs[rows] = [checked(result, (atoms,), "likelihood") for result in results]
                logs[rows] += np.log(space.scale[seen]).sum()
            else:
                roots = np.linalg.cholesky(response[1][:, seen][..., seen])
                gaps = space.difference(observations[rows, None], response[0])[..., seen]
                whiteners = np.linalg.inv(roots)
                white = gaps @ whiteners[0].T if len(roots) == 1 else np.einsum("nde,rne->rnd", whiteners, gaps)
                logs[rows] = -0.5 * (white**2).sum(2) - np.log(roots.diagonal(0, 1, 2) * np.sqrt(2 * np.pi)).sum(1)
        return logs.clip(-1e6).astype(np.float32)

    def residuals(self, points: Array, observations: Array) -> Array:
        if self.covariance is None:
            return np.full(observations.T.shape, np.nan)
        centres, spreads = self.moments(points)
        return np.asarray(self.observation_space.difference(observations, centres.T).T / spreads)

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        if self.covariance is None:
            raise InputError("a Likelihood cannot draw observations; give the sensor as a Simulator to forecast them")
        centres, covariances = self.respond(points)
        return np.asarray(centres.T + _scattered_by(covariances, centres.T.shape, rng))

    def misses(self, response: Any, observations: Array) -> tuple[Array, Array]:
        if self.covariance is None:
            return np.full((*observations.shape, len(response)), np.nan), np.ones((observations.shape[1], 1))
        misses = self.observation_space.difference(observations[:, None], response[0]).mT
        return misses, response[1].diagonal(0, 1, 2).T

    def readings(self, observations: Array) -> Array:
        return observations[:, self.channels]

    def moments(self, points: Array) -> tuple[Array, Array]:
        """Centres, and spreads over those of the mean covariance, whose correlations Gaussian atoms keep."""
        assert self.covariance is not None
        centres, covariances = self.respond(points)
        spreads = np.sqrt(covariances.diagonal(0, 1, 2) / self.covariance.diagonal()) * np.ones(centres.shape)
        return np.ascontiguousarray(centres.T), np.ascontiguousarray(spreads.T)

    def without(self, fold: int) -> "GivenSensor":
        return self
