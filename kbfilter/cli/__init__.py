"""The command line. It imports the numerical code only once a command is about to run."""

import io
import os
import sys
from collections.abc import Sequence

from kbfilter.cli.parser import build_parser
from kbfilter.core.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from kbfilter.cli import commands

        if (
            (sys.stdout is None or sys.stdout.closed)
            and not getattr(options, "out", None)
            and options.command != "plot"
        ):
            raise InputError("standard output is closed, so the result has nowhere to go")
        status = getattr(commands, f"run_{options.command}")(options)
        print(end="", flush=True)  # a failure to write must show in the exit status
    except BrokenPipeError:
        _drop_unwritten()
        return 141
    except (InputError, OSError) as error:
        print("kbfilter: error:", " ".join(str(error).split()), file=sys.stderr)
        _drop_unwritten()
        return 2
    except KeyboardInterrupt:
        return 130
    return int(status or 0)


def _drop_unwritten() -> None:
    """Or Python tries to write it again on its way out, and complains."""
    try:
        if sys.stdout is not None and not sys.stdout.closed:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
