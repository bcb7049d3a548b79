"""The choices of filter that the user has made, checked when they are made."""

import math
from dataclasses import dataclass
from typing import Any

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.arguments import as_count
from kbfilter.embeddings.kernels import Kernel, RadialKernel, require_callable
from kbfilter.models.given import GaussianModel, Likelihood, Simulator
from kbfilter.selection.families import FAMILIES
from kbfilter.selection.family import Family
from kbfilter.selection.settings import PublishedRule

PUBLISHED_RULES = ("kbr", "iw", "kalman")

Rule = str | PublishedRule | type[Family[Any]]


@dataclass(frozen=True)
class Recipe:
    """Refuses any choices that cannot work together, with the reason."""

    rule: Rule
    transition: Simulator | GaussianModel | None
    sensor: Simulator | GaussianModel | Likelihood | None
    kernel: Kernel | None
    memory: tuple[float, ...] | None
    power: float | None
    atoms: int | None
    state_kernel: Kernel | None = None
    season: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        rule = self.rule.name if isinstance(self.rule, PublishedRule) else self.rule
        if not self.families or (isinstance(self.rule, PublishedRule) and rule not in PUBLISHED_RULES):
            names = ", ".join(dict.fromkeys(name for family in FAMILIES for name in family.rules))
            raise InputError(f"rule must be one of {names}, a PublishedRule or a Family, not {rule!r}")
        for name, width in (("kernel", "observation_bandwidth"), ("state_kernel", "state_bandwidth")):
            if (kernel := getattr(self, name)) is not None:
                require_callable(kernel, name)
                if isinstance(kernel, RadialKernel) and kernel.is_fixed and getattr(self.rule, width, None):
                    raise InputError(f"{name} has a bandwidth and the rule has {width}; give only one of the two")
        is_published, has_density = rule in PUBLISHED_RULES, isinstance(self.sensor, GaussianModel | Likelihood)
        refusals = {
            "transition must be a Simulator or a GaussianModel": not isinstance(
                self.transition, Simulator | GaussianModel | None
            ),
            "sensor must be a Simulator, a GaussianModel or a Likelihood": not (
                has_density or isinstance(self.sensor, Simulator | None)
            ),
            f"rule {rule!r} learns its motion from examples, and cannot take a transition": rule
            in ("kalman", "analogue")
            and self.transition,
            f"rule {rule!r} needs example observations, which a Likelihood cannot draw": is_published
            and isinstance(self.sensor, Likelihood),
            "rule 'joint' learns the sensor, so it takes examples or a Simulator, and not a density": rule == "joint"
            and has_density,
            f"a kernel of your choice needs one of the rules auto, decoder, {', '.join(PUBLISHED_RULES)}": (
                self.kernel or self.state_kernel
            )
            and not (is_published or self.asks_for_decoder),
            "a decoder, which a kernel also asks for, takes no transition, sensor density, memory or power": (
                self.asks_for_decoder and (self.transition or has_density or self.memory or self.power)
            ),
            f"memory and power belong to the learned sensor density, which rule {rule!r} has not": is_published
            and (self.memory or self.power),
            "memory needs a learned motion and sensor, as a given one sees only the state": self.memory
            and (self.transition or has_density),
            "memory must be rates above 0 and at most 1": not all(0 < rate <= 1 for rate in self.memory or ()),
            "season must be one or more periods above 1 row": not all(
                1 < period < math.inf for period in self.season or ()
            ),
            "power must be above 0 and at most 1": self.power is not None and not 0 < self.power <= 1,
        }
        for reason in (reason for reason, applies in refusals.items() if applies):
            raise InputError(reason)
        if self.atoms is not None:
            require_within("atoms", as_count(self.atoms, "atoms", 16))

    @property
    def families(self) -> list[type[Family[Any]]]:
        """Those that the rule allows."""
        if isinstance(self.rule, type):
            return [self.rule] if issubclass(self.rule, Family) else []
        name = self.rule.name if isinstance(self.rule, PublishedRule) else self.rule
        return [family for family in FAMILIES if name in family.rules]

    @property
    def asks_for_decoder(self) -> bool:
        """Of the default's families, only the decoder takes a kernel."""
        return self.rule == "decoder" or (self.rule == "auto" and bool(self.kernel or self.state_kernel))

    @property
    def published(self) -> PublishedRule | None:
        if isinstance(self.rule, PublishedRule):
            return self.rule
        return PublishedRule(str(self.rule)) if self.rule in PUBLISHED_RULES else None
