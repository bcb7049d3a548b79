"""The choices of filter that the user has made, checked when they are made."""

from dataclasses import dataclass

from kbfilter.core.errors import InputError
from kbfilter.core.limits import require_within
from kbfilter.data.arguments import as_count
from kbfilter.embeddings.kernels import Kernel
from kbfilter.models.given import GaussianModel, Likelihood, Simulator
from kbfilter.selection.settings import PublishedRule

RULES = ("auto", "residual", "analogue")
PUBLISHED_RULES = ("kbr", "iw", "kalman")


@dataclass(frozen=True)
class Recipe:
    """Refuses any choices that cannot work together, with the reason."""

    rule: str | PublishedRule
    transition: Simulator | GaussianModel | None
    sensor: Simulator | GaussianModel | Likelihood | None
    kernel: Kernel | None
    memory: tuple[float, ...] | None
    power: float | None
    atoms: int | None

    def __post_init__(self) -> None:
        rule = self.rule.name if isinstance(self.rule, PublishedRule) else self.rule
        if rule not in (PUBLISHED_RULES if isinstance(self.rule, PublishedRule) else RULES + PUBLISHED_RULES):
            raise InputError(
                f"rule must be one of {', '.join(RULES + PUBLISHED_RULES)} or a PublishedRule, not {rule!r}"
            )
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
            f"a kernel for the observations needs one of the rules {', '.join(PUBLISHED_RULES)}": self.kernel
            and not is_published,
            f"memory and power belong to the learned sensor density, which rule {rule!r} has not": is_published
            and (self.memory or self.power),
            "memory needs a learned motion and sensor, as a given one sees only the state": self.memory
            and (self.transition or has_density),
            "memory must be rates above 0 and at most 1": not all(0 < rate <= 1 for rate in self.memory or ()),
            "power must be above 0 and at most 1": self.power is not None and not 0 < self.power <= 1,
        }
        for reason in (reason for reason, applies in refusals.items() if applies):
            raise InputError(reason)
        if self.atoms is not None:
            require_within("atoms", as_count(self.atoms, "atoms", 16))

    @property
    def published(self) -> PublishedRule | None:
        if isinstance(self.rule, PublishedRule):
            return self.rule
        return PublishedRule(self.rule) if self.rule in PUBLISHED_RULES else None
