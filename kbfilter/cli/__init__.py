"""The command line. It imports the numerical code only once a command is about to run."""

import io
import os
import sys
from collections.abc import Sequence

from kbfilter.cli.parser import build_parser
from kbfilter.core.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from kbfilter.cli import commands

        getattr(commands, f"run_{options.command}")(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains on its way out
        return 141
    except (InputError, OSError) as error:
        print("kbfilter: error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
