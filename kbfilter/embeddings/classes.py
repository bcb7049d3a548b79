"""Densities of states that have discrete coordinates.

Filters see a class as a number, and may put their components anywhere. Here, and only here, each component's mass
is dealt to the nearest classes. It then sits on a spike, so that every tool for Gaussian mixtures still serves.
"""

import numpy as np
from scipy.special import ndtr

from kbfilter.core.arrays import Array
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space

SPIKE = 1e-5  # its spread, as a share of the least gap between classes
CLUELESS = 1.99  # a component with this variance is wider than the training states, and favours no class
FAINT = 1e-12


def spikes(space: Space) -> Array:
    """The spread (coordinate,) of a spike; 0 where the coordinate is continuous."""
    spreads = [SPIKE * np.diff(own).min(initial=1) * bool(len(own)) for own in space.classes]
    return np.array(spreads) if spreads else np.zeros(space.size)


def log_spike_height(space: Space) -> float:
    """What a log density on spikes exceeds the log of mass times density by."""
    return float(-np.log(np.sqrt(2 * np.pi) * spikes(space)[space.is_discrete]).sum()) if space.classes else 0.0


def nearest_class(classes: Array, values: Array) -> Array:
    """Positions among the sorted `classes`."""
    return np.asarray(((classes[1:] + classes[:-1]) / 2).searchsorted(values))


def on_classes(mixture: Mixture, space: Space) -> Mixture:
    """Split each component at the midpoints between classes. Cost: O(components · classes · d²) a step."""
    for j in np.flatnonzero(space.is_discrete).tolist():
        mixture = _split(mixture, j, space.classes[j], spikes(space)[j])
    return mixture


def class_masses(mixture: Mixture, coordinate: int, classes: Array) -> Array:
    """(step, class) of a mixture that is already on its classes."""
    owners = nearest_class(classes, mixture.means[..., coordinate])
    masses = np.einsum("tk,tkc->tc", mixture.weights, owners[..., None] == np.arange(len(classes)))
    return np.asarray(masses / masses.sum(1, keepdims=True))


def _split(mixture: Mixture, j: int, classes: Array, spike: float) -> Mixture:
    """The other coordinates follow the mean and variance of the truncated Gaussian that a class gets."""
    spreads = mixture.spreads[..., j, None]
    cuts = np.r_[-np.inf, (classes[1:] + classes[:-1]) / 2, np.inf]
    edges = ((cuts - mixture.means[..., j, None]) / spreads).clip(-40, 40)
    masses, heights = np.diff(ndtr(edges)), np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
    is_informed = spreads**2 < CLUELESS
    reciprocals = is_informed * (masses > FAINT) / masses.clip(FAINT)
    shifts = -np.diff(heights) * reciprocals
    losses = (np.diff(edges * heights) * reciprocals + shifts**2).clip(0, 1 - 1e-6)
    weights = mixture.weights[..., None] * np.where(is_informed, masses * (masses > FAINT), 1 / len(classes))
    slopes = (mixture.covariances[..., j] / spreads)[:, :, None]
    if mixture.size == 1:  # one spike for each class is enough
        weights, shifts, losses, slopes = weights.sum(1, keepdims=True), shifts[:, :1], losses[:, :1], slopes[:, :1]
    some = slice(weights.shape[1])
    means = mixture.means[:, some, None] + slopes * shifts[..., None]
    covariances = mixture.covariances[:, some, None] - (slopes * losses[..., None])[..., None] * slopes[..., None, :]
    covariances[..., j, :] = covariances[..., j] = 0
    means[..., j], covariances[..., j, j] = classes, spike**2
    shape = len(mixture), weights.shape[1] * len(classes)
    return Mixture(*(part.reshape(*shape, *part.shape[3:]) for part in (weights, means, covariances))).trimmed()
