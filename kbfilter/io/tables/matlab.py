"""A program that turns a MATLAB file on standard input into NumPy's npz on standard output.

It runs in a process of its own, since one wrong byte in a file can crash SciPy's reader. It imports nothing of the
package, so that it runs by its path. Its argument is the most bytes that it may unpack.
"""

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.io import matlab

HEADER_BYTES = 128  # these three are from MathWorks' "MAT-File Format"
TAG_BYTES = 8
COMPRESSED = 15
TOO_LARGE = 3  # an exit status


def unpacked_size(content: bytes) -> int:
    """Each compressed variable starts by giving its own size."""
    tag = "<II" if content[HEADER_BYTES - 2 : HEADER_BYTES] == b"IM" else ">II"
    place = HEADER_BYTES
    total = 0
    while place + TAG_BYTES <= len(content):
        kind, size = struct.unpack_from(tag, content, place)
        place += TAG_BYTES
        if kind == COMPRESSED:
            total += struct.unpack(tag, zlib.decompressobj().decompress(content[place : place + size], TAG_BYTES))[1]
        place += size
    return total


def named_arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A structure's fields are named after it, an array of structures is rows, and a cell array of words is text."""
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        value = {field: [row[field] for row in value] for field in value[0]}
    if isinstance(value, dict):
        for field, own in value.items():
            yield from named_arrays(f"{name}_{field}" if name else field, own)
    elif isinstance(value, np.ndarray | list):
        if all(isinstance(cell, str) for cell in value):
            yield name, np.array(value, str)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield name, value
        elif all(isinstance(cell, int | float) for cell in value):
            yield name, np.array(value)


def main(most_bytes: int) -> None:
    content = sys.stdin.buffer.read()
    version = matlab.matfile_version(io.BytesIO(content))[0]
    if version == 2:
        sys.exit("it is of version 7.3; save it again with -v7")
    if version == 1:
        size = unpacked_size(content)
        if size <= most_bytes:  # numbers may be stored in fewer bytes than they take once read
            size = sum(8 * int(np.prod(shape, dtype=float)) for _, shape, _ in matlab.whosmat(io.BytesIO(content)))
        if size > most_bytes:
            print(size)
            sys.exit(TOO_LARGE)
    variables = matlab.loadmat(io.BytesIO(content), simplify_cells=True)
    variables = {name: value for name, value in variables.items() if not name.startswith("__")}
    only = next(iter(variables.values())) if len(variables) == 1 else None
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, array in named_arrays("", only if isinstance(only, dict | list) else variables):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    sys.stdout.buffer.write(output.getbuffer())


if __name__ == "__main__":
    main(int(sys.argv[1]))
