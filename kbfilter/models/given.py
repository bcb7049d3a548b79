"""Motion and sensors that the user supplies, and their adapters to standard units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kbfilter.core.arrays import Array, scattered
from kbfilter.core.errors import InputError
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import Space
from kbfilter.regression.ridge import equal_rows

GUESSES = 16


@dataclass(frozen=True)
class Simulator:
    """Draws outcomes, and needs no likelihood. `states` is (n, d), in the user's units.

    As a transition: `function(states, control, rng)` gives the next states (n, d).
    As a sensor: `function(states, rng)` gives observations (n, channels).
    `controls` says how many controls a transition takes, where the training data has none.
    """

    function: Callable[..., ArrayLike]
    controls: int = 0

    def draw(self, arguments: tuple[Array, ...], rng: np.random.Generator, shape: tuple[int, int], role: str) -> Array:
        return checked(self.function(*arguments, rng), shape, role)


@dataclass(frozen=True)
class GaussianModel:
    """A known function plus Gaussian noise of `covariance`: a number, one variance each, or a matrix.

    As a transition: `function(states, control)`. As a sensor: `function(states)`.
    """

    function: Callable[..., ArrayLike]
    covariance: ArrayLike
    controls: int = 0

    def draw(self, arguments: tuple[Array, ...], rng: np.random.Generator, shape: tuple[int, int], role: str) -> Array:
        centres = checked(self.function(*arguments), shape, role)
        root = root_of(self.matrix(centres.shape[1], role))
        return np.asarray(centres + rng.standard_normal(centres.shape) @ root.T)

    def matrix(self, size: int, role: str) -> Array:
        given = np.asarray(self.covariance, float)
        if given.shape not in ((), (size,), (size, size)):
            raise InputError(
                f"the {role}'s covariance must be a number, {size} numbers or {size} by {size}, not {given.shape}"
            )
        matrix = given if given.ndim == 2 else np.eye(size) * given
        spreads = np.sqrt(abs(matrix.diagonal())) + 1e-300
        unit = matrix / spreads / spreads[:, None]
        if not (np.isfinite(unit).all() and np.allclose(unit, unit.T) and np.linalg.eigvalsh(unit)[0] > -1e-9):
            raise InputError(f"the {role}'s covariance must be symmetric and positive semi-definite")
        if role == "sensor" and np.linalg.eigvalsh(unit)[0] < 1e-12:
            raise InputError("the sensor's covariance is singular, so its readings have no density; add a little noise")
        return matrix


def root_of(covariance: Array) -> Array:
    """R with R Rᵀ = `covariance`, which may be singular."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes * np.sqrt(variances.clip(0)))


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


def standard_covariance(model: GaussianModel, space: Space, role: str) -> Array:
    return np.asarray(model.matrix(space.size, role) / np.outer(space.scale, space.scale))


