"""A law for each state's next value and for each channel's reading, in the user's names and units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from kbfilter.core.arrays import Array
from kbfilter.data.schema import Role, Schema
from kbfilter.embeddings.classes import nearest_class
from kbfilter.embeddings.space import wrap
from kbfilter.insight.laws import CONSTANT_BAR, Input, Law, find_law, term_name
from kbfilter.insight.training_rows import run_numbers
from kbfilter.models.kept import KeptRows
from kbfilter.regression.products import winding_numbers

SQUARE_TOLERANCE = 1.05  # times the error of the plain law, up to which a shorter law of the square is preferred


@dataclass(frozen=True)
class Equation:
    target: str
    kind: Literal["motion", "sensor"]
    unit: str
    law: Law  # of what the `exact` terms leave: for a state, its change
    exact: dict[str, float] = field(default_factory=dict)  # coefficients that were not estimated, by term

    def table(self) -> pd.DataFrame:
        """By term: `coefficient`, `sd`, and `size`, which is how much of the target's variation it makes."""
        law = self.law
        columns = {"coefficient": law.coefficients, "sd": law.errors, "size": law.sizes}
        table = pd.DataFrame(columns, [term_name(term) for term in law.terms])
        for term, coefficient in self.exact.items():
            if term not in table.index:
                table = pd.concat([pd.DataFrame(0.0, [term], table.columns), table])
            table.loc[[term], "coefficient"] += coefficient
            table.loc[[term], "size"] = np.inf
        is_noise = (table.index == "1") & (abs(table["coefficient"]) < CONSTANT_BAR * table["sd"]) & bool(self.exact)
        return table[~is_noise]


def find_equations(schema: Schema, kept: KeptRows) -> list[Equation]:
    """The states' first, and then the channels'. A discrete state has none."""
    states = _inputs(schema.states, kept.states, 0)
    controls = _inputs(schema.controls, kept.controls, len(states))
    return [*_motion(schema.states, kept, states, controls), *_sensors(schema, kept, states, controls)]


def as_frame(equations: Sequence[Equation]) -> pd.DataFrame:
    """Indexed by (target, term). The attribute `unexplained` has each target's share of variance that is left."""
    tables = [equation.table() for equation in equations]
    pairs = [(equation.target, term) for equation, table in zip(equations, tables, strict=True) for term in table.index]
    values = np.concatenate([np.zeros((0, 2)), *(table[["coefficient", "sd"]] for table in tables)])
    frame = pd.DataFrame(values, pd.MultiIndex.from_tuples(pairs, names=["target", "term"]), ["coefficient", "sd"])
    frame.attrs["unexplained"] = {equation.target: equation.law.unexplained for equation in equations}
    return frame


def _inputs(role: Role, standard: Array, first_column: int) -> list[Input]:
    """An angle gives its cosine and its sine, and a discrete state a flag for each class but the first."""
    space = role.space
    values = space.restore(standard.astype(float))
    named: list[tuple[str, Array]] = []
    for j, name in enumerate(role.columns.names):
        if space.angles[j]:
            radians = values[:, j] / space.scale[j]
            named += [(f"cos({name})", np.cos(radians)), (f"sin({name})", np.sin(radians))]
        elif space.is_discrete[j]:
            places = np.where(np.isnan(values[:, j]), np.nan, nearest_class(space.classes[j], standard[:, j]))
            for place, label in enumerate(role.columns.classes[j][1:], 1):
                named.append((f"({name}={label})", 1 - np.sign(abs(places - place))))
        else:
            named.append((name, values[:, j]))
    return [Input(name, own, column) for column, (name, own) in enumerate(named, first_column)]


def _motion(role: Role, kept: KeptRows, states: list[Input], controls: list[Input]) -> Iterator[Equation]:
    """x' = x + f(x, u) over one step. A move that took τ steps gives (x' − x) / τ, and has the weight τ."""
    space = role.space
    runs = run_numbers(kept.elapsed)
    steps = np.where(np.isinf(kept.elapsed), np.nan, kept.elapsed).astype(float)
    path = kept.states.astype(float)
    changes = space.difference(path, np.roll(path, 1, 0)) * space.scale / steps[:, None]
    before = [replace(one.delayed(1, runs), delay=0) for one in states]
    for j in np.flatnonzero(~space.is_discrete):
        name = role.columns.names[j]
        if law := find_law(changes[:, j], [*before, *controls], runs, steps):
            yield Equation(name, "motion", role.columns.units[j], law, {name: 1.0})


def _sensors(schema: Schema, kept: KeptRows, states: list[Input], controls: list[Input]) -> Iterator[Equation]:
    """y = h(x, u). A channel that causes the state comes before it, so later states are tried too."""
    role = schema.observations
    runs = run_numbers(kept.elapsed)
    inputs = [*(replace(one, may_lead=True) for one in states), *controls]
    even = np.ones(len(runs))
    readings = role.space.restore(kept.observations.astype(float))
    for j, name in enumerate(role.columns.names):
        label = f"{name} (reading)" if name in schema.states.columns.names else name
        target, exact = _unwound(schema, kept, j) if role.space.angles[j] else (readings[:, j], {})
        if not (law := find_law(target, inputs, runs, even)):
            continue
        unit = role.columns.units[j]
        if not role.space.angles[j] and (square := _law_of_square(target, law, inputs, runs)):
            yield Equation(f"{label}*{label}", "sensor", unit and f"({unit})²", square)
        else:
            yield Equation(label, "sensor", unit, law, exact)


def _unwound(schema: Schema, kept: KeptRows, channel: int) -> tuple[Array, dict[str, float]]:
    """An angle's readings less the angles that it turns with, as a compass does with the heading; and those terms."""
    states = schema.states
    readings = schema.observations.space
    path = states.space.restore(kept.states.astype(float)) / states.space.scale
    radians = readings.restore(kept.observations.astype(float))[:, channel] / readings.scale[channel]
    radians[np.isnan(path).any(1)] = np.nan
    if np.isfinite(radians).sum() < 2:
        return radians, {}
    turns = winding_numbers(path.T, states.space.angles, radians[None], np.ones(1, bool))[0]
    rest = radians - path @ turns
    middle = np.angle(np.nansum(np.exp(1j * rest)))
    slopes = turns * readings.scale[channel] / states.space.scale
    exact = {name: float(slope) for name, slope in zip(states.columns.names, slopes, strict=True) if slope}
    return (middle + wrap(rest - middle)) * readings.scale[channel], exact


def _law_of_square(target: Array, plain: Law, inputs: list[Input], runs: Array) -> Law | None:
    """A distance is no sum of products, and its square is. It is used where it is shorter and as good."""
    if all(len(term) < 2 for term in plain.terms) or np.nanquantile(target, 0.01) <= 0:
        return None
    squares = target**2
    law = find_law(squares, inputs, runs, 1 / (squares + 0.1 * np.nanmean(squares)))
    if law is None or len(law.terms) >= len(plain.terms):
        return None
    errors = target - np.sqrt((squares - law.residuals).clip(0))
    return law if np.nanmean(abs(errors)) < SQUARE_TOLERANCE * np.nanmean(abs(plain.residuals)) else None
