"""JSON with one object for each row, one to a line or all in a list."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.io.tables.text import as_utf8


def read_records(content: bytes, source: str) -> pd.DataFrame:
    """Indexed by line, or by place in the list. pandas' own reader names no line, and rounds long integers."""
    text = as_utf8(content, source).decode()
    if text.lstrip().startswith("["):
        records = dict(enumerate(_parsed(text, 1, source), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        records = {number: _parsed(line, number, source) for number, line in lines if line.strip()}
    if not records:
        raise InputError(f"{source} is empty")
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f'{source}, line {number} must be an object, such as {{"time": 0, "level": 1.5}}')
    rows = [dict(_cells("", record)) for record in records.values()]
    names = list(dict.fromkeys(name for row in rows for name in row))
    require_within("columns in one table", len(names))
    require_within("cells in one table", len(names) * len(rows))
    return pd.DataFrame(rows, list(records), names)


def _parsed(text: str, first_line: int, source: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{source}, line {line} is not JSON with one object for each row ({error.msg})") from None


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested objects and lists give columns such as position_x and gyro_0."""
    if isinstance(value, dict | list):
        for key, own in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(f"{name}_{key}" if name else str(key), own)
    else:
        yield name, value