@stored("given-motion")
@dataclass(frozen=True)
class GivenMotion:
    function: Callable[..., ArrayLike]
    covariance: Array | None  # None for a simulator
    space: Space
    control_space: Space
    usual_controls: Array  # (example, control)
    step_spread: Array
    memory = ()
    is_timed = False

    @classmethod
    def adapt(
        cls, model: Simulator | GaussianModel, space: Space, control_space: Space, states: Array, controls: Array
    ) -> "GivenMotion":
        covariance = standard_covariance(model, space, "transition") if isinstance(model, GaussianModel) else None
        complete = controls[np.isfinite(controls).all(1)]
        usual = complete[scattered(len(complete), 256)]
        trial = cls(model.function, covariance, space, control_space, usual, np.zeros(0))
        control = usual[0] if len(usual) else np.zeros(control_space.size)
        first, second = (trial.move(states[:512].T, control, 1.0, key)[0] for key in (0, 1))
        spread = np.median(abs(space.difference(first.T, second.T)), axis=0) + 1e-3
        return cls(model.function, covariance, space, control_space, usual, spread)

    def centres(self, points: Array, control: Array, rng: np.random.Generator) -> Array:
        """The function's result (coordinate, atom). Where a control is unknown, atoms get different guesses."""
        if np.isnan(control).any():
            guesses, results = self._guesses(control, rng), np.empty(points.shape)
            for k, guess in enumerate(guesses[: points.shape[1]]):
                results[:, k::GUESSES] = self.centres(points[:, k::GUESSES], guess, rng)
            return results
        states = self.space.restore(points.T)
        arguments = (states, self.control_space.restore(control), rng)[: 3 if self.covariance is None else 2]
        return self.space.standardise(checked(self.function(*arguments), states.shape, "transition")).T

    def move(self, points: Array, control: Array, elapsed: float, key: int) -> tuple[Array, Array]:
        rng = np.random.default_rng(key)
        moved = self.centres(points, control, rng)
        if self.covariance is not None:
            moved = moved + root_of(self.covariance) @ rng.standard_normal(points.shape)
        return moved, np.ones(1, np.float32)

    def __call__(self, points: Array, control: Array, elapsed: float) -> tuple[Array, Array]:
        """The velocity's centre, and a spread of 1 unless an unknown control widens it."""
        rng = np.random.default_rng(0)
        guesses = self._guesses(control, rng) if np.isnan(control).any() else [control]
        moves = np.array([self.space.difference(self.centres(points, guess, rng).T, points.T).T for guess in guesses])
        assert self.covariance is not None
        spreads = np.sqrt(1 + moves.var(0) / (self.covariance.diagonal()[:, None] + 1e-12))
        return np.ascontiguousarray(moves.mean(0)), np.ascontiguousarray(spreads)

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
    covariance: Array | None  # None for a likelihood
    space: Space
    observation_space: Space

    @property
    def channels(self) -> Array:
        return np.arange(self.observation_space.size)

    @property
    def is_curved(self) -> bool:
        return False

    def respond(self, points: Array) -> Any:
        states = self.space.restore(points[: self.space.size].T)
        if self.covariance is None:
            return states
        shape = (len(states), self.observation_space.size)
        return self.observation_space.standardise(checked(self.function(states), shape, "sensor"))

    def log_likelihood(self, response: Any, observations: Array) -> Array:
        logs, space = np.zeros((len(observations), len(response))), self.observation_space
        for rows in equal_rows(np.isfinite(observations)):
            if not (seen := np.isfinite(observations[rows[0]])).any():
                continue
            if self.covariance is None:
                results = [self.function(response, reading) for reading in space.restore(observations[rows])]
                logs[rows] = [checked(result, (len(response),), "likelihood") for result in results]
                logs[rows] += np.log(space.scale[seen]).sum()
            else:
                root = np.linalg.cholesky(self.covariance[np.ix_(seen, seen)])
                white = space.difference(observations[rows, None], response)[..., seen] @ np.linalg.inv(root).T
                logs[rows] = -0.5 * (white**2).sum(2) - np.log(root.diagonal() * np.sqrt(2 * np.pi)).sum()
        return logs.clip(-1e6).astype(np.float32)

    def residuals(self, points: Array, observations: Array) -> Array:
        if self.covariance is None:
            return np.full(observations.T.shape, np.nan)
        return self.observation_space.difference(observations, self.respond(points)).T

    def sample(self, points: Array, rng: np.random.Generator) -> Array:
        if self.covariance is None:
            raise InputError("a Likelihood cannot draw observations; give the sensor as a Simulator to forecast them")
        centres = self.respond(points).T
        return np.asarray(centres + root_of(self.covariance) @ rng.standard_normal(centres.shape))

    def misses(self, response: Any, observations: Array) -> tuple[Array, Array]:
        if self.covariance is None:
            return np.full((*observations.shape, len(response)), np.nan), np.ones((observations.shape[1], 1))
        misses = self.observation_space.difference(observations[:, None], response).mT
        return misses, self.covariance.diagonal()[:, None]

    def readings(self, observations: Array) -> Array:
        return observations[:, self.channels]

    def moments(self, points: Array) -> tuple[Array, Array]:
        centres = np.ascontiguousarray(self.respond(points).T)
        return centres, np.ones(centres.shape)

    def without(self, fold: int) -> "GivenSensor":
        return self
