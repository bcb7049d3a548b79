"""The one search, which serves every family: try the first guesses, then climb from those that are in reach."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kbfilter.core.errors import InputError
from kbfilter.filters.protocol import Forecaster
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

    def tried(family: Family[Any], spec: Any) -> Entry:
        if spec not in known:
            known[spec] = Entry(family, spec, trials.run(str(spec), family.build(spec)))
        return known[spec]

    def lag(entry: Entry) -> float:
        """Behind the best. A hedged mix has a use both for the best density and for the best mean."""
        own, others = entry.trial, [other.trial for other in known.values()]
        in_density = max(other.score for other in others) - own.score
        in_mean = max(other.error_score for other in others) - own.error_score
        return min(in_density, in_mean) if trials.is_hedged else in_density

    def climbed(best: Entry) -> Entry:
        for move in range(len(best.family.neighbours(best.spec))):
            while (spec := best.family.neighbours(best.spec)[move]) is not None:
                if (entry := tried(best.family, spec)).trial.score <= best.trial.score + thresholds.STEP_GAIN:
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
    standby = min(entries, key=lambda entry: (not isinstance(entry.trial.member, Forecaster), lag(entry)))
    hopeful = [entry for entry in entries if entry is standby or lag(entry) < thresholds.HOPELESS]
    finishing = [lag(entry) < thresholds.IN_REACH for entry in hopeful]
    return [
        (tried(entry.family, entry.family.finished(entry.spec)) if finish else entry).trial
        for entry, finish in zip(hopeful, finishing, strict=True)
    ]
