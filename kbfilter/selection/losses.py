"""The held-out losses of the mix that some finalists would make, for comparing one search with another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array, standard_error
from kbfilter.selection.stacking import Evidence, averaging_pays, stack
from kbfilter.selection.trials import Trial


class Losses(NamedTuple):
    """At the scored held-out rows, in the user's units."""

    squares: Array  # (row,) the mean's squared error
    nll: Array  # (row,) minus the log density at the truth

    @classmethod
    def of(cls, finalists: Sequence[Trial]) -> "Losses":
        space = finalists[0].trials.examples.space
        shares = stacked_shares(finalists)
        errors = np.tensordot(shares, [trial.errors for trial in finalists], 1) * space.scale
        densities = shares @ np.exp([trial.logs for trial in finalists])
        return cls((errors**2).sum(1), space.log_volume - np.log(densities))

    @property
    def rmse(self) -> float:
        return float(np.sqrt(self.squares.mean()))

    def ratio_to(self, other: "Losses") -> tuple[float, float]:
        """This RMSE over the other's on the same rows, and its standard error.

        With a and b the squared errors, the log ratio errs as the mean of (a / ā − b / b̄) / 2 does (the delta method).
        """
        own = self.squares + 1e-300
        theirs = other.squares + 1e-300
        ratio = float(np.sqrt(own.mean() / theirs.mean()))
        return ratio, ratio * standard_error(own / own.mean() - theirs / theirs.mean()) / 2


def stacked_shares(finalists: Sequence[Trial]) -> Array:
    """(finalist,) as `fit` would first set them."""
    evidence = Evidence(
        densities=np.array([trial.densities for trial in finalists]),
        errors=np.array([trial.errors for trial in finalists]),
        costs=np.array([trial.member.cost for trial in finalists]),
    )
    return stack(evidence, finalists[0].trials.is_hedged or averaging_pays(evidence))
