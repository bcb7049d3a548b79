"""Any folder with a train.csv and a test.csv, whose columns are x_*, y_*, u_*, and perhaps time and sequence."""

import sys
from pathlib import Path

from common import parse

from kbfilter.cli import main

options = parse(__doc__, lambda parser: parser.add_argument("folder", type=Path))
train, test, stem = (
    options.folder / "train.csv",
    options.folder / "test.csv",
    options.out / options.folder.resolve().name,
)
model, result = f"{stem}-model.nc", f"{stem}.nc"
for command in (
    ["fit", train, "-o", model, "--seed", options.seed],
    ["evaluate", model, test, "--report", f"{stem}.html"],
    ["filter", model, test, "-o", result],
    ["plot", result, "--truth", test],
):
    if status := main([str(word) for word in command]):
        sys.exit(status)
