"""The maximum mean discrepancy (MMD): the distance between two densities' kernel mean embeddings.

    MMD²(p, q) = ⟨p, p⟩ + ⟨q, q⟩ − 2 ⟨p, q⟩, where ⟨p, q⟩ = E k(X, Y) for independent X ~ p and Y ~ q

(Gretton, Borgwardt, Rasch, Schölkopf and Smola 2012). Each density has standard units of its own, so they meet in the
user's.
"""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.embedding import Embedding
from kbfilter.embeddings.kernels import GaussianKernel, Kernel
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.recovery.density import Density
from kbfilter.recovery.moments import POINTS


def mmd(first: Density, second: Density, kernel: Kernel, shared: Space) -> Array:
    """(step,) under a `kernel` in the user's units. It sees each angle in the turn that `shared` reports."""
    if not len(first):
        return np.zeros(0)
    if type(kernel) is GaussianKernel and kernel.period is None and first.space.is_flat and second.space.is_flat:
        pairs = max(first.mixture.components, second.mixture.components) ** 2
        return first.each(lambda part, steps: _exact(part, second[steps], kernel), 4 * pairs * shared.size**2)
    return first.each(lambda part, steps: _by_quadrature(part, second[steps], kernel, shared), POINTS * shared.size)


def _exact(first: Density, second: Density, kernel: GaussianKernel) -> Array:
    p = _in_user_units(first)
    q = _in_user_units(second)
    squared = _inner_product(p, p, kernel) + _inner_product(q, q, kernel) - 2 * _inner_product(p, q, kernel)
    return np.asarray(np.sqrt(squared.clip(0)))


def _inner_product(p: Mixture, q: Mixture, kernel: GaussianKernel) -> Array:
    """⟨p, q⟩ = Σ_ij v_i w_j E k(a_i, b_j + N(0, A_i + B_j)) for p = Σ v_i N(a_i, A_i) and q = Σ w_j N(b_j, B_j).

    Each term is a Gaussian integral (Nishiyama et al. 2020). Cost: O(components² · d³) a step.
    """
    heights, whiteners = kernel.convolved(p.covariances[:, :, None] + q.covariances[:, None])
    whitened = np.einsum("tijde,tije->tijd", whiteners, p.means[:, :, None] - q.means[:, None])
    terms = heights * kernel.profile(np.vecdot(whitened, whitened))
    return np.asarray(np.einsum("ti,tij,tj->t", p.weights, terms, q.weights))


def _in_user_units(density: Density) -> Mixture:
    space = density.space
    mixture = density.mixture.trimmed()
    covariances = mixture.covariances * np.outer(space.scale, space.scale)
    return Mixture(mixture.weights, space.restore(mixture.means), covariances)


def _by_quadrature(first: Density, second: Density, kernel: Kernel, shared: Space) -> Array:
    """The MMD between quasi-random points of each. Both use one sequence, so equal densities give exactly 0.

    Cost: O(points² · d) a step.
    """
    pairs = zip(_points(first, shared), _points(second, shared), strict=True)
    return np.array([Embedding(p, kernel=kernel).mmd(Embedding(q, kernel=kernel)) for p, q in pairs])


def _points(density: Density, shared: Space) -> Array:
    """(step, point, coordinate) in the user's units."""
    points = density.space.restore_within(density.quadrature(POINTS))
    turned = shared.restore(shared.wrapped(shared.standardise(points)))
    return np.where(shared.angles, turned, points)
