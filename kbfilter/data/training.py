"""From the user's training runs to a schema and clean examples, with an account of what was set aside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.limits import LONGEST_GAP, require_within
from kbfilter.core.tags import stored
from kbfilter.data.bursts import without_bursts
from kbfilter.data.clock import Clock, Ticks
from kbfilter.data.columns import ANY, Columns, Missing, with_every_column
from kbfilter.data.resampling import on_one_grid
from kbfilter.data.schema import Role, Schema
from kbfilter.data.sequences import Run
from kbfilter.data.splitting import ticks_of
from kbfilter.data.wild import are_counts, wild_cells, winsorised
from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import Space
from kbfilter.models.examples import Examples
from kbfilter.selection.thresholds import MOST_CLASSES

LEAST_ROWS, LEAST_SERIES_ROWS = 8, 4
EMPTY_ROWS = 20_000  # room for gaps, however short the data
SIZE_LIMITS = {"states": "state coordinates", "observations": "observation channels", "controls": "controls"}

Periods = Mapping[str | int, float] | None
Bounds = Mapping[str | int, tuple[float | None, float | None]] | None
Discrete = Sequence[str | int] | str | int | None


@dataclass(frozen=True)
class Declared:
    """What the user has said about the columns."""

    periodic: Periods = None
    bounds: Bounds = None
    periodic_observations: Periods = None
    missing: Missing = None
    periodic_controls: Periods = None
    discrete: Discrete = None
    extra_controls: int = 0  # taken by a given transition, though absent from training
    is_series: bool = False  # the observations stand in for the states


@stored("usage")
@dataclass(frozen=True)
class Usage:
    """How much of the training data `fit` could use."""

    sequences: int
    rows: int
    rows_used: int
    transitions: int
    set_aside: dict[str, int]

    def __str__(self) -> str:
        aside = "".join(f"; {reason}: {count:,}" for reason, count in self.set_aside.items())
        runs = f"{self.sequences:,} sequence" + "s" * (self.sequences != 1)
        return f"{self.rows_used:,} of {self.rows:,} rows and {self.transitions:,} transitions in {runs}{aside}"


def read_training(runs: Sequence[Run], declared: Declared, ordered: bool = True) -> tuple[Schema, Examples, Usage]:
    total = sum(map(len, runs))
    require_within("training rows", total)
    runs = [run for run in runs if len(run)]
    least = LEAST_SERIES_ROWS if declared.is_series else LEAST_ROWS
    if total < least:
        raise InputError(f"fitting needs at least {least} rows, with time first, and there are {total}")
    runs = with_every_column(runs)
    columns = _columns(runs, declared)
    periods = {
        "states": _periods(columns["states"], declared.periodic, "periodic"),
        "observations": _periods(columns["observations"], declared.periodic_observations, "periodic_observations"),
        "controls": _periods(columns["controls"], declared.periodic_controls, "periodic_controls"),
    }
    runs = on_one_grid(runs, columns, periods)
    total = sum(map(len, runs))
    runs = without_bursts(runs, columns) if ordered else runs
    values = {role: np.concatenate([known.read(run) for run in runs]) for role, known in columns.items()}
    bounds = _bounds(columns["states"], declared.bounds, periods["states"])
    is_discrete = _discrete(columns["states"], periods["states"], bounds)
    set_aside = _clean(values, periods, bounds, is_discrete, declared.is_series)
    if merged := total - len(values["states"]):
        set_aside["rows merged with one just before"] = merged
    if (used := int(np.isfinite(values["states"][:, 0]).sum())) < least:
        reasons = "".join(f"; {reason}: {count}" for reason, count in set_aside.items())
        raise InputError(f"fitting needs at least {least} rows with a whole state, and there are {used}{reasons}")

    usual = {role: winsorised(table) for role, table in values.items()} if declared.is_series else values
    spaces = {role: Space.around(usual[role], periods[role], bounds if role == "states" else None) for role in values}
    spaces["states"] = columns["states"].discretised(spaces["states"])
    counts = are_counts(values["observations"]) & np.isnan(periods["observations"])
    readings = spaces["observations"]
    spaces["observations"] = replace(
        readings, centre=readings.centre * ~counts, scale=np.where(counts, 1, readings.scale)
    )
    roles = {role: Role(columns[role], spaces[role]) for role in values}
    clock = Clock.fit(runs, declared.is_series) if ordered else Clock("rows", 1.0)
    ticks = _ticks(clock, runs) if ordered else Ticks(np.full(total, np.inf), np.arange(total))
    states, observations, controls = (ticks.spread(roles[role].standardise(values[role])) for role in roles)
    rows = Rows(observations, controls, ticks.elapsed, np.arange(len(states)), shifts=ticks.shifts)
    if extra := declared.extra_controls * (not controls.shape[1]):
        roles["controls"] = Role(Columns.numbered(extra, "controls"), Space.around(np.zeros((1, extra))))
        rows = replace(rows, controls=np.full((len(rows), extra), np.nan))
    examples = Examples(
        states, rows, spaces["states"], spaces["observations"], counts, control_angles=roles["controls"].space.angles
    )
    usage = Usage(len(runs), total, used, len(examples.arrivals), set_aside)
    return Schema(roles["states"], roles["observations"], roles["controls"], clock), examples, usage


def read_examples(runs: Sequence[Run], schema: Schema) -> Examples:
    """New labelled runs in the units of a model that is already fitted."""
    states, parts = [], []
    for run in filter(len, runs):
        inputs = run.without_truth()
        ticks = ticks_of(schema.clock, inputs)
        parts.append(schema.rows(schema.cells(inputs), ticks))
        shown = ticks.shown if inputs.shown is None else ticks.shown[inputs.shown]
        states.append(ticks._replace(shown=shown).spread(schema.truth(run)))
    if (count := sum(int(np.isfinite(own).all(1).sum()) for own in states)) < 4 * LEAST_ROWS:
        raise InputError(f"calibrating needs at least {4 * LEAST_ROWS} rows with a whole state, and there are {count}")
    columns = ("observations", "controls", "elapsed", "numbers")
    observations, controls, elapsed, numbers = (np.concatenate([getattr(p, name) for p in parts]) for name in columns)
    rows = Rows(observations, controls, elapsed, numbers, is_split=any(part.is_split for part in parts))
    truth, readings = np.concatenate(states), schema.observations.space
    truth[np.isnan(truth).any(1)] = np.nan
    counts = (readings.centre == 0) & (readings.scale == 1)
    return Examples(truth, rows, schema.states.space, readings, counts, control_angles=schema.controls.space.angles)


def _columns(runs: Sequence[Run], declared: Declared) -> dict[str, Columns]:
    columns = {}
    for role, limit in SIZE_LIMITS.items():
        table = runs[0].tables.get(role)
        require_within(limit, table.values.shape[1] if table else 0, "Time must be the first axis")
        columns[role] = Columns.of(table, role) if table else Columns.numbered(0, role)
        if table and declared.missing is not None and not (declared.is_series and role == "states"):
            finite = replace(
                _classed(columns[role], runs, declared), sentinels=((np.inf, -np.inf),) * len(columns[role])
            )  # these may be codes
            whole = replace(table, values=np.concatenate([finite.read(run) for run in runs]))
            columns[role] = Columns.of(whole, role, declared.missing)
        if table and role != "controls" and not len(columns[role]):
            raise InputError(f"the {role} have no columns")
    columns["states"] = _classed(columns["states"], runs, declared)
    if declared.is_series:
        columns["states"] = replace(columns["observations"], role="states")
    for name in declared.missing if isinstance(declared.missing, Mapping) else ():
        if name != ANY and not any(name in known.names for known in columns.values()):
            raise InputError(f"missing names {name!r}, which is not a column")
    return columns


def _classed(columns: Columns, runs: Sequence[Run], declared: Declared) -> Columns:
    if columns.role != "states" or declared.discrete is None:
        return columns
    keys = [declared.discrete] if isinstance(declared.discrete, str | int) else list(declared.discrete)
    if keys and declared.is_series:
        raise InputError("discrete names true states, and a plain series has none")
    return columns.with_classes(keys, runs)


def _discrete(columns: Columns, periods: Array, bounds: Array) -> Array:
    """Which states are discrete."""
    counts = np.array([len(columns.codes(j)) for j in range(len(columns))])
    if (clashes := (counts > 0) & (np.isfinite(periods) | np.isfinite(bounds).any(1))).any():
        raise InputError(f"{columns.names[clashes.argmax()]!r} is discrete, so it cannot be periodic or bounded")
    if (combinations := counts.clip(1).prod(dtype=float)) > MOST_CLASSES:
        raise InputError(f"the discrete states have {combinations:.0f} classes in all, and the most is {MOST_CLASSES}")
    return counts > 0


def _periods(columns: Columns, declared: Periods, setting: str) -> Array:
    periods = np.full(len(columns), np.nan)
    for key, period in (declared or {}).items():
        if not 0 < period < np.inf:
            raise InputError(f"the period of {key!r} must be a positive number, not {period}")
        periods[columns.position(key, setting)] = period
    return periods


def _bounds(columns: Columns, declared: Bounds, periods: Array) -> Array:
    bounds = np.tile([-np.inf, np.inf], (len(columns), 1))
    for key, ends in (declared or {}).items():
        position = columns.position(key, "bounds")
        if is_pair := np.array(ends, object).shape == (2,):
            bounds[position] = [-np.inf if ends[0] is None else ends[0], np.inf if ends[1] is None else ends[1]]
        if not (is_pair and bounds[position, 0] < bounds[position, 1]):
            raise InputError(f"the bounds of {key!r} must be (low, high) with low < high, not {ends}")
        if np.isfinite(periods[position]):
            raise InputError(f"{key!r} cannot be both periodic and bounded")
    return bounds


def declared_space(points: Array, columns: Columns, periodic: Periods, bounds: Bounds) -> Space:
    periods = _periods(columns, periodic, "periodic")
    return Space.around(points, periods, _bounds(columns, bounds, periods))


def _clean(
    values: dict[str, Array], periods: dict[str, Array], bounds: Array, is_discrete: Array, is_series: bool
) -> dict[str, int]:
    """Blank what cannot be used, in place, and count it."""
    states = values["states"]
    is_incomplete = np.isnan(states).any(1)
    is_outside = ((states < bounds[:, 0]) | (states > bounds[:, 1])).any(1) & ~is_incomplete
    states[is_incomplete | is_outside] = np.nan
    if is_series:  # its own fit weighs the far values, as only that knows the seasons
        wild = {role: np.zeros(table.shape, bool) for role, table in values.items()}
    else:
        wild = wild_cells(values, {role: np.isfinite(own) for role, own in periods.items()}, is_discrete)
    states[wild["states"].any(1)] = np.nan
    for role in ("observations", "controls"):
        values[role][wild[role]] = np.nan
    counts = {
        "rows with no whole state": is_incomplete.sum(),
        "rows outside the bounds": is_outside.sum(),
        "rows with a wild state": wild["states"].any(1).sum(),
        "wild readings": wild["observations"].sum(),
        "wild controls": wild["controls"].sum(),
    }
    return {reason: int(count) for reason, count in counts.items() if count}


def _ticks(clock: Clock, runs: Sequence[Run]) -> Ticks:
    """The runs end to end. Gaps become empty rows, shortest first, while there is room; the rest start a run afresh."""
    gaps = np.sort(np.concatenate([clock.steps(run)[0] for run in runs])) - 1
    too_long = gaps[gaps.cumsum() > max(EMPTY_ROWS, 3 * len(gaps))]
    parts = [clock.ticks(run, longest=int(too_long.min(initial=LONGEST_GAP + 1)) - 1) for run in runs]
    starts = np.cumsum([0, *(len(part.elapsed) for part in parts)])
    require_within("rows in one call, counting those in gaps", starts[-1])
    shown = [part.shown + start for part, start in zip(parts, starts, strict=False)]
    shifts = np.concatenate([part.shifts for part in parts if part.shifts is not None]) if clock.zone else None
    return Ticks(np.concatenate([part.elapsed for part in parts]), np.concatenate(shown), shifts=shifts)
