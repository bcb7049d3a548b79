"""What can be worked out from a fitted model. Each part is found when it is first asked for, and then kept."""

from dataclasses import dataclass
from functools import cached_property

from kbfilter.core.errors import InputError
from kbfilter.core.threads import one_thread
from kbfilter.data.fitted import Fitted
from kbfilter.insight.equations import Equation, find_equations
from kbfilter.insight.explanation import Explanation, law_sections
from kbfilter.insight.members import member_sections
from kbfilter.insight.staleness import Reference
from kbfilter.insight.training_rows import kept_rows


@dataclass(frozen=True)
class Insight:
    fitted: Fitted

    @cached_property
    def equations(self) -> list[Equation]:
        with one_thread():
            return find_equations(self.fitted.schema, kept_rows(self.fitted, "finding the equations"))

    @cached_property
    def reference(self) -> Reference:
        return Reference.fit(self.fitted.schema, kept_rows(self.fitted, "check"))

    def explanation(self) -> Explanation:
        """A model that has no equations says why, and explains the rest."""
        try:
            laws = law_sections(self.equations)
        except InputError as error:
            laws = {"Equations": [f"None: {error}."]}
        with one_thread():
            sections = {"Learned from": [f"{self.fitted.usage}."]} | laws | member_sections(self.fitted)
        return Explanation({title: lines for title, lines in sections.items() if lines})
