"""Laws and delays in plain words, and the text that `explain` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from kbfilter.data.columns import some_of
from kbfilter.insight.equations import Equation

MOST_LINES = 16  # of a section
MOST_TERMS = 10
NO_LAW = 0.9  # the share of the variance left, above which a law is not worth reading
CLEAR_DELAY = 0.5  # and above which its delays may only stand in for something else


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as text, and shows as HTML in a notebook. `sections` has every line under each heading."""

    sections: dict[str, list[str]]

    def __repr__(self) -> str:
        return "\n\n".join("\n  ".join([title, *lines]) for title, lines in self._shown.items())

    def _repr_html_(self) -> str:
        return "\n".join(
            f"<h4>{escape(title)}</h4>\n<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"
            for title, lines in self._shown.items()
        )

    @property
    def _shown(self) -> dict[str, list[str]]:
        return {
            title: lines
            if len(lines) <= MOST_LINES + 1
            else [*lines[:MOST_LINES], f"and {len(lines) - MOST_LINES} more"]
            for title, lines in self.sections.items()
        }


def amount(value: float, unit: str = "") -> str:
    return f"{float(f'{value:.3g}'):g} {unit}".rstrip()


def rows(count: float) -> str:
    return f"{count:,.0f} row" + "s" * (round(count) != 1)


def law_sections(equations: Sequence[Equation]) -> dict[str, list[str]]:
    sections = {}
    for kind, title in (("motion", "How the state moves in one step"), ("sensor", "What the channels read")):
        own = [equation for equation in equations if equation.kind == kind]
        lines = [_spelled(equation) for equation in own if _is_law(equation)]
        if lawless := [equation.target for equation in own if not _is_law(equation)]:
            subject = "the change in " * (kind == "motion") + some_of(lawless)
            lines.insert(0, f"No short law explains a tenth of {subject}.")
        sections[title] = lines
    sections["Delays"] = [line for equation in equations for line in _delays(equation)]
    return sections


def _is_law(equation: Equation) -> bool:
    """A compass that is the heading plus noise is a law, though nothing of the rest is explained."""
    return equation.law.unexplained < NO_LAW or (equation.kind == "sensor" and bool(equation.exact))


def _spelled(equation: Equation) -> str:
    """Such as "next T = (29.0 ± 0.2) + (0.900 ± 0.001) T; leaves ± 0.05 K, 2% of the variance of its change"."""
    table = equation.table()
    shown = table[table["size"].rank(method="first", ascending=False) <= MOST_TERMS]
    parts = []
    for term, own in shown.iterrows():
        factor = _with_error(abs(own["coefficient"]), own["sd"])
        words = [factor] if term == "1" else [str(term)] if factor == "1" else [factor, str(term)]
        parts.append(" ".join(["-" if own["coefficient"] < 0 else "+", *words]))
    if hidden := len(table) - len(shown):
        parts.append(f"+ {hidden} smaller term" + "s" * (hidden > 1))
    law, is_motion = equation.law, equation.kind == "motion"
    formula = f"{'next ' * is_motion}{equation.target} = {' '.join(parts).removeprefix('+ ')}"
    if not law.residual_sd:
        return f"{formula}, exactly"
    leaves = f"{formula}; leaves ± {amount(law.residual_sd, equation.unit)}"
    if equation.exact and not is_motion:
        return leaves
    share = f"{float(f'{100 * law.unexplained:.2g}'):g}%" if law.unexplained > 1e-4 else "under 0.01%"
    return f"{leaves}, {share} of {'the variance of its change' if is_motion else 'its variance'}"


def _with_error(value: float, error: float) -> str:
    """To the error's first figure, with at least two of the value's and at most six."""
    if not (value and error > 1e-6 * value):
        return f"{value:.6g}"
    exponent = math.floor(math.log10(value))
    power = exponent if abs(exponent) > 4 else 0
    last = min(math.floor(math.log10(float(f"{error:.0e}"))), exponent - 1)
    decimals = max(power - last, 0)
    return f"({value / 10**power:.{decimals}f} ± {error / 10**power:.{decimals}f})" + f"e{power}" * bool(power)


def _delays(equation: Equation) -> list[str]:
    """For each input that comes late or early, the delay of its largest such term."""
    law, lines = equation.law, {}
    if law.unexplained > CLEAR_DELAY:
        return []
    for place in law.sizes.argsort():
        for factor in (factor for factor in law.terms[place] if factor.delay):
            if factor.delay < 0:
                line = f"{equation.target} comes {rows(-factor.delay)} before {factor.name}, as a cause would."
            elif equation.kind == "motion" and factor.name == equation.target:
                line = f"{factor.name} depends on its earlier values too, so it has a hidden state, such as a velocity."
            else:
                line = f"{factor.name} reaches {equation.target} {rows(factor.delay)} late."
            lines[factor.name] = line
    return list(lines.values())
