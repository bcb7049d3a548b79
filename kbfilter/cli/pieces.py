"""Compute a result piece by piece, so that memory stays flat and an interrupted run can resume.

A long result's finished pieces wait in a folder named after the output, with `.unfinished` added.
The output itself is replaced only once every piece is there.
"""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from tqdm import tqdm

from kbfilter import __version__
from kbfilter.cli.roles import TableRun
from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.threads import one_thread
from kbfilter.estimator.loading import load
from kbfilter.estimator.model import KernelBayesFilter
from kbfilter.io import files, objects, results
from kbfilter.io import models as saving
from kbfilter.posterior.eager import Posterior
from kbfilter.tracker import Tracker

PIECE_ROWS = 8192


@dataclass(frozen=True)
class Job:
    model: KernelBayesFilter
    command: str
    arguments: Mapping[str, Any]
    ci_prob: float
    grid: Mapping[str, Array] | None
    is_flat: bool  # only the summary is wanted

    def tracker(self, window: float | None = None) -> Tracker:
        return self.model.start(self.arguments.get("prior"), window=window)

    def cuts(self, run: TableRun) -> bool:
        """Only filtering can cut a run, and only where its tables have the same rows."""
        return self.command == "filter" and run.is_aligned

    def whole(self, run: TableRun) -> xr.Dataset:
        frames = dict(run.frames)
        return self.stored(
            getattr(self.model, self.command)(frames.pop("observations"), **frames, **self.arguments), run
        )

    def stored(self, posterior: Posterior, run: TableRun) -> xr.Dataset:
        with one_thread():
            dataset = posterior.summary(self.ci_prob) if self.is_flat else posterior.to_dataset(self.ci_prob, self.grid)
        return (
            dataset
            if run.label is None
            else dataset.assign_coords(sequence=("time", pd.Index([run.label]).repeat(len(posterior)).to_numpy()))
        )

    def fingerprint(self, runs: Sequence[TableRun]) -> str:
        """Changes with anything that would change the result."""
        model = objects.checksum(saving.encode(self.model.fitted, {}))
        start = objects.checksum(saving.encode(self.tracker().position, {}))
        arguments = {name: value for name, value in self.arguments.items() if name != "prior"}
        digest = hashlib.sha256(
            repr((__version__, model, start, self.command, arguments, self.ci_prob, self.grid, self.is_flat)).encode()
        )
        for run in runs:
            digest.update(repr(run.label).encode())
            for frame in run.tables():
                digest.update(pd.util.hash_pandas_object(frame.reset_index()).to_numpy().tobytes())
        return digest.hexdigest()


def in_memory(job: Job, runs: Sequence[TableRun]) -> Iterator[xr.Dataset]:
    for run in runs:
        if not job.cuts(run):
            yield job.whole(run)
            continue
        tracker = job.tracker()
        for start in range(0, len(run), PIECE_ROWS):
            yield _next_piece(job, tracker, run, start)


