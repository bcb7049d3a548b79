"""Every form that a prior may take, as a belief in standard units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.arrays import Array, systematic_indices
from kbfilter.core.errors import InputError
from kbfilter.data.arguments import as_points
from kbfilter.data.fitted import Fitted
from kbfilter.data.sequences import Run, read_row
from kbfilter.embeddings.belief import PRIOR_POINTS, Belief
from kbfilter.embeddings.embedding import Embedding
from kbfilter.embeddings.mixture import sobol
from kbfilter.filters.known import EXACT, given_only
from kbfilter.posterior.eager import Posterior
from kbfilter.posterior.recover import recover


def as_belief(prior: Any, fitted: Fitted) -> Belief:
    """A normal distribution or a point is one Gaussian atom, and anything else is samples."""
    states = fitted.schema.states
    if isinstance(prior, Embedding):
        prior = recover(prior, states=states.columns.names)
    if isinstance(prior, Posterior):
        prior = prior.isel(time=[-1]).sample(PRIOR_POINTS, rng=fitted.seed).isel(time=0, drop=True)
    elif (moments := _normal_moments(prior)) is not None:
        return _gaussian(*moments, fitted)
    elif _is_law(prior) and (shape := np.shape(prior.median())):  # one parameter for each state
        if shape != (len(states.columns),):
            raise InputError(f"the prior must be a distribution of {len(states.columns)} states, not of shape {shape}")
        prior = _spread(prior, sobol(PRIOR_POINTS, len(states.columns)))
    elif hasattr(prior, "rvs"):
        prior = np.reshape(prior.rvs(size=PRIOR_POINTS, random_state=fitted.seed % 2**32), (PRIOR_POINTS, -1))
    elif hasattr(prior, "icdf"):
        prior = _spread(prior, sobol(PRIOR_POINTS, len(states.columns)))
    elif isinstance(prior, Mapping) and not isinstance(prior, xr.Dataset) and any(map(_is_law, prior.values())):
        return _independent(prior, fitted)
    if _is_row(prior, len(states.columns)):
        return given_only(_point(prior, fitted), fitted.ensemble.region.states, states.space)
    points = states.space.standardise(as_points(prior, states.columns))
    if not len(points) or np.isnan(points).any():
        raise InputError("the prior needs one or more samples with no missing values")
    return Belief.even(states.space.fold(points).T)


def _is_law(value: Any) -> bool:
    return hasattr(value, "ppf") or hasattr(value, "icdf")


def _spread(law: Any, uniforms: Array) -> Array:
    return np.asarray((law.ppf if hasattr(law, "ppf") else law.icdf)(uniforms), float)


def _is_row(prior: Any, size: int) -> bool:
    """With one state, a flat array of several numbers is samples."""
    if isinstance(prior, xr.Dataset):
        return all(length == 1 for length in prior.sizes.values())
    if isinstance(prior, Mapping) or (isinstance(prior, pd.Series) and prior.index.dtype.kind not in "iufMm"):
        return True
    return np.size(prior) == 1 or (np.ndim(prior) == 1 and size > 1) or np.shape(prior)[:-1] == (1,)


def _point(row: Any, fitted: Fitted) -> Array:
    states = fitted.schema.states
    point = states.read_some(Run({"prior": read_row(row, "prior", len(states.columns))}, None), "prior")
    if np.isnan(point).all():
        raise InputError("the prior needs one or more samples with no missing values, or some state's value")
    return np.asarray(states.space.fold(point)[0])


def _normal_moments(prior: Any) -> tuple[Array, Array] | None:
    if hasattr(prior, "cov_object"):
        return np.atleast_1d(prior.mean), np.atleast_2d(prior.cov)
    if getattr(getattr(prior, "dist", None), "name", None) == "norm":
        return np.atleast_1d(prior.mean()), np.diag(np.atleast_1d(prior.var()))
    return None


def _gaussian(mean: Array, covariance: Array, fitted: Fitted) -> Belief:
    space = fitted.schema.states.space
    if mean.shape != (space.size,) or not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise InputError(f"the prior must be a valid distribution of {space.size} states, and it has {mean.size}")
    standard = covariance / np.outer(space.scale, space.scale) + EXACT * np.eye(space.size)
    belief = Belief(space.fold(space.standardise(mean)[None]).T, np.ones(1), covariances=standard[None])
    reach = 3 * np.sqrt(standard.diagonal())
    room = np.where(space.angles, np.pi, np.minimum(belief.points[:, 0] - space.low, space.high - belief.points[:, 0]))
    return belief if (reach <= room).all() else Belief.even(space.fold(belief.as_points().points.T).T)


def _independent(prior: Mapping[Any, Any], fitted: Fitted) -> Belief:
    """From a number or a distribution for each of some states. The others are as in training, near those medians."""
    states = fitted.schema.states
    if several := [name for name, law in prior.items() if _is_law(law) and np.size(law.median()) > 1]:
        raise InputError(f"the prior of {several[0]!r} must be a distribution of one number")
    centre = {name: np.asarray(law.median()).item() if _is_law(law) else law for name, law in prior.items()}
    usual = given_only(_point(centre, fitted), fitted.ensemble.region.states, states.space)
    points = usual.points.T[systematic_indices(usual.weights, PRIOR_POINTS)].astype(float)
    for (name, law), uniforms in zip(prior.items(), sobol(PRIOR_POINTS, len(prior)).T, strict=True):
        if _is_law(law):
            j = states.columns.position(name, "prior")
            points[:, j] = (_spread(law, uniforms) - states.space.centre[j]) / states.space.scale[j]
    return Belief.even(states.space.fold(points).T)
