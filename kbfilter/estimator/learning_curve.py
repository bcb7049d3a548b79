"""Whether more data would help: searches on less and less of each fold, all scored on the same held-out rows.

The rows are those on which `fit` scores its candidates, so they come from every part of the log. One held-out block
would be at the mercy of a single excursion.
"""

from dataclasses import dataclass, field, fields

import numpy as np
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.threads import one_thread
from kbfilter.data.arguments import as_count
from kbfilter.estimator.fitting import contenders
from kbfilter.estimator.running import progress_bar
from kbfilter.estimator.studies import Study
from kbfilter.models.examples import Examples
from kbfilter.selection.losses import Losses
from kbfilter.selection.parts import Parts
from kbfilter.selection.search import search

LEAST_ROWS = 32  # with a state
WORTHWHILE = 0.03  # of the RMSE


@dataclass(frozen=True)
class Shortened(Examples):
    """Some rows of other examples, which keep their folds."""

    original_folds: Array = field(kw_only=True)

    @property
    def folds(self) -> Array:
        return self.original_folds

    @classmethod
    def of(cls, examples: Examples, share: float) -> "Shortened":
        """The first `share` of each fold's rows with a state, and the rows among them."""
        is_kept = np.zeros(len(examples.states), bool)
        for fold in np.unique(examples.folds[examples.known]):
            is_own = examples.folds == fold
            known = examples.known[is_own[examples.known]]
            end = known[int(np.ceil(share * len(known))) - 1] + 1
            is_kept[:end] |= is_own[:end]
        sources = np.flatnonzero(is_kept)
        rows = examples.rows[sources]
        rows.elapsed[np.diff(sources, prepend=-2) > 1] = np.inf
        whole = {own.name: getattr(examples, own.name) for own in fields(examples)}
        whole.update(states=examples.states[sources], rows=rows)
        return cls(**whole, original_folds=examples.folds[sources])


def learning_curve(study: Study, points: int) -> xr.Dataset:
    """See `KernelBayesFilter.learning_curve`."""
    total = len(study.examples.known)
    if total < 2 * LEAST_ROWS:
        raise InputError(f"a learning curve needs at least {2 * LEAST_ROWS} rows with a state, and there are {total}")
    count = min(as_count(points, "points", 2), (total // LEAST_ROWS).bit_length())
    losses: dict[int, Losses] = {}
    with one_thread(), progress_bar("fitting", " candidates") as bar:
        for share in 0.5 ** np.arange(count):
            examples = Shortened.of(study.examples, share)
            trials = study.trials(examples, bar.update)
            try:
                finalists = search(contenders(study.recipe, Parts(examples, study.settings), trials), trials)
            except InputError:
                if len(losses) < 2:
                    raise
                break  # too few rows or classes for this rule
            losses[len(examples.known)] = Losses.of(finalists)
    rows = sorted(losses)
    scores = {"rmse": [losses[size].rmse for size in rows], "nll": [losses[size].nll.mean() for size in rows]}
    curve = xr.Dataset({name: ("rows", values) for name, values in scores.items()}, {"rows": rows})
    if len(units := set(study.schema.states.columns.units)) == 1 and all(units):
        curve["rmse"].attrs["units"] = units.pop()
    return curve.assign_attrs(verdict=_verdict(*losses[rows[-1]].ratio_to(losses[rows[-2]]), *rows[-2:]))


def _verdict(ratio: float, error: float, fewer: int, more: int) -> str:
    """From what the last doubling did to the RMSE, and the standard error of that."""
    gain = 1 - ratio
    change = f"Going from {fewer:,} to {more:,} rows {'cut' if gain > 0 else 'raised'} the RMSE by {abs(gain):.0%}"
    if gain > max(WORTHWHILE, 2 * error):
        return f"{change}, so more data is likely to help."
    if gain + 2 * error > 2 * WORTHWHILE:
        return f"{change}, give or take {2 * error:.0%}, so these rows cannot tell whether more would help."
    return f"{change}, so more of the same data is unlikely to help. Try another channel."
