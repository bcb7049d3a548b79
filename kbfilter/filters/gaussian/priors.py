"""First beliefs as Gaussian atoms: the training states, a user's prior, and places beyond the training states."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.mixture import Mixture, blend
from kbfilter.embeddings.pooling import Resolution, pool_atoms
from kbfilter.embeddings.space import lift, wrap_where

CLUSTERS = 32
VISITS_EACH = 16
WIDE_SHARE = 0.3
FAR = 1e6  # a variance
HEADINGS = 8


def training_prior(states: Array, angles: Array) -> Mixture:
    """Clusters of the `states` (row, coordinate) in time order, and wide atoms for the places around them."""
    # Rows that hardly differ are one visit, and clusters of a few visits would only memorise them.
    visits = np.linalg.norm(wrap_where(angles, np.diff(states, axis=0)), axis=1).clip(max=1).sum()
    count = min(CLUSTERS, 1 + int(visits / VISITS_EACH))
    states = states[scattered(len(states), 4000)]
    clusters, wide = _clusters(states, angles, lift(states.T, angles).T, count), _by_heading(states, angles)
    stretch = np.where(angles, 1, 1.5)
    wide = Mixture(wide.weights, wide.means, wide.covariances * np.outer(stretch, stretch))
    return blend([clusters, wide], np.array([[1 - WIDE_SHARE, WIDE_SHARE]]))


def far_prior(states: Array, angles: Array, is_free: Array) -> Mixture:
    """Atoms that could be anywhere at all in the coordinates that are marked free."""
    wide = _by_heading(states[scattered(len(states), 4000)], angles)
    return Mixture(wide.weights, wide.means, wide.covariances + np.diag(FAR * is_free))


def users_prior(prior: Belief, usual: Mixture, angles: Array) -> Mixture:
    """It says nothing about the memory, which is as in the `usual` prior."""
    size, angles = len(prior.points), angles[: len(prior.points)]
    if prior.covariances is None:
        middle = np.angle(np.exp(1j * prior.points) @ prior.weights)[:, None] * angles[:, None]
        points = middle + wrap_where(angles[:, None], prior.points - middle)
        resolution = Resolution(np.full(size, 1e-6), points.std(1) + 1e-6, 1.0, points.shape[1])
        given = pool_atoms(points[None], prior.weights[None].astype(float), resolution, HEADINGS)
    else:
        given = Mixture(prior.weights[None], prior.points.T[None], prior.covariances[None])
    means = np.repeat(usual.mean()[:, None], given.components, 1)
    covariances = np.repeat(usual.covariance()[:, None], given.components, 1)
    covariances[..., :size, :] = covariances[..., :size] = 0
    means[..., :size], covariances[..., :size, :size] = given.means, given.covariances
    return Mixture(given.weights, means, covariances)


def _by_heading(states: Array, angles: Array) -> Mixture:
    """One atom, or where there are angles a few, as no atom can be linearised round a whole circle."""
    turns = lift(states.T[angles], angles[angles]).T
    return _clusters(states, angles, turns, min(HEADINGS * angles.sum(), CLUSTERS, len(states) // 4))


def _clusters(states: Array, angles: Array, places: Array, count: int) -> Mixture:
    labels = np.zeros(len(states), int)
    if (count := min(count, len(np.unique(places, axis=0)))) > 1:
        with warnings.catch_warnings(action="ignore"):  # of empty clusters
            labels = kmeans2(places, count, minit="++", rng=0)[1]
    groups = [states[labels == label] for label in np.unique(labels)]
    means = np.array([np.where(angles, np.angle(np.exp(1j * group).mean(0)), group.mean(0)) for group in groups])
    gaps = [wrap_where(angles, group - mean) for group, mean in zip(groups, means, strict=True)]
    scatters, counts = np.array([gap.T @ gap for gap in gaps]), np.array([len(group) for group in groups])
    # A cluster of few rows takes its shape from the others.
    pooled = len(angles) * (scatters.sum(0) / len(states) + 1e-8 * np.eye(len(angles)))
    covariances = (scatters + pooled) / (counts + len(angles))[:, None, None]
    return Mixture(counts[None] / len(states), means[None], covariances[None])
