"""From the finalists' trials to one calibrated ensemble, and a record of why."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.inference.ensemble import Ensemble, Watch
from kbfilter.inference.filtering import Filter
from kbfilter.recovery.estimate import AS_IS
from kbfilter.tuning.stacking import sparse_shares
from kbfilter.tuning.trials import Trial, Trials

SECOND_FILTER_PRICE = 0.02  # nats a row; another member makes every step slower
STANDBY = 1e-4


@dataclass(frozen=True)
class Candidate:
    name: str
    rmse: float
    nll: float  # NaN where it was dropped on its error alone
    share: float


def mix(finalists: Sequence[Trial], trials: Trials) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """The first finalist is preferred in a tie, and must be a `Filter`."""
    shares = _shares(finalists)
    totals = shares.sum(1)
    filters = [k for k, trial in enumerate(finalists) if isinstance(trial.member, Filter)]
    lead = max(filters, key=lambda k: (totals[k], finalists[k].score))
    if not totals[lead]:
        shares[lead] = STANDBY * _shares([finalists[lead]])[0]
    kept = [lead, *(k for k in np.flatnonzero(totals) if k != lead)]
    ensemble = assemble([finalists[k] for k in kept], shares[kept])
    share_of = {id(finalists[k]): float(share) for k, share in zip(kept, ensemble.shares, strict=True)}
    return ensemble, tuple(_record(trial, share_of.get(id(trial), 0.0)) for trial in trials.tried)


def assemble(members: Sequence[Trial], shares: Array) -> Ensemble:
    """`shares` is (member, variant), and the first member leads."""
    trials, weights = members[0].trials, shares.sum(1)
    examples = trials.examples
    present = np.isfinite(examples.rows.observations[trials.sources]).sum(1)
    watch = Watch.fit(np.concatenate([trace.log_likelihood for trace in members[0].traces]), present)
    return Ensemble(
        tuple(trial.member for trial in members),
        weights / weights.sum(),
        shares / weights[:, None],
        examples.space,
        trials.region,
        watch,
        np.log(examples.observation_space.scale),
    )


def _shares(finalists: Sequence[Trial]) -> Array:
    """(finalist, variant)."""
    densities = np.hstack([trial.densities for trial in finalists])
    owners = np.repeat(np.arange(len(finalists)), len(AS_IS))
    scores = np.array([trial.score - SECOND_FILTER_PRICE * (k > 0) for k, trial in enumerate(finalists)])
    first = int(scores.argmax() * len(AS_IS) + AS_IS.argmax())
    return sparse_shares(densities, first, SECOND_FILTER_PRICE, owners).reshape(len(finalists), -1)


def _record(trial: Trial, share: float) -> Candidate:
    space, known = trial.trials.examples.space, vars(trial)
    score = trial.score if "densities" in known else known.get("rough_score", np.nan)
    rmse = np.sqrt(((trial.errors * space.scale) ** 2).sum(1).mean())
    return Candidate(trial.name, float(rmse), space.log_volume - score, share)
