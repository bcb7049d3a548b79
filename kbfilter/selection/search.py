"""The order in which `fit` tries candidates. Each family is searched only when there is a reason to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from kbfilter.filters.filtering import HistoryFilter
from kbfilter.models.decoder import Decoder
from kbfilter.models.motion import LearnedMotion
from kbfilter.selection.published import screen_published, tune_published
from kbfilter.selection.residual import Memory, Workshop
from kbfilter.selection.settings import PublishedRule, Settings
from kbfilter.selection.trials import Trial, Trials

POWERS = (1.0, 0.6, 0.35, 0.2, 0.1)
NEIGHBOURS = (32, 12, 5)
MEMORIES: tuple[Memory, ...] = ((1.0,), (0.5, 0.1))
HISTORIES = ((0.999, 0.6, 0.35, 0.1), (0.999, 0.25, 0.06, 0.015))
LONGEST_HISTORY = (0.999, 0.2, 0.04, 0.008)
MOST_DECODED_CHANNELS = 64
# Nats a row behind the leader.
CLOSE = 0.03  # worth a search
IN_REACH = 0.25  # worth one more variant
HOPELESS = 1.5  # not worth a place in the mix

Option = TypeVar("Option")


def search(trials: Trials, settings: Settings) -> list[Trial]:
    """The finalists, with the cheapest first."""
    rule = settings.rule
    if isinstance(rule, PublishedRule):
        return [tune_published(trials, settings, rule)]
    workshop = Workshop(trials, settings)
    trials.is_hedged = workshop.clues.any
    if rule == "analogue":
        return _analogues(workshop, [])[0]
    is_free = rule == "auto" and settings.motion is None and settings.sensor is None
    has_memory, power = bool(settings.memory) or workshop.clues.any, settings.power or 1.0
    finalists = [] if settings.memory else [workshop.plain(power, sketch=has_memory)]
    if is_free:
        analogues, power = _analogues(workshop, [] if has_memory else finalists)
        finalists += analogues
    if has_memory:
        finalists.append(_with_memory(workshop, finalists, power))
    finalists += [shifted for trial in finalists for shifted in workshop.shifted(trial)]
    if is_free and settings.memory is None:
        if has_memory and len(trials.examples.counts) <= MOST_DECODED_CHANNELS:
            finalists += [_decoded(trials, rates) for rates in HISTORIES]
            if _lag(finalists[-1], finalists) < IN_REACH:
                finalists.append(_decoded(trials, LONGEST_HISTORY))
        if _lag(screen_published(trials, settings), finalists) < CLOSE:
            finalists.append(tune_published(trials, settings, PublishedRule("iw"), rounds=1))
    standby = max((trial for trial in finalists if not isinstance(trial.member, HistoryFilter)), key=_rough)
    hopeful = [trial for trial in finalists if trial is standby or _lag(trial, finalists) < HOPELESS]
    return [workshop.finished(trial, rerun=_lag(trial, finalists) < CLOSE) for trial in hopeful]


def _rough(trial: Trial) -> float:
    return trial.rough_score


def _lag(trial: Trial, rivals: Sequence[Trial]) -> float:
    return max(map(_rough, [trial, *rivals])) - trial.rough_score


def _walk(best: Trial, at: Option, options: Sequence[Option], run: Callable[[Option], Trial]) -> tuple[Trial, Option]:
    """Step through ordered options while the score rises. A step back must gain more, as it risks more."""
    position = options.index(at)
    for stride, margin in ((1, 0.01), (-1, 0.04)):
        start = position
        while 0 <= position + stride < len(options):
            trial = run(options[position + stride])
            if trial.rough_score <= best.rough_score + margin:
                break
            best, position = trial, position + stride
        if position != start:
            break
    return best, options[position]


def _analogues(workshop: Workshop, rivals: Sequence[Trial]) -> tuple[list[Trial], float]:
    """With and without memory, and the better one's power. That one is tuned if it comes close to the `rivals`."""
    settings, clues = workshop.settings, workshop.clues
    power, neighbours = settings.power or POWERS[clues.errors_persist], NEIGHBOURS[1]
    variants = [(settings.memory or (), False)]
    if settings.memory is None and (clues.velocity_matters or clues.errors_persist):
        variants.append((MEMORIES[1], True))
    tried = {variant: workshop.analogue(*variant, neighbours, power) for variant in variants}
    variant = max(tried, key=lambda variant: _rough(tried[variant]))
    best = tried.pop(variant)
    if _lag(best, rivals) > CLOSE:
        return [best], power
    if settings.power is None:
        best, power = _walk(best, power, POWERS, partial(workshop.tempered, best))
    best, _ = _walk(best, neighbours, NEIGHBOURS, lambda count: workshop.analogue(*variant, count, power))
    return [best, *tried.values()], power


def _with_memory(workshop: Workshop, rivals: Sequence[Trial], power: float) -> Trial:
    settings, clues = workshop.settings, workshop.clues
    is_learned = settings.motion is None and settings.sensor is None
    controlled, can_whiten = clues.controls_reach_sensor and is_learned, clues.persistence.any() and is_learned
    memory = settings.memory or ()
    if settings.memory is None and is_learned and (clues.velocity_matters or can_whiten):
        memory = max(MEMORIES, key=lambda memory: _motion_score(workshop, memory, controlled))
    found = [workshop.moving(memory, power, controlled, sketch=True)]
    if can_whiten and _lag(found[0], rivals) < IN_REACH:
        found.append(workshop.moving(memory, settings.power or 1.0, controlled, whitened=True, sketch=True))
    if settings.power is None and (clues.errors_persist or power != 1) and _lag(found[0], [*rivals, *found]) < CLOSE:
        found[0] = _walk(found[0], power, POWERS, partial(workshop.tempered, found[0]))[0]
    return max(found, key=_rough)


def _motion_score(workshop: Workshop, memory: Memory, controlled: bool) -> float:
    motion = workshop.motion(memory, controlled)
    assert isinstance(motion, LearnedMotion)
    return motion.score - 0.01 * len(memory)


def _decoded(trials: Trials, rates: tuple[float, ...]) -> Trial:
    name = f"history, about {round(1 / min(rates))} rows"
    return trials.run(name, HistoryFilter(Decoder.fit(trials.examples, rates)))
