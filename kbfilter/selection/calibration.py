"""Refit an ensemble's mix and widths on new labelled runs, keeping what its members have learned."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kbfilter.core.arrays import blocks
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.protocol import Trace
from kbfilter.models.examples import Examples
from kbfilter.selection.mixing import Candidate, mix
from kbfilter.selection.trials import Stretch, Trial, Trials

CHUNK = 1024
SCORED = 1200


def calibrated(
    ensemble: Ensemble, candidates: Sequence[Candidate], examples: Examples
) -> tuple[Ensemble, tuple[Candidate, ...]]:
    """Also the members' new records. They have seen none of these rows, so each runs through them whole, as in use."""
    names = [min(candidates, key=lambda candidate: abs(candidate.share - share)).name for share in ensemble.shares]
    trials = Trials(examples, examples, scored=max(SCORED, len(examples.states) // CHUNK + 1), is_hedged=True)
    rows = ensemble.screened(ensemble.start(), examples.rows)[0].rows
    chunks = list(blocks(len(rows), 1, CHUNK))
    held = [np.flatnonzero(np.isfinite(examples.states[chunk]).all(1)) for chunk in chunks]
    pairs = zip(chunks, held, strict=True)
    trials.stretches = [Stretch(0, rows[chunk], own, chunk.start + own) for chunk, own in pairs if len(own)]
    trials.region = ensemble.region
    trials.tried = [Trial(name, member, trials) for name, member in zip(names, ensemble.members, strict=True)]
    progress, spaced = ensemble.start(), iter(trials.spaced)
    for chunk, own in zip(chunks, held, strict=True):
        traces, progress = ensemble.traced(progress, rows[chunk])
        if len(own):
            scored = next(spaced)
            for trial, (cloud, log_likelihood, trust) in zip(trials.tried, traces, strict=True):
                trial.add(Trace(cloud[own], log_likelihood[own], trust[own]), scored)
    mixed, records = mix(trials.tried, trials)
    return replace(mixed, screen=ensemble.screen, novelty=ensemble.novelty), records
