"""Conditional embeddings, the kernel sum rule and kernel Bayes' rule, in low rank.

A ridge ε on a Gram matrix of n points always enters as G + nεI. With G ≈ FFᵀ of rank r, everything here
costs O(n r²), and at full rank it equals the dense formula.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from kbfilter.core.arrays import Array, solve_positive
from kbfilter.core.errors import InputError
from kbfilter.embeddings.embedding import Embedding, values_at
from kbfilter.embeddings.features import LowRankFeatures
from kbfilter.embeddings.kernels import Kernel, as_points, require_kernel


def ridge_smoother(features: Array, ridge: float) -> Array:
    """The matrix (n, r) that takes a point's features to (G + `ridge` I)⁻¹ g(point)."""
    return np.asarray(features @ np.linalg.inv(features.T @ features + ridge * np.eye(features.shape[1])))


def bayes_weights(prior: Array, features: Array, observed: Array, ridge: float, clipped: bool) -> Array:
    """Posterior weights (n,) from `prior` weights (n,) on examples whose observations have `features`.

    `observed` (r,) holds the features of what was seen; (r, m) gives weights (n, m) for m of them.
    With L = diag(prior) and C = FᵀLF:
    Fukumizu, Song and Gretton (2013) give L F (C² + δI)⁻¹ C f, with δ = ridge²;
    Xu et al. (2022) clip L at 0 and give L F (C + ridge · I)⁻¹ f.
    """
    prior = (np.maximum(prior, 0) if clipped else prior).astype(features.dtype, copy=False)
    matrix = _weighted_gram(features, prior)
    if not clipped:
        matrix -= _weighted_gram(features, -prior)
        matrix, observed, ridge = matrix @ matrix, matrix @ observed, ridge**2
    matrix.flat[:: len(matrix) + 1] += ridge
    return np.asarray((prior * features.dot(solve_positive(matrix, observed).astype(features.dtype)).T).T)


def _weighted_gram(features: Array, weights: Array) -> Array:
    """FᵀWF over the positive weights alone. As a symmetric product, it costs half as much."""
    used = (weights > 0).nonzero()[0]
    rooted = features.take(used, 0)
    rooted *= np.sqrt(weights.take(used))[:, None]
    return np.asarray(rooted.T @ rooted, float)


class ConditionalEmbedding:
    """The embedding of p(output | input), learned from pairs (Song et al. 2009)."""

    def __init__(
        self,
        inputs: ArrayLike,
        outputs: ArrayLike,
        kernel: Kernel,
        output_kernel: Kernel | None = None,
        ridge: float = 1e-3,
        rank: int = 300,
    ) -> None:
        given, self.outputs = _pairs(inputs, outputs, ridge)
        if output_kernel is not None:
            require_kernel(output_kernel, self.outputs, "output_kernel", definite=False)
        self.output_kernel = output_kernel
        self._features = LowRankFeatures.fit(given, kernel, rank)
        self._smoother = ridge_smoother(self._features(given), len(given) * ridge)

    def __call__(self, inputs: ArrayLike) -> Embedding | list[Embedding]:
        """The embedding with weights (G + nεI)⁻¹ g(input), for one input (d,); a list of them for many (m, d)."""
        points, is_single = self._read(inputs)
        weights = self._features(points) @ self._smoother.T
        embeddings = [Embedding(self.outputs, row, self.output_kernel) for row in weights]
        return embeddings[0] if is_single else embeddings

    def expect(self, function: Callable[[Array], ArrayLike], inputs: ArrayLike) -> Array:
        """E[function(output) | input] for each of `inputs`, with no matrix of weights: (m, ...), or (...) for one."""
        points, is_single = self._read(inputs)
        values = np.tensordot(
            self._features(points), np.tensordot(self._smoother.T, values_at(function, self.outputs), 1), 1
        )
        return np.asarray(values[0] if is_single else values)

    def mean(self, inputs: ArrayLike) -> Array:
        """E[output | input] for each of `inputs`, which is kernel ridge regression."""
        return self.expect(lambda outputs: outputs, inputs)

    def weights(self, inputs: Embedding) -> Array:
        return np.asarray(self._smoother @ (inputs.weights @ self._features(inputs.points)))

    def _read(self, inputs: ArrayLike) -> tuple[Array, bool]:
        """As points (m, d), and whether it was one bare input."""
        size, given = self._features.landmarks.shape[1], np.asarray(inputs, float)
        is_single = given.ndim < 2 and given.size == size
        points = given.reshape(1, size) if is_single else as_points(given, "inputs")
        if points.shape[1] != size or not np.isfinite(points).all():
            raise InputError(f"expected one finite input ({size},) or many (m, {size}), got shape {given.shape}")
        return points, is_single


def sum_rule(conditional: ConditionalEmbedding, prior: Embedding) -> Embedding:
    """The embedding of ∫ p(output | input) prior(input) d input."""
    return Embedding(conditional.outputs, conditional.weights(prior), conditional.output_kernel)


class KernelBayesRule:
    """The embedding of p(state | observation) under any prior, learned from pairs drawn under another."""

    def __init__(
        self,
        states: ArrayLike,
        observations: ArrayLike,
        state_kernel: Kernel,
        observation_kernel: Kernel,
        state_ridge: float = 1e-3,
        observation_ridge: float = 1e-2,
        importance_weighted: bool = False,
        rank: int = 300,
    ) -> None:
        states, observations = _pairs(states, observations, observation_ridge)
        self.ridge, self.importance_weighted = observation_ridge, importance_weighted
        self._onto_states = ConditionalEmbedding(states, states, state_kernel, state_kernel, state_ridge, rank)
        self._features = LowRankFeatures.fit(observations, observation_kernel, rank)
        self._examples = self._features(observations)

    def __call__(self, prior: Embedding, observation: ArrayLike) -> Embedding:
        """The posterior. As published, its weights are not normalised."""
        expressed = sum_rule(self._onto_states, prior)
        observed = self._features(np.reshape(observation, (1, -1)))[0]
        weights = bayes_weights(expressed.weights, self._examples, observed, self.ridge, self.importance_weighted)
        return Embedding(expressed.points, weights, expressed.kernel)


def _pairs(first: ArrayLike, second: ArrayLike, ridge: float) -> tuple[Array, Array]:
    a, b = as_points(first), as_points(second)
    if len(a) != len(b) or not len(a):
        raise InputError(f"expected one or more pairs, got {len(a)} and {len(b)} rows")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise InputError("the examples must be finite")
    if not ridge > 0:
        raise InputError(f"a ridge must be positive, not {ridge}")
    return a, b
