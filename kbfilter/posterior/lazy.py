"""Fleets of tracks on Dask. Tracks are shared among the workers, and no track is ever split over time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xarray as xr

from kbfilter.core.errors import InputError
from kbfilter.core.threads import one_thread
from kbfilter.io import files, results
from kbfilter.posterior.eager import Posterior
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

    def __repr__(self) -> str:
        sizes = self.observations.sizes
        return f"<LazyPosterior (track: {sizes['track']}, time: {sizes['time']})>"

    def compute(self) -> Posterior:
        """In this process, for a fleet that fits in its memory."""
        return self.run(self.observations.compute(), None if self.controls is None else self.controls.compute())

    def apply(self, function: Callable[[Posterior], Result]) -> Result:
        """Any result whose other dimensions have the same size for every track, such as `lambda p: p.entropy()`."""
        import dask.array

        if "time" not in self.observations.dims or not isinstance(self.controls, Labelled | None):
            raise InputError("lazy tracks need a dimension named time, and any controls must be xarray objects too")
        chunks = self.observations.unify_chunks().chunksizes["track"]
        labels = {dim: self.observations.get_index(dim) for dim in ("track", "time")}
        given = [part.assign_coords(labels) for part in (self.observations, self.controls) if part is not None]
        given = [part.chunk(dict.fromkeys(part.dims, -1) | {"track": chunks}) for part in given]
        run, names = self.run, [getattr(part, "name", None) for part in given]

        def work(*blocks: Labelled) -> Any:
            # Dask makes up a name for an array that has none.
            named = (
                xr.DataArray(b.variable, b.coords, name=name) if isinstance(b, xr.DataArray) else b
                for b, name in zip(blocks, names, strict=True)
            )
            with one_thread():
                return function(run(*named))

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
        result: Result = xr.map_blocks(work, given[0], given[1:], template=template)
        return result

    def mean(self) -> xr.DataArray:
        return self.apply(Posterior.mean)

    def summary(self, ci_prob: float = 0.9) -> xr.Dataset:
        return self.apply(lambda posterior: posterior.summary(ci_prob))

    def save(self, path: files.PathLike, ci_prob: float = 0.9) -> None:
        """To a Zarr store that the workers write themselves, so they must all see its folder."""
        if Path(path).suffix != ".zarr":
            raise InputError("a lazy posterior is saved as .zarr; for other formats, call compute() first")
        dataset = self.apply(lambda p: results.padded(p.to_dataset(ci_prob), *stored_sizes(len(p.states))))
        files.write(path, [dataset])
