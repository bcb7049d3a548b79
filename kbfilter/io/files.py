"""Write and read netCDF, Zarr and CSV."""

import importlib.util
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from kbfilter import __version__
from kbfilter.core.errors import InputError
from kbfilter.data.axes import numeric_time_attrs
from kbfilter.io.checksums import require_unbroken, seal
from kbfilter.io.flat import flat_table

FORMAT_VERSION = 3
KINDS = ("model", "tracker", "posterior")
TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
STEPS_PER_CHUNK = 256
COMPRESSION = {"zlib": True, "complevel": 4, "shuffle": True}  # every netCDF-4 reader has it
NUMBERED = "kbfilter_numbered"  # an attribute of times that were given as numbers with units

PathLike = str | os.PathLike[str]


def stamp(kind: str) -> dict[str, Any]:
    return {"kbfilter_kind": kind, "kbfilter_format": FORMAT_VERSION, "kbfilter_version": __version__}


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}; install kbfilter with its '{extra}' extra: pip install '.[{extra}]'"
        )


def require_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    is_store = (
        path.suffix == ".zarr" and path.is_dir() and any((path / name).exists() for name in ("zarr.json", ".zgroup"))
    )
    if path.exists() and not (path.is_file() or is_store):
        raise InputError(f"cannot write {path}: something that is not a result is there")
    if path.suffix == ".zarr":
        require_extra("zarr", "zarr", "Zarr")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    require_writable(target)
    with _scratch_beside(target) as scratch:
        fresh = Path(scratch, target.name)
        yield fresh
        if fresh.is_file():
            with fresh.open("rb+") as file:
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, fresh)
        if target.is_dir():
            target.rename(Path(scratch, "earlier"))  # a folder cannot be replaced in one step
        fresh.replace(target)


@contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """On Windows, `mkdtemp` would give it an ACL for its owner alone, which a file keeps once it is moved out."""
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    scratch.mkdir()
    try:
        with suppress(OSError):  # some file systems have no modes
            scratch.chmod(scratch.stat().st_mode & ~0o077)  # private where modes count, and no change on Windows
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write(path: PathLike, pieces: Iterable[xr.Dataset]) -> None:
    """Write consecutive pieces of one dataset, in the format that the suffix names. Memory stays that of one piece."""
    with replacing(path) as fresh:
        writer = {".zarr": _write_zarr, ".csv": _write_csv}.get(fresh.suffix.lower(), _write_netcdf)
        for number, piece in enumerate(pieces):
            if "time" in piece.coords and numeric_time_attrs(piece["time"].variable):
                piece = piece.assign_coords(time=piece["time"].assign_attrs({NUMBERED: 1}))
            writer(fresh, piece.drop_encoding(), number == 0)
        if writer is _write_netcdf:
            seal(fresh)


def _time_encoding(piece: xr.Dataset) -> dict[str, dict[str, Any]]:
    """Pinned to the labels' own resolution, so that it suits every later piece too."""
    if "time" not in piece.coords or piece["time"].dtype.kind not in "Mm":
        return {}
    dtype = piece["time"].dtype
    units = TIME_UNITS[np.datetime_data(dtype)[0]]
    return {"time": {"units": units + " since 1970-01-01" * (dtype.kind == "M"), "dtype": "int64"}}


def _chunked(piece: xr.Dataset, key: str) -> dict[Any, dict[str, Any]]:
    encoding: dict[Any, dict[str, Any]] = {}
    for name, variable in piece.variables.items():
        if "time" in variable.dims and variable.size:
            steps = max(1, min(STEPS_PER_CHUNK, piece.sizes["time"], 2**21 * piece.sizes["time"] // variable.size))
            encoding[name] = {key: tuple(steps if dim == "time" else size for dim, size in variable.sizes.items())}
    for name, pinned in _time_encoding(piece).items():
        encoding[name] = encoding.get(name, {}) | pinned
    return encoding


def _write_netcdf(path: Path, piece: xr.Dataset, is_first: bool) -> None:
    import h5netcdf

    if is_first:
        growing = ["time"] if "time" in piece.dims else []
        encoding = _chunked(piece, "chunksizes")
        for name, own in encoding.items():
            if piece[name].dtype.kind in "biuf":
                own |= COMPRESSION
        piece.to_netcdf(path, engine="h5netcdf", unlimited_dims=growing, encoding=encoding)
        return
    with h5netcdf.File(path, "a") as file:
        start = file.dimensions["time"].size
        file.resize_dimension("time", start + piece.sizes["time"])
        for name, variable in piece.variables.items():
            if "time" in variable.dims:
                stored = {"M": "i8", "m": "i8", "b": "i1", "U": "O"}.get(variable.dtype.kind, variable.dtype)
                where = tuple(slice(start, None) if dim == "time" else slice(None) for dim in variable.dims)
                file.variables[name][where] = variable.to_numpy().astype(stored)


def _write_zarr(path: Path, piece: xr.Dataset, is_first: bool) -> None:
    # Text of any length, so that a longer label in a later piece is not cut short.
    piece = piece.assign_coords({name: c.astype(object) for name, c in piece.coords.items() if c.dtype.kind == "U"})
    if not piece.chunksizes:  # Dask's pieces are all alike, and text of any length would have to be computed first
        piece = piece.assign({name: own.astype(object) for name, own in piece.items() if own.dtype.kind == "U"})
    encoding = _time_encoding(piece) if piece.chunksizes else _chunked(piece, "chunks")
    options = {"encoding": encoding} if is_first else {"append_dim": "time"}
    piece.to_zarr(path, consolidated=True, zarr_format=2, **options)


def _write_csv(path: Path, piece: xr.Dataset, is_first: bool) -> None:
    flat_table(piece).to_csv(path, mode="a", header=is_first, index=False)


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[None]:
    """Damage can surface as nearly any exception from the libraries below, and all mean the same to a user."""
    if not Path(path).exists():
        raise InputError(f"there is no file {path}")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:120]
        raise InputError(f"{path} is damaged, or is not {what} ({type(error).__name__}: {reason})") from error


def open_dataset(path: PathLike) -> xr.Dataset:
    if Path(path).is_dir():
        require_extra("zarr", "zarr", "Zarr")
    else:
        require_unbroken(Path(path))
    dates = xr.coders.CFDatetimeCoder(time_unit="s")  # or as fine as the file's; nanoseconds end at 1678 and 2262
    engine = "zarr" if Path(path).is_dir() else "h5netcdf"
    with xr.open_dataset(path, engine=engine, decode_cf=False) as stored:
        raw = stored.load()
    # Times that were numbers stay numbers, in the user's own units and calendar.
    is_numbered = "time" in raw.variables and NUMBERED in raw["time"].attrs
    return xr.decode_cf(raw, decode_times=not is_numbered and dates, decode_timedelta=not is_numbered).load()


def kind_of(dataset: xr.Dataset, path: PathLike) -> str:
    kind, written = dataset.attrs.get("kbfilter_kind"), dataset.attrs.get("kbfilter_format")
    if kind not in KINDS or written is None:
        raise InputError(f"{path} is not a kbfilter model, tracker or posterior")
    if written > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {written}, and this kbfilter reads up to {FORMAT_VERSION}; upgrade it"
        )
    return str(kind)
