"""From command-line options to runs, settings and safe output paths."""

import json
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kbfilter.cli import roles, stray_times
from kbfilter.cli.parser import DEFAULT_PATTERNS
from kbfilter.cli.roles import TableRun
from kbfilter.core.errors import InputError
from kbfilter.data.columns import ANY, Columns, spelling_free
from kbfilter.data.fitted import Fitted
from kbfilter.data.sequences import SPECIAL
from kbfilter.estimator.loading import load
from kbfilter.io import files
from kbfilter.io.tables import timing
from kbfilter.io.tables.cells import NUMBER, share
from kbfilter.io.tables.reading import header_rows, open_sheet
from kbfilter.io.tables.sheet import Notation, Sheet
from kbfilter.posterior.eager import Posterior

PERIODIC = {"states": "periodic", "observations": "periodic_observations", "controls": "periodic_controls"}


def notation(options: Namespace, fitted: Fitted | None = None) -> Notation:
    """As the options say, or else as in the model's training table."""
    trained = _as_trained(_trained(fitted) if fitted else {})
    words = [(pattern, code) for pattern, code in _missing_codes(options) if not _is_number(code)]
    if fitted and len(words) < len(_missing_codes(options)):
        raise InputError("the model keeps the numbers that mean no reading, so --missing takes only words here")
    given: dict[str, Any] = {}
    if options.zone is not None:
        given["zone"] = options.zone
    if options.long:
        given |= {"long": _listed(options.long), "may_be_wide": bool(options.others)}
    if options.time is not None:
        given |= {"time": options.time, "time_parts": _listed(options.time) if "," in options.time else ()}
    if fitted and fitted.schema.clock.kind != "rows":
        given["time_kind"] = fitted.schema.clock.kind
    return replace(
        trained,
        decimal=options.decimal,
        date_format=options.date_format,
        labels=tuple(filter(None, (options.sequence, *trained.labels))),
        header=_header(options.header),
        missing=(*words, *trained.missing),
        **given,
    )


def truth_notation(posterior: Posterior) -> Notation:
    """As in the training table of the model that gave a result."""
    settings = json.loads(posterior.isel(time=[0]).summary().attrs["settings"])
    spelling = _as_trained(settings.get("table", {}))
    return replace(spelling, time_kind="dates" if posterior.time.dtype.kind == "M" else "numbers")


def _as_trained(trained: dict[str, Any]) -> Notation:
    return Notation(
        labels=tuple(filter(None, (trained.get("sequence"), "sequence"))),
        zone=trained.get("zone"),
        missing=tuple(map(tuple, trained.get("missing", ()))),
        long=tuple(trained["long"]) if trained.get("long") else None,
        may_be_wide=True,
        time=trained.get("time"),
        time_parts=tuple(parts) if len(parts := trained.get("time_parts", ())) > 1 else (),
    )


def open_beside(path: Path, options: Namespace, fitted: Fitted) -> Sheet:
    """A table such as `--known`, which need not be laid out as the main ones are."""
    return open_sheet(path, replace(notation(options, fitted), header=None, may_be_wide=True))


def _listed(names: str) -> tuple[str, ...]:
    return tuple(map(str.strip, names.split(",")))


def _header(lines: str | None) -> range | None:
    if lines is not None and not re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})?", lines):
        raise InputError(f"--header takes a line's number, or the first and last as in 3-4, not {lines!r}")
    return None if lines is None else header_rows(list(map(int, lines.split("-"))))


def _missing_codes(options: Namespace) -> list[tuple[str, str]]:
    """Each code, beside the pattern of the columns that it is for."""
    entries = (entry.rpartition("=") for entry in options.missing)
    return [(pattern or ANY, code.strip()) for pattern, _, codes in entries for code in codes.split(",")]


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def tables(options: Namespace) -> list[Path]:
    return [options.table, *options.others]


def read_runs(paths: Sequence[Path], options: Namespace, fitted: Fitted, wanted: Sequence[str]) -> list[TableRun]:
    sheets = [open_sheet(path, notation(options, fitted)) for path in paths]
    layout = model_layout(roles.pooled(sheets), options, fitted, wanted)
    runs = layout.runs(*sheets)
    if len(sheets) == 1 and options.time is None and not _trained(fitted).get("is_untimed"):
        used = [name for names in layout.columns.values() for name in names.values()]
        used += fitted.schema.states.columns.names
        stray_times.mention(sheets[0], layout.time, layout.sequence, used, is_training=False)
    return runs


