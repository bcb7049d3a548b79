"""All that `fit` learns, and all that a tracker remembers."""

from dataclasses import dataclass

from kbfilter.core.tags import stored
from kbfilter.data.clock import Moment
from kbfilter.data.schema import Schema
from kbfilter.data.training import Usage
from kbfilter.filters.ensemble import Ensemble, Progress
from kbfilter.selection.baselines import KalmanDecoder
from kbfilter.selection.mixing import Candidate


@stored("fitted")
@dataclass(frozen=True)
class Fitted:
    schema: Schema
    ensemble: Ensemble
    baseline: KalmanDecoder
    usage: Usage
    candidates: tuple[Candidate, ...]
    settings: str  # JSON, as recorded in every file
    seed: int


@stored("position")
@dataclass(frozen=True)
class Position:
    """Where a tracker has got to."""

    progress: Progress
    ticks: int = 0  # rows so far, counting those in gaps
    rows: int = 0
    step: float | None = None  # in the run's own time labels
    recent: Moment | None = None
