"""From the finalists' trials to one calibrated ensemble, and a record of why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.filters.adaptation import Adaptation
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.health.novelty import Novelty
from kbfilter.filters.health.screen import Screen
from kbfilter.filters.monitor import Monitor
from kbfilter.filters.protocol import Forecaster
from kbfilter.recovery import boxes
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import AS_IS, WIDTHS, Widening
from kbfilter.selection.few_rows import widened_for
from kbfilter.selection.stacking import Evidence, stack, standard_error
from kbfilter.selection.thresholds import (
    COVERAGE_PRICE,
    EPISODES_PER_COORDINATE,
    EXPLORED,
    FEW_BLOCKS,
    GOOD_COVERAGE,
    HEDGED_COVERAGE,
    MISFIT_MARGINS,
    MOST_DOUBTED,
    MOST_SPREAD,
    STANDBY,
)
from kbfilter.selection.trials import Trial, Trials

STRETCH, MOST_STRETCHES = 1.08, 10
EXPLORING = np.r_[0.25 * (WIDTHS >= 2), 0.5]  # the variants that stand for having left the training region


@stored("candidate")
@dataclass(frozen=True)
class Candidate:
    name: str
    rmse: float
    nll: float
    share: float


def mix(finalists: Sequence[Trial], trials: Trials) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """The lead is the member with the greatest share among those that can forecast."""
    records = [(trial.densities, trial.errors, trial.member.cost) for trial in finalists]
    evidence = Evidence(*map(np.array, zip(*records, strict=True)))
    shares = stack(evidence, trials.is_hedged)
    if not len(trials.runs.arrivals):
        shares = np.outer(shares.sum(1), AS_IS)  # single updates say nothing about the width after many
    totals = shares.sum(1)
    ranks = [
        (isinstance(trial.member, Forecaster), total, trial.score)
        for trial, total in zip(finalists, totals, strict=True)
    ]
    lead = ranks.index(max(ranks))
    if not totals[lead]:
        shares[lead] = STANDBY * stack(evidence.of([lead]), trials.is_hedged)[0]
    kept = [lead, *(k for k in np.flatnonzero(totals).tolist() if k != lead)]
    ensemble = assemble([finalists[k] for k in kept], shares[kept])
    share_of = {id(finalists[k]): float(share) for k, share in zip(kept, ensemble.shares, strict=True)}
    return ensemble, tuple(_record(trial, share_of.get(id(trial), 0.0)) for trial in trials.tried)


def assemble(members: Sequence[Trial], shares: Array) -> Ensemble:
    """`shares` is (member, variant), and the first member leads."""
    trials, weights = members[0].trials, shares.sum(1)
    examples = trials.examples
    present = np.isfinite(trials.runs.rows.observations[trials.sources]).sum(1)
    errors = np.tensordot(weights / weights.sum(), [trial.errors for trial in members], 1)
    closeness = float(((errors**2).mean(0) / trials.region.covariance.diagonal()).min())
    log_likelihoods = np.array([np.concatenate([trace.log_likelihood for trace in one.traces]) for one in members])
    is_judged = np.array([[trial.member.has_density] for trial in members])
    widening = _covering(members, weights / weights.sum(), Widening(WIDTHS, shares / weights[:, None]))
    if trials.is_hedged:
        widening = _doubting(members, weights / weights.sum(), widening, errors)
    is_tied = np.array([[not trial.member.extrapolates] for trial in members])
    is_scarce = examples.blocks.max() < FEW_BLOCKS and examples.unexplored > EXPLORED
    unexplored = is_tied * is_scarce * min(examples.unexplored, 0.5)
    ensemble = Ensemble(
        tuple(trial.member for trial in members),
        weights / weights.sum(),
        replace(widening, shares=(1 - unexplored) * widening.shares + unexplored * EXPLORING),
        examples.space,
        trials.region,
        Monitor.fit(log_likelihoods[0], present, closeness),
        np.log(examples.observation_space.scale),
        Screen.fit(examples),
        Novelty.fit(examples, trials.has_given_motion),
        Adaptation.fit(np.where(is_judged, log_likelihoods, np.nan), present, MISFIT_MARGINS[trials.is_hedged]),
    )
    return ensemble if trials.has_given_motion else widened_for(len(examples.known), ensemble)


def _covering(members: Sequence[Trial], shares: Array, widening: Widening) -> Widening:
    """The best log score often comes with boxes that are too wide. Give up a little of it to make them hold."""
    if len(members) == 1 and (widening.shares == AS_IS).all():
        return widening
    trials = members[0].trials
    truth, (least, most) = trials.truth, HEDGED_COVERAGE if trials.is_hedged else GOOD_COVERAGE

    def cost(option: Widening) -> tuple[float, float]:
        mixture = option.apply([trial.mixture for trial in members], shares[None], trials.region.covariance)
        density = Density(mixture, trials.examples.space)
        covered = boxes.holds(density.space, boxes.box(density, 0.9)[0], truth).mean()
        nll = -density.log_density(truth[:, None]).clip(-20).mean()
        return nll + COVERAGE_PRICE * max(least - covered, covered - most, 0), covered

    lowest, covered = cost(widening)
    stride = 1 / STRETCH if covered > most else STRETCH
    for _ in range(MOST_STRETCHES):
        if least <= covered <= most:
            break
        option = replace(widening, widths=widening.widths * stride)
        found, covered = cost(option)
        if not found < lowest:
            break
        widening, lowest = option, found
    return widening


def _doubting(members: Sequence[Trial], shares: Array, widening: Widening, errors: Array) -> Widening:
    """Wider, where the held-out `errors` are so slow that they amount to few episodes.

    Their size is then known only roughly, and is usually too small: the members were chosen on those very episodes,
    and errors that last longer than a fold were learned as if they were true. A box fails if any coordinate
    turns out worse, so more coordinates need more episodes.
    """
    covariance = members[0].trials.region.covariance
    variances = widening.apply([trial.mixture for trial in members], shares[None], covariance).variance()
    scaled = (errors / np.sqrt(variances)).clip(-3, 3)
    squares = (scaled**2).mean(0) + 1e-300
    episodes = 1 / np.mean(np.array([standard_error(own, about=0) ** 2 for own in scaled.T]) / squares + 1e-9)
    needed = EPISODES_PER_COORDINATE * min(len(squares), MOST_DOUBTED)
    doubt = min(np.sqrt(needed / episodes), MOST_SPREAD * np.exp(np.log(squares).mean() / 2))
    return replace(widening, widths=widening.widths * max(doubt, 1))


def _record(trial: Trial, share: float) -> Candidate:
    """One that was stopped early is placed beside the best by how the two did on the same rows."""
    space, rows = trial.trials.examples.space, len(trial.errors)
    best = max((other for other in trial.trials.tried if other.is_complete), key=lambda other: other.score)
    own, theirs, whole = (
        ((e * space.scale) ** 2).sum(1).mean() + 1e-300 for e in (trial.errors, best.errors[:rows], best.errors)
    )
    score = trial.score + best.score - best.scores(rows)[0]
    return Candidate(trial.name, float(np.sqrt(own * (whole / theirs))), float(space.log_volume - score), share)