def read_plans(options: Namespace, fitted: Fitted) -> list[TableRun]:
    sheet = open_beside(options.future, options, fitted)
    return model_layout(sheet, options, fitted, ("controls",)).runs(sheet)


def labels_of(sheet: Sheet, options: Namespace, fitted: Fitted) -> tuple[str | None, str | None]:
    """The time and sequence columns of a table that goes beside the main ones."""
    trained = _trained(fitted)
    time, sequence = (roles.special(sheet, None, getattr(options, role), trained.get(role), role) for role in SPECIAL)
    return time or roles.date_column(sheet, sequence), sequence


def _trained(fitted: Fitted) -> dict[str, Any]:
    """What `training_runs` recorded about the training table. It is empty for a model that was fitted in Python."""
    return dict(json.loads(fitted.settings).get("table", {}))


def load_as(path: Path, kind: type) -> Any:
    if not isinstance(loaded := load(path), kind):
        raise InputError(f"{path} holds a {type(loaded).__name__}, and this command needs a {kind.__name__}")
    return loaded


def require_output(path: Path, suffixes: Sequence[str], *inputs: Path | None) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the output's name must end in {' or '.join(suffixes)}, and it is {path.name}")
    for given in (given for given in inputs if given and given.exists()):
        if (path.exists() and path.samefile(given)) or path.resolve() in given.resolve().parents:
            raise InputError(f"the output {path} is also an input, and would be overwritten")
    files.require_writable(path)


def training_runs(options: Namespace) -> tuple[list[TableRun], dict[str, Any], dict[str, Any]]:
    """Also returns the constructor's settings that name columns, and what the model should remember of the table."""
    sheet = roles.pooled(sheets := [open_sheet(path, notation(options)) for path in tables(options)])
    time, sequence = (roles.special(sheet, getattr(options, name), name) for name in ("time", "sequence"))
    if time is None and options.time is None:
        time = roles.date_column(sheets[0] if timing.find_time(sheets[0], sequence) else sheet, sequence)
    home = next((own for own in sheets if time in own.names), sheet)
    time_parts = timing.time_columns(home, time) if time else ()
    chosen: dict[str, list[str]] = {}
    # Roles that were spelled out claim their columns first.
    for role in sorted(DEFAULT_PATTERNS, key=lambda role: getattr(options, role) is None):
        given = getattr(options, role)
        # One part of the time, such as the hour, may also have a role, if it is asked for by name.
        spelled = {spelling_free(name) for entry in given or () for name in entry.split(",")}
        parts = {name for name in time_parts if len(time_parts) == 1 or spelling_free(name) not in spelled}
        taken = {sequence}.union(parts, *chosen.values())
        found = (
            []
            if options.series and role == "states"
            else roles.match(sheet, given or [DEFAULT_PATTERNS[role]], role != "controls" or bool(given))
        )
        chosen[role] = [name for name in found if name not in taken]
        if found and not chosen[role] and (given or role != "controls"):
            raise InputError(f"the column {found[0]!r} cannot be one of the {role}, as it has another role")
    discrete = roles.match(sheet, options.discrete)
    texts = [name for name in discrete if share(sheet.cells[name], NUMBER) < 1]
    columns = {role: {name: name for name in names} for role, names in chosen.items()}
    runs = roles.split_each(sheets, columns, time, sequence, texts)
    periods = {name: number(value, "--periodic") for name, value in _pairs(sheet, options.periodic, "--periodic")}
    missing: dict[str, list[float]] = {}
    for pattern, code in _missing_codes(options):
        names = [ANY] if pattern == ANY else roles.match(sheet, [pattern])
        for name in names if _is_number(code) else ():
            missing.setdefault(name, []).append(float(code))
    bounds = {
        name: tuple(number(end, "--bounds") if end else None for end in value.split(":"))
        for name, value in _pairs(sheet, options.bounds, "--bounds")
    }
    role_of = {name: role for role, names in chosen.items() for name in names}
    declared = {
        **{
            setting: {name: period for name, period in periods.items() if role_of.get(name, "states") == role}
            for role, setting in PERIODIC.items()
        },
        "bounds": bounds,
        "discrete": discrete or None,
        "missing": missing,
    }
    unused = [name for name in sheet.names if name not in (*role_of, time, sequence)]
    if len(sheets) == 1 and options.time is None:
        stray_times.mention(sheet, time, sequence, role_of, is_training=True)
    table = {"time": time, "time_parts": time_parts, "is_untimed": options.time == "", "sequence": sequence}
    spelling = notation(options)
    return (
        runs,
        declared,
        table | {"unused": unused, "zone": spelling.zone, "missing": spelling.missing, "long": spelling.long},
    )


