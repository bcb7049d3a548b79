"""A checksum after the end of a netCDF file, where other readers do not look.

The HDF5 library can loop for ever on a damaged file, so damage has to be found before it opens one.
"""

import zlib
from pathlib import Path

MARK = b"kbfilter crc32 "
LENGTH = len(MARK) + 8


def seal(path: Path) -> None:
    trailer = _trailer(path, path.stat().st_size)
    with path.open("ab") as file:
        file.write(trailer)


def require_unbroken(path: Path) -> None:
    """A file with no seal, such as one that xarray has edited or written again, passes."""
    size = max(path.stat().st_size - LENGTH, 0)
    with path.open("rb") as file:
        file.seek(size)
        found = file.read()
    if found.startswith(MARK) and found != _trailer(path, size):
        raise ValueError("its checksum is wrong")


def _trailer(path: Path, size: int) -> bytes:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(min(2**22, size - file.tell())):
            crc = zlib.crc32(chunk, crc)
    return MARK + b"%08x" % crc
