"""Bring files of older formats up to date, one format at a time. It works on plain data, before the model is built."""

from typing import Any

import kbfilter.filters.retired  # noqa: F401
from kbfilter.io.migrations import format_1, format_2

STEPS = (format_1.migrated, format_2.migrated)


def migrated(root: Any, version: int) -> Any:
    """`root` is a fitted model, or a tracker's pair of a model and its position."""
    for step in STEPS[version - 1 :]:
        root = step(root)
    return root
