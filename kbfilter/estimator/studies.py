"""Labelled runs, read as `fit` reads them, for the calls that compare many fits on the same held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kbfilter.core.errors import InputError
from kbfilter.data.recipe import Recipe
from kbfilter.data.schema import Schema
from kbfilter.data.sequences import Run
from kbfilter.data.training import Declared, read_training
from kbfilter.estimator.fitting import completed, standard_settings
from kbfilter.models.examples import Examples
from kbfilter.selection.settings import Settings
from kbfilter.selection.trials import Trials


@dataclass(frozen=True)
class Study:
    recipe: Recipe
    schema: Schema
    examples: Examples
    settings: Settings

    @classmethod
    def of(cls, runs: Sequence[Run], recipe: Recipe, declared: Declared, seed: int) -> "Study":
        if "states" not in runs[0].tables or len(runs[0].tables) < 2:
            raise InputError("this needs true states, beside observations or controls")
        runs, declared = completed(runs, recipe, declared, True, seed)
        schema, examples, _ = read_training(runs, declared)
        if recipe.transition and recipe.transition.timed:
            schema = replace(schema, clock=schema.clock.measuring())
        return cls(recipe, schema, examples, standard_settings(recipe, schema, examples, seed))

    def trials(self, learned_from: Examples, on_trial: Callable[[], object]) -> Trials:
        """For candidates that learn from some of the examples, and are scored on them all."""
        has_given_motion = bool(self.recipe.transition)
        return Trials(learned_from, self.examples, on_trial=lambda _: on_trial(), has_given_motion=has_given_motion)
