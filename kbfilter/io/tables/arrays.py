"""Named arrays, as NumPy and MATLAB save them, as the columns of one table."""

import io
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import LIMITS, require_within
from kbfilter.data.columns import find_name
from kbfilter.io.tables.packing import require_small

MOST_SETTINGS = 16  # a shorter array of another length than the rows is a setting, such as a sensor's position


def read_npz(content: bytes, source: str) -> pd.DataFrame:
    require_small(content)
    arrays: dict[str, Array] = {}
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        for name, array in archive.items():
            arrays |= {field: array[field] for field in array.dtype.names} if array.dtype.names else {name: array}
    return _side_by_side({name: own.squeeze() for name, own in arrays.items() if own.size > 1}, source)


def read_mat(content: bytes, source: str) -> pd.DataFrame:
    from kbfilter.io.tables import matlab  # SciPy's readers are slow to import

    command = [sys.executable, "-P", matlab.__file__, str(LIMITS["bytes in one unpacked file"])]
    done = subprocess.run(command, input=content, capture_output=True, check=False)
    if done.returncode == matlab.TOO_LARGE and done.stdout:
        require_within("bytes in one unpacked file", int(done.stdout))
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:120] or "it is damaged"
        raise InputError(f"{source} cannot be read as a MATLAB file: {reason}")
    return read_npz(done.stdout, source)


def _side_by_side(arrays: Mapping[str, Array], source: str) -> pd.DataFrame:
    """The rows are as many as `time` has, or else as most of the numbers have along their first axis."""
    if not arrays:
        raise InputError(f"{source} holds no plain arrays")
    sizes: Counter[int] = Counter()
    for array in arrays.values():
        sizes[len(array)] += array.size
    time = find_name("time", list(arrays))
    rows = sizes.most_common(1)[0][0] if time is None else len(list(arrays.values())[time])
    along = {name: np.moveaxis(own, own.shape.index(rows), 0) for name, own in arrays.items() if rows in own.shape}
    axes = {size for array in along.values() for size in array.shape}
    for name, array in arrays.items():
        if name not in along and not all(size <= MOST_SETTINGS or size in axes for size in array.shape):
            raise InputError(
                f"{source}: {name} has the shape {array.shape}, and {next(iter(along))} has {rows} rows; "
                "save arrays on different clocks as different files"
            )
    require_within("columns in one table", sum(array.size for array in along.values()) / rows)
    require_within("cells in one table", sum(array.size for array in along.values()))
    columns: dict[str, Array] = {}
    for name, array in along.items():
        if array.dtype.kind == "c":
            raise InputError(f"{source}: {name} is complex; save its real and imaginary parts as two arrays")
        for place in np.ndindex(array.shape[1:]):
            column = array[:, *place].astype(str if array.dtype.kind == "S" else array.dtype.newbyteorder("="))
            if columns.setdefault(label := "_".join([name, *map(str, place)]), column) is not column:
                raise InputError(f"{source}: {label!r} is there twice")
    return pd.DataFrame(columns)
