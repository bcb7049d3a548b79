"""The one search, which serves every family: try the first guesses, then climb from those that are in reach."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kbfilter.core.errors import InputError
from kbfilter.selection import thresholds
from kbfilter.selection.family import Family
from kbfilter.selection.trials import Trial, Trials


class Entry(NamedTuple):
    family: Family[Any]
    spec: Any
    trial: Trial


def search(families: Sequence[Family[Any]], trials: Trials) -> list[Trial]:
    """The finalists."""
    known: dict[Any, Entry] = {}

    def tried(family: Family[Any], spec: Any, rival: Trial | None = None) -> Entry:
        if spec not in known:
            known[spec] = Entry(family, spec, trials.run(str(spec), family.build(spec), True, rival))
        return known[spec]

    def lag(entry: Entry) -> float:
        return trials.lag(entry.trial) if entry.trial.is_complete else math.inf

    def climbed(best: Entry) -> Entry:
        for move in range(len(best.family.neighbours(best.spec))):
            while (spec := best.family.neighbours(best.spec)[move]) is not None:
                entry = tried(best.family, spec, best.trial)
                if not entry.trial.is_complete or entry.trial.score <= best.trial.score + thresholds.STEP_GAIN:
                    break
                best = entry
        return best

    entries = [tried(family, spec) for family in families for spec in family.starts()]
    if not entries:
        raise InputError("this rule cannot use the given transition or sensor, or none of the observations varies")
    reach = thresholds.IN_REACH if trials.is_hedged else thresholds.CLOSE
    for family in families:
        own = [k for k, entry in enumerate(entries) if entry.family is family]
        if own and lag(entries[best := min(own, key=lambda k: lag(entries[k]))]) < reach:
            entries[best] = climbed(entries[best])
    entries = [entry for entry in entries if entry.trial.is_complete]
    # A model of motion and sensor is kept in any case: to draw the sensor from, and to follow new steering.
    sensing = min(entries, key=lambda entry: (not _is_causal(entry.trial), lag(entry)))
    hopeful = [entry for entry in entries if entry is sensing or lag(entry) < thresholds.HOPELESS]
    finishing = [entry for entry in hopeful if lag(entry) < thresholds.IN_REACH]
    finished = {entry.spec: tried(entry.family, entry.family.finished(entry.spec)).trial for entry in finishing}
    finalists = [finished.get(entry.spec, entry.trial) for entry in hopeful]
    return [trial if trial.is_complete else entry.trial for trial, entry in zip(finalists, hopeful, strict=True)]


def _is_causal(trial: Trial) -> bool:
    return trial.member.has_sensor and not trial.member.assumes_steering
