"""Filter rows from standard input, and write each estimate as its row arrives."""

import io
import sys
from argparse import Namespace
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain

import pandas as pd

from kbfilter.cli import inputs
from kbfilter.cli.pieces import Job
from kbfilter.core.errors import InputError
from kbfilter.data.fitted import Fitted
from kbfilter.io.flat import print_rows
from kbfilter.io.tables.sheet import Sheet
from kbfilter.io.tables.text import COMMENT, SAMPLE_LINES, TextReader, encoding_of
from kbfilter.tracker import Tracker

SOURCE = "standard input"
WANTED = ("observations", "controls")
PATIENCE = 3  # rows of data under a header that does not suit the model

Lines = Iterator[tuple[int, str]]


def follow(job: Job, options: Namespace) -> None:
    reader, layout, lines = _begin(_lines(), options, job.model.fitted)
    trackers: dict[Hashable, Tracker] = {}
    for number, line in lines:
        sheet = _read(reader, [(number, line)])
        if sheet.cells.empty and not layout.time and line.strip() and not COMMENT.match(line):
            sheet = replace(sheet, cells=sheet.cells.reindex([number]))  # empty cells are a step with no reading
        for run in layout.runs(sheet) if len(sheet.cells) else ():
            is_first = not trackers
            if run.label not in trackers:
                trackers[run.label] = job.tracker(options.window)
            if not layout.time:
                for frame in run.frames.values():
                    frame.index += trackers[run.label].position.rows
            try:
                posterior = trackers[run.label].extend(**run.frames)
            except InputError as error:
                column = f", column {layout.time}" if layout.time else ""
                raise InputError(f"{SOURCE}, line {number}{column}: {error}") from None
            print_rows(job.stored(posterior, run), header=is_first)


def _read(reader: TextReader, lines: list[tuple[int, str]]) -> Sheet:
    try:
        return reader.read(lines)
    except pd.errors.ParserError:
        raise InputError(f"{SOURCE}, line {lines[-1][0]} leaves a quotation open") from None


def _lines() -> Lines:
    if sys.stdin is None or sys.stdin.closed:
        raise InputError(f"{SOURCE} is closed")
    if isinstance(sys.stdin, io.TextIOWrapper):
        head = getattr(sys.stdin.buffer, "peek", bytes)()
        whole = head if b"\0" in head else head.rpartition(b"\n")[0]  # it may end inside a character
        sys.stdin.reconfigure(encoding=encoding_of(whole, SOURCE), newline=None, errors="backslashreplace")
    return enumerate(sys.stdin, 1)


def _begin(lines: Lines, options: Namespace, fitted: Fitted) -> tuple[TextReader, inputs.Layout, Lines]:
    """Read as far as the first row of data under a header with the model's columns. A stream cannot be read ahead."""
    sample: list[tuple[int, str]] = []
    fault: InputError | None = InputError(f"{SOURCE} is empty")
    for numbered in lines:
        sample.append(numbered)
        rows = 0
        try:
            reader = TextReader.of([line for _, line in sample], SOURCE, inputs.notation(options, fitted))
            rows = len((sheet := _read(reader, sample[reader.skipped :])).cells)
            layout, fault = inputs.model_layout(sheet, options, fitted, WANTED), None
            if rows:
                return reader, layout, chain(sample[reader.skipped :], lines)
        except InputError as error:
            fault = error
        if rows >= PATIENCE or len(sample) >= SAMPLE_LINES:
            break
    if fault:
        raise fault
    return reader, layout, chain(sample[reader.skipped :], lines)
