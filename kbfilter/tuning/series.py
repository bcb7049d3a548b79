"""Fit a series with no true states, choosing how many lags make up its state."""

from dataclasses import replace

import numpy as np

from kbfilter.inference.ensemble import Ensemble
from kbfilter.inference.filtering import Filter
from kbfilter.learning.lags import LagMotion, with_lags
from kbfilter.learning.motion import LearnedMotion
from kbfilter.recovery.estimate import AS_IS
from kbfilter.transitions.moving import MovingAtoms
from kbfilter.tuning.mixing import Candidate, assemble
from kbfilter.tuning.settings import Settings
from kbfilter.tuning.trials import Trials
from kbfilter.updates.reveal import RevealUpdate

LAGS = (1, 2, 3, 5, 8, 13, 25)
MOST_INPUTS = 32
PATIENCE = 3
RANK = 400


def fit_series(trials: Trials, settings: Settings) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """Each candidate's score is its held-out log density one step ahead."""
    examples, space = trials.examples, trials.examples.space
    motions: dict[int, LearnedMotion] = {}
    for lags in LAGS:
        lagged = with_lags(examples, lags)
        if motions and (
            lags * space.size > MOST_INPUTS or len(lagged.arrivals) < max(10 * lags, len(examples.arrivals) / 4)
        ):
            break
        trials.on_trial(f"series, {lags} lags")
        motions[lags] = LearnedMotion.fit(lagged, RANK)
        best = max(
            motions,
            key=lambda lags: (
                motions[lags].score - 0.005 * np.log(lags) - 2 * lags * space.size**2 / len(examples.arrivals)
            ),
        )
        if len(motions) - list(motions).index(best) > PATIENCE + 1:
            break
    lagged = with_lags(examples, best)
    atoms = MovingAtoms.around(
        lagged.states[lagged.known], LagMotion(motions[best]), space, settings.atoms or 512, settings.seed
    )
    member = Filter(replace(atoms, restart=0.0), RevealUpdate(space, examples.observation_space), space.size)
    record = (
        Candidate(f"series, {lags} lags", np.nan, space.log_volume - motion.score, float(lags == best))
        for lags, motion in motions.items()
    )
    return assemble([trials.run("series", member)], AS_IS[None]), tuple(record)
