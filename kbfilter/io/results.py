"""The variables that let a stored result be recovered again, in standard units beside the map to the user's."""

import json
from dataclasses import asdict, replace

import numpy as np
import xarray as xr

from kbfilter.core.tags import CLASSES, TAGS
from kbfilter.data.columns import Columns, some_of
from kbfilter.data.frame import Frame, with_zone
from kbfilter.embeddings.belief import USUAL_KERNEL
from kbfilter.embeddings.kernels import Kernel, RadialKernel
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.io.rounding import rounded_draws, rounded_mixture
from kbfilter.recovery.estimate import Stored

DIAGNOSTICS = (
    "observed_channels", "log_likelihood", "surprise", "outlier", "lost", "outside_training",
    "effective_atoms", "repaired_mass", "suspect_channels", "suspect_channel",
)  # fmt: skip
SPACE = {
    "centre": "state_centre",
    "scale": "state_scale",
    "angles": "state_is_angle",
    "low": "state_low",
    "high": "state_high",
}


def to_variables(stored: Stored, space: Space, frame: Frame) -> xr.Dataset:
    mixture = rounded_mixture(stored.mixture)
    atoms = rounded_draws(stored.atoms) if stored.is_drawn else stored.atoms
    variables = {
        "component_weight": frame.label(mixture.weights, "component"),
        "component_mean": frame.label(mixture.means, "component", "state"),
        "component_cov": frame.label(mixture.covariances, "component", "state", "state_other"),
        "atom_weight": frame.label(stored.atom_weights, "atom"),
        "atom_point": frame.label(atoms, "state", "atom"),
    }
    dataset = xr.Dataset(variables).assign({name: ("state", getattr(space, part)) for part, name in SPACE.items()})
    if isinstance(kernel := stored.kernel, RadialKernel) and type(kernel) in TAGS:  # a file holds no code
        dataset["kernel_bandwidth"] = ("state", np.broadcast_to(np.asarray(kernel.bandwidth, float), space.size))
        dataset.attrs["kernel"] = TAGS[type(kernel)]
    return dataset.assign_attrs(columns=json.dumps(asdict(frame.columns)), atoms_are_draws=int(stored.is_drawn))


def from_variables(dataset: xr.Dataset) -> tuple[Stored, Space, Frame]:
    """By label, as xarray may have reordered or cut the dataset since."""
    described = json.loads(dataset.attrs["columns"])
    described["classes"] = tuple(map(tuple, described.get("classes", ())))
    columns = Columns(**(described | {name: tuple(described[name]) for name in ("names", "units", "sentinels")}))
    dataset = dataset if "time" in dataset.dims else _with_time(dataset)
    names = list(map(str, dataset.get_index("state")))
    if len(set(names)) < len(names) or not set(names) <= set(columns.names) & set(dataset.get_index("state_other")):
        raise ValueError(f"its state and state_other no longer match {some_of(columns.names)}")
    columns = columns.select(np.array([columns.names.index(name) for name in names]))
    dataset = with_zone(dataset.sel(state_other=names))
    steps = dataset["component_weight"].isel(component=0, drop=True).transpose(..., "time")

    def flat(name: str) -> np.ndarray:
        rest = [dim for dim in ("component", "state", "state_other", "atom") if dim in dataset[name].dims]
        values = dataset[name].transpose(*steps.dims, *rest).to_numpy()
        return values.reshape(steps.size, *values.shape[steps.ndim :])

    mixture = Mixture(flat("component_weight"), flat("component_mean"), flat("component_cov")).trimmed()
    space = columns.discretised(Space(**{part: dataset[name].to_numpy() for part, name in SPACE.items()}, classes=()))
    is_valid = (
        np.allclose(mixture.weights.sum(1), 1) and np.isfinite(mixture.means).all() and np.isfinite(mixture.roots).all()
    )
    if not (is_valid and (space.scale > 0).all() and np.isfinite(space.centre + space.scale).all()):
        raise ValueError("its densities are not valid")
    if ((totals := flat("atom_weight").sum(1)) > 0).any() and not np.allclose(totals[totals > 0], 1, atol=0.01):
        raise ValueError("some of its atoms are missing")
    diagnostics = {name: flat(name) for name in DIAGNOSTICS if name in dataset}
    mixture = replace(mixture, weights=mixture.weights / mixture.weights.sum(1, keepdims=True))  # they were rounded
    is_drawn = bool(dataset.attrs.get("atoms_are_draws"))
    return (
        Stored(mixture, flat("atom_point"), flat("atom_weight"), diagnostics, _kernel(dataset), is_drawn),
        space,
        Frame({}, columns).like(steps),
    )


def channel_names(dataset: xr.Dataset) -> list[str] | None:
    """Those of the observations, which `suspect_channel` counts along. Results of formats 1 and 2 have none."""
    if (recorded := json.loads(dataset.attrs.get("channels", "null"))) is None:
        return None
    names = [str(name) for name in recorded]
    if "suspect_channel" in dataset and not np.isin(dataset["suspect_channel"], range(-1, len(names))).all():
        raise ValueError("its suspect_channel is not the position of a channel")
    return names


def _kernel(dataset: xr.Dataset) -> Kernel:
    kind = CLASSES.get(dataset.attrs.get("kernel", ""))
    return kind(dataset["kernel_bandwidth"].to_numpy()) if kind and issubclass(kind, RadialKernel) else USUAL_KERNEL


def _with_time(step: xr.Dataset) -> xr.Dataset:
    """One step that was picked out, as a result of length one."""
    fixed = [name for name in (*SPACE.values(), "kernel_bandwidth") if name in step]
    timed = step.drop_vars(fixed).expand_dims("time").assign_coords(time=step["time"].variable.set_dims("time"))
    return timed.assign(step[fixed].drop_vars("time"))


def padded(dataset: xr.Dataset, component: int = 0, atom: int = 0) -> xr.Dataset:
    """With weightless copies added up to these sizes, so that the pieces of one result have the same shape."""
    for dim, size in (("component", component), ("atom", atom)):
        if size > (present := dataset.sizes.get(dim, 0)):
            dataset = dataset.isel({dim: np.arange(size).clip(max=present - 1)})
            dataset[f"{dim}_weight"].values[..., present:] = 0
    return dataset
