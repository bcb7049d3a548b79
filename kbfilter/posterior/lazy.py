"""Fleets of tracks on Dask. Tracks are shared among the workers, and no track is ever split over time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from kbfilter.core.errors import InputError
from kbfilter.core.threads import one_thread
from kbfilter.data.arguments import as_count
from kbfilter.data.axes import numeric_time_attrs, time_axis
from kbfilter.data.frame import without_zone
from kbfilter.io import files, results
from kbfilter.posterior.eager import Axes, Posterior
from kbfilter.recovery.estimate import stored_sizes

Labelled = xr.DataArray | xr.Dataset
Result = TypeVar("Result", xr.DataArray, xr.Dataset)


def is_lazy(observations: Any) -> bool:
    return isinstance(observations, Labelled) and "track" in observations.dims and bool(observations.chunksizes)


@dataclass(frozen=True)
class LazyPosterior:
    """Stands for a `Posterior` that has not been computed. Each result is a Dask-backed xarray object.

    Results that are asked for separately each run the filter; `summary` and `save` give them all in one pass.
    """

    run: Callable[..., Posterior]
    observations: Labelled
    controls: Labelled | None

    @classmethod
    def of(cls, run: Callable[..., Posterior], observations: Labelled, controls: Any, *others: Any) -> "LazyPosterior":
        if any(other is not None for other in others):
            raise InputError("lazy tracks take neither known_states nor at; compute them first")
        return cls(run, observations, controls)

    def __repr__(self) -> str:
        sizes = _along_time(self.observations).sizes
        return f"<LazyPosterior (track: {sizes['track']}, time: {sizes['time']})>"

    def compute(self) -> Posterior:
        """In this process, for a fleet that fits in its memory."""
        return self.run(self.observations.compute(), None if self.controls is None else self.controls.compute())

    def apply(self, function: Callable[[Posterior], Result]) -> Result:
        """Any result whose other dimensions have the same size for every track, such as `lambda p: p.entropy()`."""
        import dask.array

        if not isinstance(self.controls, Labelled | None):
            raise InputError("the controls of lazy tracks must be an xarray object too")
        given = [_along_time(part) for part in (self.observations, self.controls) if part is not None]
        chunks = given[0].unify_chunks().chunksizes["track"]
        labels = {
            dim: next((p for p in given if dim in p.indexes), given[0]).get_index(dim) for dim in ("track", "time")
        }
        if any(dim in part.indexes and not part.get_index(dim).equals(labels[dim]) for part in given for dim in labels):
            raise InputError("the observations and controls have different track or time labels; align them first")
        # Blocks carry row numbers, as a result may spell its times in another way than the input does.
        times, labels["time"] = labels["time"], pd.RangeIndex(len(labels["time"]))
        time_attrs = numeric_time_attrs(given[0]["time"].variable)
        is_timed = any("time" in part.indexes for part in given)
        given = [part.assign_coords(labels).chunk(dict.fromkeys(part.dims, -1) | {"track": chunks}) for part in given]
        run, names = self.run, [getattr(part, "name", None) for part in given]

        def work(*blocks: Labelled) -> Any:
            # Dask makes up a name for an array that has none.
            named = (
                xr.DataArray(b.variable, b.coords, name=name) if isinstance(b, xr.DataArray) else b
                for b, name in zip(blocks, names, strict=True)
            )
            own = times[: blocks[0].sizes["time"]]
            with one_thread():
                return function(run(*(b.assign_coords(time=own) if is_timed else b.drop_vars("time") for b in named)))

        def numbered(*blocks: Labelled) -> Any:
            return work(*blocks).assign_coords(time=labels["time"])

        def stretched(sample: xr.Variable) -> xr.Variable:
            if not {"track", "time"} <= set(sample.dims):
                return sample
            layout = (chunks, (len(labels["time"]),), *((size,) for size in sample.shape[2:]))
            return xr.Variable(
                sample.dims, dask.array.empty(tuple(map(sum, layout)), chunks=layout, dtype=sample.dtype), sample.attrs
            )

        sample = work(*(part.isel(track=[0], time=slice(2)).compute() for part in given))
        coords = {
            name: stretched(coord.variable)
            for name, coord in sample.coords.items()
            if not coord.dims or coord.dims[-1] not in labels or coord.ndim > 1
        } | labels
        if isinstance(sample, xr.DataArray):
            template: Labelled = xr.DataArray(stretched(sample.variable), coords, name=sample.name)
        else:
            template = xr.Dataset(
                {name: stretched(values.variable) for name, values in sample.data_vars.items()}, coords, sample.attrs
            )
        result: Result = xr.map_blocks(numbered, given[0], given[1:], template=template).assign_coords(time=times)
        result["time"].attrs = time_attrs
        is_plain = sample.get_index("time").dtype == times.dtype
        return (
            result if is_plain else result.assign_coords(time=without_zone(xr.Dataset(coords={"time": times}))["time"])
        )

    def mean(self) -> xr.DataArray:
        return self.apply(Posterior.mean)

    def summary(self, ci_prob: float = 0.9) -> xr.Dataset:
        return self.apply(lambda posterior: posterior.summary(ci_prob))

    def save(self, path: files.PathLike, ci_prob: float = 0.9, grid: Axes | None = None) -> None:
        """As `Posterior.save`. The workers write a Zarr store themselves, so they must all see its folder."""
        if Path(path).suffix.lower() == ".csv":
            summary = self.summary(ci_prob)
            ends = np.cumsum([0, *summary.chunksizes["track"]])
            files.write(path, (summary.isel(track=slice(*pair)).compute() for pair in pairwise(ends)))
            return
        axes = grid if grid is None or isinstance(grid, Mapping) else self._spanning(as_count(grid, "grid", 2))
        dataset = self.apply(lambda p: results.padded(p.to_dataset(ci_prob, axes), stored_sizes(len(p.states))[0]))
        files.write(path, [dataset.chunk(track=max(dataset.chunksizes["track"]))])  # a store's chunks are even

    def _spanning(self, count: int) -> dict[str, Any]:
        """Axes that cover every track, at the cost of one more pass."""
        ends = self.apply(lambda posterior: posterior.quantile([1e-4, 1 - 1e-4])).compute()
        return {
            str(name): np.linspace(own.min().item(), own.max().item(), count) for name, own in ends.groupby("state")
        }


def _along_time(part: Labelled) -> Labelled:
    dim, stamps = time_axis(part, "tracks")
    part = part if stamps in (None, dim) else part.assign_coords({dim: part[stamps].variable}).drop_vars([stamps])
    return part if dim == "time" else part.rename({dim: "time"})
