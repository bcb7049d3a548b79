"""A few dozen rows are one short episode, so even held-out ones cannot show how wrong the learned models are."""

from dataclasses import replace

from kbfilter.filters.ensemble import Ensemble
from kbfilter.recovery.estimate import Widening

FEWEST, ENOUGH = 10, 100
BROAD_SHARE = 0.4  # with the fewest rows
UNSEEN_VARIANCE = 35.0  # in training variances: ten rows of a slow state may show a sixth of its spread


def widened_for(rows: int, ensemble: Ensemble) -> Ensemble:
    """Wider, and with more belief in states that were never seen, the fewer the training `rows`."""
    if rows >= ENOUGH:
        return ensemble
    doubt, region = min(FEWEST / rows, 1) ** 2, ensemble.region
    shares = (1 - BROAD_SHARE * doubt**2) * ensemble.widening.shares
    shares[:, -1] += BROAD_SHARE * doubt**2
    return replace(
        ensemble,
        widening=Widening((1 + doubt) * ensemble.widening.widths, shares),
        region=replace(region, covariance=(1 + UNSEEN_VARIANCE * doubt) * region.covariance),
    )