def write_result(job: Job, runs: Sequence[TableRun], path: Path, workers: int | None, scheduler: str | None) -> None:
    if sum(map(len, runs)) <= PIECE_ROWS and not (workers or scheduler):
        files.write(path, [_joined(list(in_memory(job, runs)))])
        return
    folder, fingerprint = path.with_name(path.name + ".unfinished").resolve(), job.fingerprint(runs)
    size = PIECE_ROWS if not (workers or scheduler) else min(PIECE_ROWS, sum(map(len, runs)) // 16)
    groups, own = _grouped(runs, size), folder / f"{fingerprint[:16]}-{size}"  # another size makes other pieces
    own.mkdir(parents=True, exist_ok=True)
    tasks = [(job, group, own / f"{number:06}") for number, group in enumerate(groups)]
    with tqdm(total=sum(map(len, runs)), unit=" rows", disable=None, leave=False) as bar:
        if workers or scheduler:
            _distribute(tasks, workers, scheduler, bar)
        else:
            for task in tasks:
                _work(*task, bar)
    # By name, not by what is in the folder: another run of the same command may have cleared it meanwhile.
    paths = [_path(stem, start, "piece") for _, group, stem in tasks for start in _starts(job, group)]
    if not all(piece.exists() for piece in paths):
        raise InputError(f"another run removed some pieces of {path}, which is left as it was; run the command again")
    widths = {} if job.is_flat else {dim: max(_size(piece, dim) for piece in paths) for dim in ("component", "atom")}
    files.write(path, (results.padded(files.open_dataset(piece), **widths) for piece in paths))
    shutil.rmtree(own, ignore_errors=True)
    with suppress(OSError):  # it may hold another command's pieces
        folder.rmdir()


def _grouped(runs: Sequence[TableRun], rows: int) -> list[list[TableRun]]:
    """Short runs share a piece, and a long one is a group of its own."""
    groups: list[list[TableRun]] = []
    filled = rows
    for run in runs:
        if not groups or filled + len(run) > rows:
            groups.append([])
            filled = 0
        groups[-1].append(run)
        filled += len(run)
    return groups


def _starts(job: Job, group: Sequence[TableRun]) -> range:
    """The first row of each of a group's pieces."""
    return range(0, len(group[0]) if job.cuts(group[0]) else 1, PIECE_ROWS)


def _path(stem: Path, start: int, kind: str) -> Path:
    return Path(f"{stem}-{start:010}.{kind}.nc")


def _work(job: Job, group: Sequence[TableRun], stem: Path, bar: "tqdm[Any] | None" = None) -> int:
    """Write whichever of a group's pieces are not there yet."""
    starts, tracker = _starts(job, group), None
    is_split = len(starts) > 1
    for start in starts:
        if (piece := _path(stem, start, "piece")).exists():
            tracker = None  # it has not seen this piece's rows
        else:
            if is_split:
                tracker = tracker or (load(_path(stem, start - PIECE_ROWS, "tracker")) if start else job.tracker())
                dataset = _next_piece(job, tracker, group[0], start)
                tracker.save(_path(stem, start, "tracker"))  # before the piece, whose presence promises it
            else:
                dataset = _joined([job.whole(run) for run in group])
            files.write(piece, [dataset])
        if bar is not None:
            bar.update(min(PIECE_ROWS, len(group[0]) - start) if is_split else sum(map(len, group)))
    return sum(map(len, group))


def _next_piece(job: Job, tracker: Any, run: TableRun, start: int) -> xr.Dataset:
    return job.stored(
        tracker.extend(**{role: frame.iloc[start : start + PIECE_ROWS] for role, frame in run.frames.items()}), run
    )


def _distribute(
    tasks: Sequence[tuple[Job, Sequence[TableRun], Path]], workers: int | None, scheduler: str | None, bar: "tqdm[Any]"
) -> None:
    files.require_extra("distributed", "dask", "sharing the work")
    from distributed import Client, LocalCluster, as_completed

    with ExitStack() as stack:
        local = {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
        client = stack.enter_context(Client(scheduler or stack.enter_context(LocalCluster(**local))))
        for future in as_completed([client.submit(_work, *task, pure=False) for task in tasks]):
            bar.update(future.result())


def _joined(datasets: Sequence[xr.Dataset]) -> xr.Dataset:
    widths = {
        dim: max(dataset.sizes[dim] for dataset in datasets) for dim in ("component", "atom") if dim in datasets[0].dims
    }
    padded = [results.padded(dataset, **widths) for dataset in datasets]
    return xr.concat(padded, "time", data_vars="minimal", coords="minimal", compat="override")


def _size(piece: Path, dim: str) -> int:
    with xr.open_dataset(piece, engine="h5netcdf", decode_cf=False) as dataset:
        return int(dataset.sizes[dim])


def training_grid(model: KernelBayesFilter, points: int, of: str) -> dict[str, Array]:
    """Axes that every piece can share: the training range, with a margin."""
    role = getattr(model.fitted.schema, of)
    states, space = model.fitted.ensemble.region.states, role.space
    low, high = (
        (states.min(0) - 0.5, states.max(0) + 0.5)
        if of == "states"
        else (np.full(space.size, -5.0), np.full(space.size, 5.0))
    )
    low, high = space.within(low, high)
    ticks = role.restore(np.linspace(low, high, points))
    return dict(zip(role.columns.names, ticks.T, strict=True))
