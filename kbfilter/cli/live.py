"""Filter rows from standard input, and write each estimate as its row arrives."""

import io
import sys
from argparse import Namespace
from codecs import getincrementaldecoder
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

import pandas as pd

from kbfilter.cli import inputs
from kbfilter.cli.pieces import Job
from kbfilter.cli.roles import TableRun
from kbfilter.core.errors import InputError
from kbfilter.data.clock import JITTER
from kbfilter.data.fitted import Fitted
from kbfilter.data.sequences import Run
from kbfilter.data.zones import not_before
from kbfilter.io.flat import print_rows
from kbfilter.io.tables import timing
from kbfilter.io.tables.sheet import Sheet
from kbfilter.io.tables.text import COMMENT, SAMPLE_LINES, TextReader, encoding_of
from kbfilter.posterior.eager import Posterior
from kbfilter.tracker import Tracker

SOURCE = "standard input"
WANTED = ("observations", "controls")
READ_BYTES = 1 << 15
FEW_ROWS = 16
PATIENCE = 3  # rows of data under a header that does not suit the model

Lines = list[tuple[int, str]]


def follow(job: Job, options: Namespace) -> None:
    reader, layout, arrivals = _begin(_arrivals(), options, job.model.fitted)
    stream = Stream(job, reader, layout, options.window)
    for lines in arrivals:
        stream.take(lines)


@dataclass
class Stream:
    job: Job
    reader: TextReader
    layout: inputs.Layout
    window: float | None
    trackers: dict[Hashable, Tracker] = field(default_factory=dict)

    def take(self, lines: Lines) -> None:
        """Rows that were waiting go together, which is many times quicker, where that cannot change their results.

        Halving narrows down on any that must go alone, such as a faulty one, whose error is to name its line.
        """
        if len(lines) == 1:
            self._take_one(*lines[0])
        elif lines and not self._took_together(lines):
            parts = 2 if len(lines) > FEW_ROWS else len(lines)
            for k in range(parts):
                self.take(lines[k * len(lines) // parts : (k + 1) * len(lines) // parts])

    def _take_one(self, number: int, line: str) -> None:
        sheet, time = _read(self.reader, [(number, line)]), self.layout.time
        if sheet.cells.empty and not time and line.strip() and not COMMENT.match(line):
            sheet = replace(sheet, cells=sheet.cells.reindex([number]))  # empty cells are a step with no reading
        for run in self.layout.runs(sheet) if len(sheet.cells) else ():
            is_first = not self.trackers
            if run.label not in self.trackers:
                self.trackers[run.label] = self.job.tracker(self.window)
            try:
                posterior = self._extended(run)
            except InputError as error:
                raise InputError(f"{SOURCE}, line {number}{f', column {time}' if time else ''}: {error}") from None
            print_rows(self.job.stored(posterior, run), header=is_first)

    def _took_together(self, lines: Lines) -> bool:
        if self.window is not None or not self.trackers:
            return False
        try:
            run, *_ = self.layout.runs(_read(self.reader, lines))
            if len(run) < len(lines) or run.label not in self.trackers or not self._is_steady(run):
                return False
            posterior = self._extended(run)
        except InputError:
            return False
        print_rows(self.job.stored(posterior, run), header=False)
        return True

    def _is_steady(self, run: TableRun) -> bool:
        """Whether each row is plainly one step. The others are judged without the rows that follow them."""
        clock, step = self.job.model.fitted.schema.clock, self.trackers[run.label].position.step
        if not self.layout.time or clock.uneven:
            return True
        return bool(step and (abs(clock.intervals(Run({}, run.tables()[0].index)) / step - 1) < JITTER).all())

    def _extended(self, run: TableRun) -> Posterior:
        tracker = self.trackers[run.label]
        for frame in () if self.layout.time else run.frames.values():
            frame.index += tracker.position.rows
        if (zone := self.reader.notation.zone) and (recent := tracker.position.recent):
            for frame in run.frames.values():
                frame.index = not_before(frame.index, zone, recent.times()[-1], self.window or 0)
        return tracker.extend(**run.frames)


def _read(reader: TextReader, lines: Lines) -> Sheet:
    try:
        body = "".join(line for _, line in lines).encode()
        return reader.read(body, lines[0][0] if lines else 1).without_codes()
    except pd.errors.ParserError:
        raise InputError(f"{SOURCE}, line {lines[-1][0]} leaves a quotation open") from None


def _arrivals() -> Iterator[Lines]:
    """The whole lines that each read brings. A read waits only while nothing at all has come."""
    if sys.stdin is None or sys.stdin.closed:
        raise InputError(f"{SOURCE} is closed")
    numbers, rest = count(1), ""
    for text in _decoded(sys.stdin.buffer) if isinstance(sys.stdin, io.TextIOWrapper) else sys.stdin:
        *whole, rest = (rest + text).split("\n")
        yield [(next(numbers), line + "\n") for line in whole]
    if rest:
        yield [(next(numbers), rest)]


def _decoded(buffer: Any) -> Iterator[str]:
    piece = buffer.read1(READ_BYTES)
    whole = piece if b"\0" in piece else piece.rpartition(b"\n")[0]  # it may end inside a character
    decoder = io.IncrementalNewlineDecoder(getincrementaldecoder(encoding_of(whole, SOURCE))("backslashreplace"), True)
    while piece:
        yield decoder.decode(piece)
        piece = buffer.read1(READ_BYTES)
    yield decoder.decode(b"", final=True)


def _begin(
    arrivals: Iterator[Lines], options: Namespace, fitted: Fitted
) -> tuple[TextReader, inputs.Layout, Iterator[Lines]]:
    """Read as far as the first row of data under a header with the model's columns. A stream cannot be read ahead."""
    sample: Lines = []
    spelling = inputs.notation(options, fitted)
    fault: InputError | None = InputError(f"{SOURCE} is empty")
    for lines, k in ((batch, k) for batch in arrivals for k in range(len(batch))):
        sample.append(lines[k])
        rows = 0
        try:
            reader = TextReader.of([line for _, line in sample], SOURCE, replace(spelling, found={}))
            rows = len((sheet := _read(reader, sample[reader.skipped :])).cells)
            layout, fault = inputs.model_layout(sheet, options, fitted, WANTED), None
            if rows:
                return (
                    _settled(reader, sheet, layout),
                    layout,
                    chain([sample[reader.skipped :], lines[k + 1 :]], arrivals),
                )
        except InputError as error:
            fault = error
        if rows >= PATIENCE or len(sample) >= SAMPLE_LINES + (spelling.header.stop if spelling.header else 0):
            break
    if fault:
        raise fault
    return reader, layout, chain([sample[reader.skipped :], lines[k + 1 :]], arrivals)


def _settled(reader: TextReader, sheet: Sheet, layout: inputs.Layout) -> TextReader:
    """Later rows come a few at a time, and their times must be read just as the first row's."""
    if layout.time is None:
        return reader
    sheet = replace(sheet, notation=replace(reader.notation, time_kind=reader.notation.time_kind or "numbers"))
    return replace(reader, notation=replace(sheet.notation, time_parts=timing.time_columns(sheet, layout.time)))
