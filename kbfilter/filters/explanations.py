"""Filter the rows under each explanation of odd readings, and mix the posteriors by Bayes' rule.

    p(x_t | y) = (1 − w_t) p(x_t | y, the readings are right) + w_t p(x_t | y, the sensor is at fault)
    logit w_t = logit P(fault | the readings alone) + Σ log [p(z_s | fault, y_<s) / p(z_s | right, y_<s)]

The z_s are the readings that both explanations accept, so a channel that the others contradict stops counting. Where
nothing can tell, the posterior holds both. The second filter exists only during a dispute: it branches off when one
begins, and a little after it ends the likelier branch goes on alone (multiple hypothesis tracking; Reid 1979).
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.ensemble import Dispute, Ensemble, Progress, suspect_diagnostics
from kbfilter.filters.faults.diagnosis import Diagnosis, View
from kbfilter.recovery.estimate import Pending

AFTERMATH = 30  # observed rows after a dispute, in which the two branches still differ
PROBE = 4  # the undisputed readings are scored on one row in so many, as neighbouring rows say much the same
MOST_PER_PROBE, MOST_EVIDENCE = 3.0, 8.0  # nats; a fault may come or go during a dispute
WHILE_LOST = 0.2  # nats for each disputed reading that a filter which believes it cannot follow
SUSPECT = 0.25  # the probability from which a fault is reported


class Weighed(NamedTuple):
    """Consecutive rows that are all within one dispute, or all outside any."""

    estimate: Pending
    progress: Progress  # after them
    prior: Array  # (row,) the log odds of a fault from the readings alone; outside a dispute, ±∞ for how the last ended
    evidence: Array  # (row,) what the filters have added to them


def run(ensemble: Ensemble, progress: Progress, rows: Rows) -> tuple[list[Pending], Progress]:
    """The estimates, in consecutive parts, and where the run has then got to."""
    diagnosis, progress = diagnosed(ensemble, progress, rows)
    parts = list(weighed(ensemble, progress, rows, diagnosis))
    return [part.estimate for part in parts], parts[-1].progress


def diagnosed(ensemble: Ensemble, progress: Progress, rows: Rows) -> tuple[Diagnosis, Progress]:
    """The two views of the rows, and `progress` with what it knows of the sensors moved on."""
    model, state, offsets = ensemble.faults, progress.faults, progress.offsets
    if model is None or state is None:
        return Diagnosis(View(rows), View(rows)), progress
    estimated = None
    if offsets and ensemble.sensing and not (rows.known is None and offsets.bank is None):
        jumps = model.jumps(state, rows)
        estimated, offsets = offsets.run(rows, jumps, ensemble.sensing, ensemble.region.states, ensemble.space)
    diagnosis, state = model.run(state, rows, estimated)
    return diagnosis, replace(progress, faults=state, offsets=offsets)


def weighed(ensemble: Ensemble, progress: Progress, rows: Rows, diagnosis: Diagnosis) -> Iterator[Weighed]:
    believing, doubting, chances = diagnosis
    verdict = -np.inf
    if chances is None and progress.dispute is None:
        yield Weighed(*ensemble.run(progress, rows, believing), np.full(len(rows), verdict), np.zeros(len(rows)))
        return
    chances = np.zeros(rows.observations.shape) if chances is None else chances
    observed = np.isfinite(rows.observations).any(1).cumsum()
    last_disputed = np.where(chances.any(1), observed, -progress.dispute.quiet if progress.dispute else -np.inf)
    quiet = observed - np.maximum.accumulate(last_disputed)
    is_open = quiet <= AFTERMATH
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(is_open)) + 1, len(rows)]):
        own = slice(start, stop)
        if is_open[start]:
            within = Diagnosis(believing[own], doubting[own], chances[own])
            part = _both(ensemble, progress, rows[own], within, int(quiet[stop - 1]))
        else:
            if progress.dispute:
                verdict = np.inf if progress.dispute.weight > 0.5 else -np.inf
                progress = progress.settled()
            outcome = ensemble.run(progress, rows[own], believing[own])
            part = Weighed(*outcome, np.full(stop - start, verdict), np.zeros(stop - start))
        progress = part.progress
        yield part


def mixed(believed: Pending, doubted: Pending, weights: Array, doubting: View) -> Pending:
    """With these `weights` (row,) on the second. The diagnostics are those of the likelier."""
    is_doubted = weights > 0.5
    recorded = {name: np.where(is_doubted, doubted.recorded[name], own) for name, own in believed.recorded.items()}
    for name, values in suspect_diagnostics(doubting).items():
        recorded[name] = np.where(weights > SUSPECT, values, recorded[name])
    return replace(believed.mixed_with(doubted, weights), recorded=recorded)


def _both(ensemble: Ensemble, progress: Progress, rows: Rows, diagnosis: Diagnosis, quiet: int) -> Weighed:
    """Rows within one dispute, the last `quiet` observed ones of which had nothing disputed."""
    believing, doubting, chances = diagnosis
    assert chances is not None
    dispute = progress.dispute or Dispute(replace(progress, faults=None, offsets=None))
    believed, after = ensemble.run(progress, rows, believing)
    doubted, branch = ensemble.run(dispute.branch, rows, doubting)

    undisputed = np.where(chances > 0, np.nan, believing.rows.observations)
    common = replace(believing, rows=replace(believing.rows, observations=undisputed))
    has_common = np.isfinite(undisputed).any(1)
    counted = dispute.compared + has_common.cumsum()
    probes = np.flatnonzero(has_common & (counted % PROBE == 0))
    gains = np.zeros(len(rows))
    if_faulty = _foreseen(ensemble, dispute.branch, doubting, common, probes)
    if_right = _foreseen(ensemble, progress, believing, common, probes)
    gains[probes] = np.nan_to_num(if_faulty - if_right).clip(-MOST_PER_PROBE, MOST_PER_PROBE)
    is_dropped = (np.isnan(doubting.rows.observations) & np.isfinite(believing.rows.observations)).any(1)
    gains += WHILE_LOST * (is_dropped & believed.recorded["lost"] & ~doubted.recorded["lost"])

    latest_chances, evidence = np.empty(len(rows)), np.empty(len(rows))
    chance, total = dispute.chance, dispute.evidence
    for row, (likeliest, gain) in enumerate(zip(chances.max(1).tolist(), gains.tolist(), strict=True)):
        chance = likeliest or chance
        total = min(max(total + gain, -MOST_EVIDENCE), MOST_EVIDENCE)
        latest_chances[row], evidence[row] = chance, total
    prior = logit(latest_chances)
    estimate = mixed(believed, doubted, expit(prior + evidence), doubting)
    dispute = Dispute(branch, chance, total, quiet, int(counted[-1]))
    return Weighed(estimate, replace(after, dispute=dispute), prior, evidence)


def _foreseen(ensemble: Ensemble, progress: Progress, view: View, common: View, probes: Array) -> Array:
    """log p(z_s | y_<s) at the rows `probes`, where the y are those of the `view` and the z are the `common` ones."""
    judge = ensemble.sensing or ensemble.lead
    state = progress.states[[member is judge for member in ensemble.members].index(True)]
    past, scored = (own.corrected if judge.has_sensor else own.rows for own in (view, common))
    log_likelihoods = np.empty(len(probes))
    for k, (reached, row) in enumerate(pairwise([0, *probes.tolist()])):
        if row > reached:
            state = judge.run(state, past[reached:row])[1]
        log_likelihoods[k] = judge.run(state, scored[row : row + 1])[0].log_likelihood[0]
    return log_likelihoods
