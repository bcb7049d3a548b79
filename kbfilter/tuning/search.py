"""The order in which `fit` tries candidates. Each family is searched only when there is a reason to."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from kbfilter.inference.filtering import HistoryFilter
from kbfilter.learning.decoder import Decoder
from kbfilter.learning.motion import LearnedMotion
from kbfilter.tuning.published import screen_published, tune_published
from kbfilter.tuning.residual import Memory, Workshop
from kbfilter.tuning.settings import PublishedRule, Settings
from kbfilter.tuning.trials import Trial, Trials

POWERS = (1.0, 0.65, 0.4, 0.25, 0.15, 0.08)
NEIGHBOURS = (3, 6, 14, 32, 72)
MEMORIES: tuple[Memory, ...] = ((1.0,), (0.5, 0.1))
HISTORIES = ((0.999, 0.5, 0.15), (0.999, 0.25, 0.06, 0.015))
HOPELESS = 0.7  # nats a row behind the leader, from where tuning will not catch up
MOST_DECODED_CHANNELS = 64

Option = TypeVar("Option")


def search(trials: Trials, settings: Settings) -> list[Trial]:
    """The finalists, with the cheapest first."""
    rule = settings.rule
    if isinstance(rule, PublishedRule):
        return [tune_published(trials, settings, rule)]
    workshop = Workshop(trials, settings)
    if rule == "analogue":
        return [_best_analogue(workshop, None)]
    is_free = rule == "auto" and settings.motion is None and settings.sensor is None
    finalists = [] if settings.memory else [workshop.plain(settings.power or 1.0)]
    has_memory = bool(settings.memory) or workshop.clues.any
    power = settings.power or 1.0
    if is_free:
        finalists.append(_best_analogue(workshop, finalists[0] if finalists and not has_memory else None))
        power = finalists[-1].member.update.power  # type: ignore[union-attr]
    if has_memory:
        finalists += _with_memory(workshop, finalists, power)
    if is_free and settings.memory is None:
        if has_memory and len(trials.examples.counts) <= MOST_DECODED_CHANNELS:
            finalists += [_decoded(trials, rates) for rates in HISTORIES]
        if screen_published(trials, settings).rough_score > _leader(finalists) - 0.03:
            finalists.append(tune_published(trials, settings, PublishedRule("iw"), rounds=1))
    standby = max((trial for trial in finalists if not isinstance(trial.member, HistoryFilter)), key=_rough)
    return [
        trial
        for trial in finalists
        if trial is standby or trial.rough_score > _leader(finalists) - 2 * HOPELESS
    ]


def _rough(trial: Trial) -> float:
    return trial.rough_score


def _leader(finalists: Sequence[Trial]) -> float:
    return max(map(_rough, finalists))


def _walk(
    best: Trial, at: Option, options: Sequence[Option], run: Callable[[Option], Trial]
) -> tuple[Trial, Option]:
    """Step through ordered options, one way or the other, while the score rises."""
    position = options.index(at)
    for stride in (1, -1):
        start = position
        while 0 <= position + stride < len(options):
            trial = run(options[position + stride])
            if trial.rough_score <= best.rough_score + 0.003:
                break
            best, position = trial, position + stride
        if position != start:
            break
    return best, options[position]


def _best_analogue(workshop: Workshop, rival: Trial | None) -> Trial:
    """With a `rival`, the search ends at once unless the first try comes close to it."""
    settings, clues = workshop.settings, workshop.clues
    power, neighbours = settings.power or (POWERS[1] if clues.errors_persist else 1.0), NEIGHBOURS[2]
    variants = [(settings.memory or (), False)]
    if settings.memory is None and (clues.velocity_matters or clues.errors_persist):
        variants += [(MEMORIES[1], False), (MEMORIES[1], True)]
    best, variant = max(
        ((workshop.analogue(*v, neighbours, power), v) for v in variants), key=lambda pair: _rough(pair[0])
    )
    if rival and best.rough_score < rival.rough_score - 0.03:
        return best
    if settings.power is None:
        first = best
        best, power = _walk(best, power, POWERS, lambda power: workshop.tempered(first, power))
    return _walk(
        best, neighbours, NEIGHBOURS, lambda neighbours: workshop.analogue(*variant, neighbours, power)
    )[0]


def _with_memory(workshop: Workshop, finalists: Sequence[Trial], power: float) -> list[Trial]:
    settings, clues = workshop.settings, workshop.clues
    is_learned = settings.motion is None and settings.sensor is None
    controlled = clues.controls_reach_sensor and is_learned
    memory = settings.memory or ()
    if settings.memory is None and is_learned and (clues.velocity_matters or clues.persistence.any()):
        memory = max(MEMORIES, key=lambda memory: _motion_score(workshop, memory, controlled))
    found = [workshop.moving(memory, power, controlled)]
    if finalists and found[0].rough_score < _leader(finalists) - HOPELESS:
        return found
    if clues.persistence.any() and is_learned:
        found.append(workshop.moving(memory, settings.power or 1.0, controlled, whitened=True))
    leads = not finalists or found[0].rough_score > max(_leader(finalists), _leader(found) - 1e-9) - 0.05
    if settings.power is None and leads and (clues.errors_persist or power != 1):
        first = found[0]
        found[0] = _walk(first, power, POWERS, lambda power: workshop.tempered(first, power))[0]
    return [max(found, key=_rough)]


def _motion_score(workshop: Workshop, memory: Memory, controlled: bool) -> float:
    motion = workshop.motion(memory, controlled)
    assert isinstance(motion, LearnedMotion)
    return motion.score - 0.01 * len(memory)


def _decoded(trials: Trials, rates: tuple[float, ...]) -> Trial:
    name = f"history, about {round(1 / min(rates))} rows"
    return trials.run(name, HistoryFilter(Decoder.fit(trials.examples, rates)))
