"""Compressed files, which are measured before they are held in memory."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.columns import some_of

OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PACKED = (*OPENERS, ".zip")
BESIDE_THE_DATA = ("__macosx", ".", "readme", "license", "licence")
PIECE_BYTES = 1 << 20
ADVICE = "If it really is that large, unpack it first"


def unpacked(path: Path) -> tuple[bytes, str]:
    """The one file inside, and its name."""
    if opener := OPENERS.get(path.suffix.lower()):
        with opener(path) as stream:
            return _measured(stream), path.stem
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if _may_be_data(member)]
        if len(members) != 1:
            names = some_of([member.filename for member in members])
            raise InputError(f"{path} must hold one table, and it holds {names or 'none'}; unpack the one to read")
        require_within("bytes in one unpacked file", members[0].file_size, ADVICE)
        with archive.open(members[0]) as stream:
            return _measured(stream), members[0].filename


def require_small(content: bytes) -> None:
    """For formats that are zip archives. Python reads no more of a member than the size that it declares."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        require_within("bytes in one unpacked file", sum(member.file_size for member in archive.infolist()))


def _may_be_data(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename.lower()).parts
    return not member.is_dir() and not any(part.startswith(BESIDE_THE_DATA) for part in parts)


def _measured(stream: Any) -> bytes:
    """Read twice, so that refusing takes no memory. gzip records its size only modulo 4 GiB, and others not at all."""
    size = lines = unbroken = 0
    while piece := stream.read(PIECE_BYTES):
        breaks = piece.count(b"\n") or piece.count(b"\r")
        size += len(piece)
        lines += breaks
        unbroken = 0 if breaks else unbroken + len(piece)
        require_within("bytes in one unpacked file", size, ADVICE)
        require_within("bytes in one unpacked line", unbroken)
        require_within("rows in one call, counting those in gaps", lines - 1)
    stream.seek(0)
    return bytes(stream.read())
