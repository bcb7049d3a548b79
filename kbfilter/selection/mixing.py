"""From the finalists' trials to one calibrated ensemble, and a record of why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import blocks
from kbfilter.core.tags import stored
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.explanations import diagnosed
from kbfilter.filters.faults.diagnosis import FaultModel
from kbfilter.filters.novelty import Novelty
from kbfilter.filters.protocol import Trace
from kbfilter.models.examples import Examples
from kbfilter.selection.calibration import fit_calibrator, refit_calibrator
from kbfilter.selection.stacking import Evidence, averaging_pays, stack
from kbfilter.selection.trials import Stretch, Trial, Trials

CHUNK = 1024
SCORED = 1200  # rows of new runs
NEW_STEERING = 0.1  # its prior probability


@stored("candidate")
@dataclass(frozen=True)
class Candidate:
    name: str
    rmse: float
    nll: float
    share: float


def mix(finalists: Sequence[Trial], trials: Trials) -> tuple[Ensemble, tuple[Candidate, ...]]:
    records = [(trial.densities, trial.errors, trial.member.cost) for trial in finalists]
    evidence = Evidence(*map(np.array, zip(*records, strict=True)))
    shares = stack(evidence, trials.is_hedged or averaging_pays(evidence))
    others = [k for k, trial in enumerate(finalists) if not trial.member.assumes_steering]
    if others and not shares[others].any():  # held-out rows cannot show how the next run will be steered
        shares *= 1 - NEW_STEERING
        shares[max(others, key=lambda k: finalists[k].score)] = NEW_STEERING
    kept = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    members, examples = [finalists[k] for k in kept], trials.examples
    ensemble = Ensemble(
        tuple(trial.member for trial in members),
        fit_calibrator(members, shares[kept]),
        examples.space,
        trials.region,
        np.log(examples.observation_space.scale),
        FaultModel.fit(examples),
        Novelty.fit(examples, trials.has_given_motion),
    )
    share_of = dict(zip(members, ensemble.calibrator.shares.tolist(), strict=True))
    return ensemble, tuple(_record(trial, share_of.get(trial, 0.0)) for trial in trials.tried)


def calibrated(
    ensemble: Ensemble, candidates: Sequence[Candidate], examples: Examples
) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """Refit the calibrator on new labelled runs. Also returns the members' new records.

    The members have seen none of these rows, so each runs through them whole, as in use.
    """
    trials = Trials(examples, examples, scored=max(SCORED, len(examples.states) // CHUNK + 1))
    chunks = list(blocks(len(examples.rows), 1, CHUNK))
    held = [np.flatnonzero(np.isfinite(examples.states[chunk]).all(1)) for chunk in chunks]
    pairs = zip(chunks, held, strict=True)
    trials.stretches = [Stretch(0, examples.rows[chunk], own, chunk.start + own) for chunk, own in pairs if len(own)]
    trials.region = ensemble.region
    for member, share in zip(ensemble.members, ensemble.calibrator.shares, strict=True):
        trials.tried.append(Trial(min(candidates, key=lambda old: abs(old.share - share)).name, member, trials))
    progress, spaced = ensemble.start(), iter(trials.spaced)
    for chunk, own in zip(chunks, held, strict=True):
        diagnosis, progress = diagnosed(ensemble, progress, examples.rows[chunk])
        traces, progress = ensemble.traced(progress, diagnosis.believing)
        if len(own):
            scored = next(spaced)
            for trial, trace in zip(trials.tried, traces, strict=True):
                trial.add(Trace(trace.cloud[own], trace.log_likelihood[own]), scored)
    calibrator = refit_calibrator(trials.tried, ensemble.calibrator)
    return replace(ensemble, calibrator=calibrator), tuple(map(_record, trials.tried, calibrator.shares.tolist()))


def _record(trial: Trial, share: float) -> Candidate:
    """One that was stopped early is placed beside the best by how the two did on the same rows."""
    space, rows = trial.trials.examples.space, len(trial.errors)
    best = max((other for other in trial.trials.tried if other.is_complete), key=lambda other: other.score)
    own, theirs, whole = (
        ((e * space.scale) ** 2).sum(1).mean() + 1e-300 for e in (trial.errors, best.errors[:rows], best.errors)
    )
    score = trial.score + best.score - best.scores(rows)[0]
    return Candidate(trial.name, float(np.sqrt(own * (whole / theirs))), float(space.log_volume - score), share)
