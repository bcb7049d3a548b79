"""The average of several trends. Their errors partly cancel, so it is sharper than the best of them."""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.regression.trend import Trend


@stored("committee")
@dataclass(frozen=True)
class Committee:
    trends: tuple[Trend, ...]
    reads: tuple[Array, ...]  # which of the inputs each trend takes

    def __call__(self, inputs: Array) -> tuple[Array, Array]:
        """As for a `Trend`."""
        answers = [trend(inputs[read]) for trend, read in zip(self.trends, self.reads, strict=True)]
        centre, spread = (np.asarray(sum(parts) / len(parts)) for parts in zip(*answers, strict=True))
        return centre, spread

    @property
    def cost(self) -> float:
        return sum(trend.cost for trend in self.trends)

    def without(self, fold: int) -> "Committee":
        return replace(self, trends=tuple(trend.without(fold) for trend in self.trends))
