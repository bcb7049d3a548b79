"""Line two posteriors up by their labels, or say why they cannot be compared."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.data.columns import Columns, some_of
from kbfilter.data.frame import Frame
from kbfilter.embeddings.belief import USUAL_KERNEL
from kbfilter.embeddings.kernels import CHECKED_POINTS, Kernel, RadialKernel, require_kernel
from kbfilter.embeddings.space import TURN, Space
from kbfilter.embeddings.units import in_user_units
from kbfilter.recovery.density import Density


def state_order(ours: Columns, theirs: Columns) -> Array:
    """Where each of our states is among theirs."""
    if set(ours.names) != set(theirs.names):
        raise InputError(
            f"the posteriors must have the same states, but one has {some_of(ours.names)} and the other "
            f"{some_of(theirs.names)}; `marginal` selects some"
        )
    order = [theirs.names.index(name) for name in ours.names]
    for j, k in enumerate(order):
        if ours.units[j] and theirs.units[k] not in ("", ours.units[j]):
            raise InputError(
                f"{ours.names[j]} is in {ours.units[j]} in one posterior, and {theirs.units[k]} in the other"
            )
        # A text class is its place in sorted order, so other classes would change what its number means.
        if _text_classes(ours, j) != _text_classes(theirs, k):
            raise InputError(f"{ours.names[j]} must have the same classes in both posteriors")
    return np.array(order)


def step_order(ours: Frame, theirs: Frame) -> Array:
    """Where each of our flat steps is among theirs."""
    if tuple(ours.axes) != tuple(theirs.axes):
        raise InputError("only one of the posteriors has tracks; select one with `sel(track=...)`")
    positions = [_label_order(ours.axes[dim], theirs.axes[dim], dim) for dim in ours.axes]
    return np.ravel(np.ravel_multi_index(np.ix_(*positions), theirs.shape))


def shared_space(ours: Space, theirs: Space, names: Sequence[str]) -> Space:
    """Units that do not depend on which of the two comes first. The coordinates are already in the same order."""
    is_same_period = np.isclose(ours.scale, theirs.scale, rtol=1e-6, atol=0)
    clashes = (ours.angles != theirs.angles) | (ours.angles & ~is_same_period)
    if clashes.any():
        raise InputError(
            f"{names[clashes.argmax()]} must be an angle of the same period in both posteriors, or in neither"
        )
    unbounded = np.full(ours.size, np.inf)
    centre = np.minimum(ours.centre, theirs.centre)  # an angle lies around zero if it does so in either
    return Space(centre, (ours.scale + theirs.scale) / 2, ours.angles, -unbounded, unbounded)


def kernel_on(space: Space, kernel: Kernel | None, density: Density) -> Kernel:
    """The user's `kernel` with the angles' periods, or the default. It is tried on points of the `density`."""
    if kernel is None:
        return in_user_units(USUAL_KERNEL, space)
    if len(density):
        require_kernel(kernel, density.space.restore_within(density[:1].quadrature(CHECKED_POINTS)[0]))
    if not (isinstance(kernel, RadialKernel) and space.has_angles):
        return kernel
    given = np.asarray(kernel.period, float)
    periods = np.where(space.angles, TURN * space.scale, given)
    if (np.isfinite(given) & ~np.isclose(given, periods, rtol=1e-6, atol=0)).any():
        raise InputError(f"the kernel's period is {kernel.period}, but the states call for {periods}; leave it out")
    return replace(kernel, period=periods)


def _text_classes(columns: Columns, column: int) -> tuple[Any, ...]:
    return columns.classes[column] if columns.is_text(column) else ()


def _label_order(ours: "pd.Index[Any]", theirs: "pd.Index[Any]", dim: str) -> Array:
    ours = _as_stored(ours)
    theirs = _as_stored(theirs)
    if ours.equals(theirs):
        return np.arange(len(ours))
    if not (ours.is_unique and theirs.is_unique):
        raise InputError(f"the posteriors' {dim} labels differ and some repeat, so they cannot be matched")
    order = theirs.get_indexer(ours)
    strays = [*ours[order < 0], *theirs[ours.get_indexer(theirs) < 0]]
    if strays:
        raise InputError(
            f"the posteriors must have the same {dim} labels, but only one has {strays[0]}; "
            "choose the shared ones with `sel`"
        )
    return order


def _as_stored(labels: "pd.Index[Any]") -> "pd.Index[Any]":
    """A file holds each period as its start."""
    return labels.to_timestamp() if isinstance(labels, pd.PeriodIndex) else labels