class Layout(NamedTuple):
    """Which of a table's columns a model reads."""

    columns: dict[str, dict[str, str]]  # by role, the table's name for each of the model's
    time: str | None
    sequence: str | None
    texts: tuple[str, ...] = ()

    def runs(self, *sheets: Sheet) -> list[TableRun]:
        return roles.split_each(sheets, *self)


def model_layout(sheet: Sheet, options: Namespace, fitted: Fitted, wanted: Sequence[str]) -> Layout:
    schema, trained = fitted.schema, _trained(fitted)
    chosen = {role: _matched(sheet, getattr(schema, role).columns, getattr(options, role)) for role in wanted}
    found = {role: roles.special(sheet, getattr(options, role), trained.get(role), role) for role in SPECIAL}
    if found["time"] is None and options.time is None and schema.clock.kind != "numbers":
        time = roles.date_column(sheet, found["sequence"])
        # A year or a clock that training left alone is no time now either.
        is_left = time and schema.clock.kind == "rows" and trained and not timing.holds_dates(sheet, time)
        found["time"] = None if is_left else time
    had = {"time": schema.clock.kind != "rows", "sequence": trained.get("sequence") or fitted.usage.sequences > 1}
    known = [*trained.get("unused", ()), *(name for names in chosen.values() for name in names.values())]
    known += [*schema.states.columns.names, *schema.observations.columns.names, *filter(None, found.values())]
    spelled = set(map(spelling_free, known))
    for role in (role for role in SPECIAL if had[role] and found[role] is None and getattr(options, role) is None):
        for name in sheet.names:
            if spelling_free(name) not in spelled and roles.could_be(role, sheet, name):
                raise InputError(
                    f"the model was trained with a {role} column, and {sheet.source} has none by that name; "
                    f"give --{role} {name} if that is it, or --{role} '' if there is none"
                )
    return Layout(chosen, found["time"], found["sequence"], schema.states.columns.texts)


def by_role(runs: Sequence[TableRun]) -> dict[str, Any]:
    """The runs as a model's methods take them."""
    return {
        role: {source: [run.frames[role][source] for run in runs] for source in first}
        if isinstance(first, dict)
        else [run.frames[role] for run in runs]
        for role, first in runs[0].frames.items()
    }


def _matched(sheet: Sheet, columns: Columns, given: Sequence[str] | None) -> dict[str, str]:
    if not (given or len(columns)):
        return {}
    found = roles.match(sheet, given or (columns.names if columns.is_named else [DEFAULT_PATTERNS[columns.role]]))
    if len(found) != len(columns):
        raise InputError(f"the model takes {len(columns)} {columns.role}, and {sheet.source} gives {len(found)}")
    if set(map(spelling_free, found)) == set(map(spelling_free, columns.names)):
        found = roles.match(sheet, columns.names)
    return dict(zip(columns.names, found, strict=True))


def _pairs(sheet: Sheet, entries: Sequence[str], option: str) -> list[tuple[str, str]]:
    if malformed := [entry for entry in entries if "=" not in entry]:
        raise InputError(f"{option} takes COLUMN=VALUE, not {malformed[0]!r}")
    return [
        (name, value)
        for pattern, value in (entry.rsplit("=", 1) for entry in entries)
        for name in roles.match(sheet, [pattern])
    ]


def number(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{option} needs a number, not {text!r}") from None
