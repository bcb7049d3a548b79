"""Let the mix follow the day, by how well each member has lately foreseen the readings.

A member's misfit is the running average of the nats per channel by which its log likelihood falls short of what it
scored on held-out rows. Members that misfit more than the others lose share (dynamic model averaging; Raftery, Kárný
and Ettler 2010). When they all misfit, the day is harder than training was, and every density widens (adaptive
inflation; Anderson 2007). A row costs O(members).
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.filters.monitor import OUTLIER, Monitor

RATE = 0.02
KEENNESS, MOST_CONTRAST = 0.5, 2.0  # a log share moves by the first for each held-out spread, up to so many spreads
INFLATION, MOST_INFLATION = 2.0, 2.5  # the widths grow by the first for each nat per channel


@stored("adaptation")
@dataclass(frozen=True)
class Adaptation:
    usual: Array  # (member,) the held-out log likelihood per channel; NaN where it has none
    spread: float  # of one row's, per root of the channels present
    contrast: float = math.inf  # the held-out spread of a member's misfit about the members' mean
    slack: float = math.inf  # the misfit that chance explains

    @classmethod
    def fit(cls, log_likelihoods: Array, present: Array, margin: float) -> "Adaptation | None":
        """From held-out rows (member, row). The slack is `margin` spreads of their misfit."""
        has_one = np.isfinite(log_likelihoods).all(1)
        monitors = [Monitor.fit(own, present) for own in log_likelihoods[has_one]]
        if not monitors or math.isinf(spread := float(np.mean([monitor.spread for monitor in monitors]))):
            return None
        usual = np.full(len(log_likelihoods), np.nan)
        usual[has_one] = [monitor.usual for monitor in monitors]
        blind = cls(usual, spread)
        misfits = blind.run(blind.start(), log_likelihoods, present, np.ones(log_likelihoods.T.shape))[2][:, has_one]
        common = misfits.mean(1, keepdims=True)
        # Near twins differ by almost nothing, which must not make any difference look large.
        contrast = max((misfits - common).std(), 0.05 * common.std()) + 1e-9
        return cls(usual, spread, float(contrast), margin * float(common.std()))

    def start(self) -> Array:
        return np.zeros(len(self.usual))

    def select(self, members: list[int]) -> "Adaptation":
        return replace(self, usual=self.usual[members])

    def run(self, start: Array, log_likelihoods: Array, present: Array, shares: Array) -> tuple[Array, Array, Array]:
        """New `shares` (row, member), what the widths are multiplied by (row,), and the misfits (row, member)."""
        settings = self.spread, self.contrast, self.slack
        return _adapt(plain(start), plain(log_likelihoods), plain(present), plain(shares), self.usual, *settings)


@compiled
def _adapt(
    start: Array, log_likelihoods: Array, present: Array, shares: Array,
    usual: Array, spread: float, contrast: float, slack: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    adapted, inflation, misfits = shares.copy(), np.ones(len(shares)), np.zeros(shares.shape)
    for row in range(len(shares)):
        common, judged, before, after, weighted = 0.0, 0, 1e-300, 1e-300, 0.0
        for k in range(len(usual)):
            misfit = usual[k] - log_likelihoods[k, row] / present[row]
            most = OUTLIER * spread / math.sqrt(present[row])  # so that one wild reading decides nothing
            misfit = min(max(misfit, -most / 2), most) if present[row] and not math.isnan(misfit) else 0.0
            misfits[row, k] = (1 - RATE) * (misfits[row - 1, k] if row else start[k]) + RATE * misfit
            common, judged = common + misfits[row, k], judged + (usual[k] == usual[k])
        for k in range(len(usual)):
            if usual[k] == usual[k]:
                excess = (misfits[row, k] - common / judged) / contrast
                adapted[row, k] *= math.exp(-KEENNESS * min(max(excess, -MOST_CONTRAST), MOST_CONTRAST))
                before, after = before + shares[row, k], after + adapted[row, k]
                weighted += adapted[row, k] * misfits[row, k]
        for k in range(len(usual)):
            if usual[k] == usual[k]:
                adapted[row, k] *= before / after
        # Their misfit says half as much about a member that has no model of the readings.
        growth = min(1 + INFLATION * max(weighted / after - slack, 0.0), MOST_INFLATION)
        inflation[row] = growth ** ((1 + min(before, 1.0)) / 2)
    return adapted, inflation, misfits
