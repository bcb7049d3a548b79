"""From the finalists' trials to one calibrated ensemble, and a record of why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.filters.ensemble import Ensemble, Watch
from kbfilter.filters.filtering import Filter, Member
from kbfilter.filters.points.lattice import Lattice
from kbfilter.filters.points.particles import MovingAtoms
from kbfilter.filters.points.shift import ShiftUpdate
from kbfilter.filters.points.update import DensityUpdate
from kbfilter.recovery import boxes
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import AS_IS, WIDTHS, Widening
from kbfilter.selection.stacking import stack
from kbfilter.selection.trials import Trial, Trials

GOOD_COVERAGE = (0.885, 0.935)  # of the 90% box
COVERAGE_PRICE = 4.0  # nats a row, per unit of coverage outside that range
STRETCH, MOST_STRETCHES = 1.08, 10
FEW_BLOCKS = 12  # with more, the held-out rows show for themselves what leaving the training region costs
EXPLORED = 0.04
EXPLORING = np.r_[0.25 * (WIDTHS >= 2), 0.5]  # the variants that stand for having left the training region
STANDBY = 1e-4


@dataclass(frozen=True)
class Candidate:
    name: str
    rmse: float
    nll: float  # NaN where it was dropped on its error alone
    share: float


def mix(finalists: Sequence[Trial], trials: Trials) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """The first finalist is preferred in a tie, and must be a `Filter`."""
    shares = stack(np.array([trial.densities for trial in finalists]), trials.is_hedged)
    if not len(trials.runs.arrivals):
        shares = np.outer(shares.sum(1), AS_IS)  # single updates say nothing about the width after many
    totals = shares.sum(1)
    filters = [k for k, trial in enumerate(finalists) if isinstance(trial.member, Filter)]
    lead = max(filters, key=lambda k: (totals[k], finalists[k].score))
    if not totals[lead]:
        shares[lead] = STANDBY * stack(finalists[lead].densities[None], trials.is_hedged)[0]
    kept = [lead, *(k for k in np.flatnonzero(totals).tolist() if k != lead)]
    ensemble = assemble([finalists[k] for k in kept], shares[kept])
    share_of = {id(finalists[k]): float(share) for k, share in zip(kept, ensemble.shares, strict=True)}
    return ensemble, tuple(_record(trial, share_of.get(id(trial), 0.0)) for trial in trials.tried)


def assemble(members: Sequence[Trial], shares: Array) -> Ensemble:
    """`shares` is (member, variant), and the first member leads."""
    trials, weights = members[0].trials, shares.sum(1)
    examples = trials.examples
    present = np.isfinite(trials.runs.rows.observations[trials.sources]).sum(1)
    watch = Watch.fit(np.concatenate([trace.log_likelihood for trace in members[0].traces]), present)
    widening = _covering(members, weights / weights.sum(), Widening(WIDTHS, shares / weights[:, None]))
    is_tied = np.array([[_is_tied_to_training(trial.member)] for trial in members])
    is_scarce = examples.blocks.max() < FEW_BLOCKS and examples.unexplored > EXPLORED
    unexplored = is_tied * is_scarce * min(examples.unexplored, 0.5)
    return Ensemble(
        tuple(trial.member for trial in members),
        weights / weights.sum(),
        replace(widening, shares=(1 - unexplored) * widening.shares + unexplored * EXPLORING),
        examples.space,
        trials.region,
        watch,
        np.log(examples.observation_space.scale),
    )


def _is_tied_to_training(member: Member) -> bool:
    """A linear or given sensor still works beyond the training states, provided that the atoms can go there."""
    if not (isinstance(member, Filter) and isinstance(member.transition, MovingAtoms | Lattice)):
        return True
    update = member.update.density if isinstance(member.update, ShiftUpdate) else member.update
    return isinstance(update, DensityUpdate) and any(part.is_curved for part in update.sensor.parts)


def _covering(members: Sequence[Trial], shares: Array, widening: Widening) -> Widening:
    """The best log score often comes with boxes that are too wide. Give up a little of it to make them hold."""
    if len(members) == 1 and (widening.shares == AS_IS).all():
        return widening
    trials, (least, most) = members[0].trials, GOOD_COVERAGE
    truth = trials.truth(trials.scored)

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


def _record(trial: Trial, share: float) -> Candidate:
    space, known = trial.trials.examples.space, vars(trial)
    score = trial.score if "densities" in known else known.get("rough_score", np.nan)
    rmse = np.sqrt(((trial.errors * space.scale) ** 2).sum(1).mean())
    return Candidate(trial.name, float(rmse), space.log_volume - score, share)
