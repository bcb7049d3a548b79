"""Recovery for embeddings that were made elsewhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, effective_count, scattered
from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.columns import Columns
from kbfilter.data.frame import Frame
from kbfilter.data.sequences import Table
from kbfilter.data.training import Bounds, Periods, declared_space
from kbfilter.embeddings.embedding import Embedding
from kbfilter.embeddings.kernels import RadialKernel
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.embeddings.units import in_standard_units
from kbfilter.posterior.eager import Posterior
from kbfilter.recovery.cloud import Points
from kbfilter.recovery.estimate import Pending
from kbfilter.recovery.series import Series

MOST_POOLED_ATOMS = 20_000


def recover(
    embeddings: Embedding | Sequence[Embedding],
    *,
    time: Any = None,
    states: Sequence[str] | None = None,
    periodic: Periods = None,
    bounds: Bounds = None,
) -> Posterior:
    """One valid distribution per embedding, whatever the signs and the sum of its weights."""
    given = [embeddings] if isinstance(embeddings, Embedding) else list(embeddings)
    if not given or not all(isinstance(embedding, Embedding) for embedding in given):
        raise InputError("recover needs one or more Embedding objects")
    sizes = {embedding.points.shape[1] for embedding in given} | (set() if states is None else {len(states)})
    if len(sizes) > 1:
        raise InputError(f"the embeddings and state names must agree on the dimension, but have {sorted(sizes)}")
    size, times = sizes.pop(), pd.RangeIndex(len(given)) if time is None else pd.Index(time)
    require_within("state coordinates", size)
    if len(times) != len(given):
        raise InputError(f"expected {len(given)} time labels, got {len(times)}")
    columns = Columns.of(Table(np.zeros((0, size)), None if states is None else tuple(map(str, states))), "states")
    kernel = given[0].kernel
    if periodic is None and isinstance(kernel, RadialKernel) and kernel.period is not None:
        periodic = {
            k: period for k, period in enumerate(np.broadcast_to(np.asarray(kernel.period, float), size)) if period > 0
        }
    space = declared_space(
        np.concatenate([e.points[scattered(len(e.points), 1000)] for e in given]), columns, periodic, bounds
    )
    return Posterior(
        Series([_pending(embedding.normalised(), space) for embedding in given], space), Frame({"time": times}, columns)
    )


def _pending(embedding: Embedding, space: Space) -> Pending:
    points = space.fold(space.standardise(embedding.points))
    # Copies of one point are one atom, and say no more about the width than it does.
    distinct, which = np.unique(points, axis=0, return_inverse=True)
    weights = embedding.weights
    if len(distinct) < len(points):
        points, weights = distinct, np.bincount(which.ravel(), weights)
    spacing = _spacing(points, weights, embedding, space)
    # Cancelling signs leaves noise that the repaired weights no longer show.
    sharpness = float(effective_count(weights) / effective_count(np.maximum(weights, 0))) ** 0.5
    resolution = Resolution(1e-3 * spacing, 0.5 * spacing, sharpness, MOST_POOLED_ATOMS, slight=0)
    return Pending.plain(
        Points(points.T[None], weights[None], resolution, in_standard_units(embedding.kernel, space)), space
    )


def _spacing(points: Array, weights: Array, embedding: Embedding, space: Space) -> Array:
    """The gap between atoms around the heaviest ones. The kernel stands in where a coordinate has no gaps."""
    spread = points.std(0)
    kernel = embedding.kernel
    own = (np.asarray(kernel.bandwidth, float) if isinstance(kernel, RadialKernel) else 1.0) / space.scale
    if len(points) < 2:
        return np.asarray(own)
    scaled = points / np.where(spread > 0, spread, 1)
    heaviest = np.argsort(-weights, kind="stable")[:50]
    gaps = KDTree(scaled).query(scaled[heaviest], [2])[0][:, 0]
    typical = np.exp(np.average(np.log(gaps + 1e-9), weights=weights[heaviest].clip(0) + 1e-300))
    return np.where(spread > 0, typical * spread, 1e-3 * own)
