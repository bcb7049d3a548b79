"""Fit a series' nonlinear motion, as an average of motions that look back by different numbers of lags."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from kbfilter.embeddings.belief import Belief
from kbfilter.filters.points.particles import Particles
from kbfilter.filters.series.reveal import RevealUpdate
from kbfilter.filters.weighted import WeightedFilter
from kbfilter.models.examples import Examples
from kbfilter.models.lags import LagMotion, with_lags
from kbfilter.models.motion import LearnedMotion
from kbfilter.regression.noise import NoiseDraws
from kbfilter.regression.trend import Trend
from kbfilter.selection.families.series_horizon import calibrated
from kbfilter.selection.settings import Settings

LAGS = (1, 2, 3, 5, 8, 13, 25)
MOST_INPUTS = 32
PATIENCE = 3
RANK = 400
MOST_AVERAGED = 4
WORTHWHILE = 0.005  # nats a row
DITHER = 0.1  # of a typical change


class Lags(NamedTuple):
    name: str
    member: WeightedFilter[Belief]
    examples: Examples  # with its lags
    score: float  # the held-out log density one step ahead


def fit_lags(examples: Examples, settings: Settings, on_trial: Callable[[str], object]) -> Lags:
    space = examples.space
    examples = _dithered(examples, settings.seed)
    chosen, motion = _committee(_ranked_motions(examples, on_trial), examples)
    lagged = with_lags(examples, max(chosen))
    # Each lag's length scale was tuned on the very rows that measure the noise, which tells on a short series.
    motion = replace(motion, noise=NoiseDraws(motion.noise.shape.widened(1 + 2 * max(chosen) / len(examples.arrivals))))
    states = np.pad(lagged.states[lagged.known], ((0, 0), (0, space.size)))
    atoms = Particles.around(states, LagMotion(motion), space, settings.atoms or 512, settings.seed)
    atoms = calibrated(replace(atoms, restart=0.0), lagged)
    member = WeightedFilter(atoms, RevealUpdate(space, examples.observation_space), space)
    return Lags(f"nonlinear, {max(chosen)} lags", member, lagged, motion.score)


def _dithered(examples: Examples, seed: int) -> Examples:
    """With a little noise on each value that repeats the last exactly, as a solar panel's do at night.

    The noise has one shape at every state. Many errors of exactly 0 would shrink its scale to nothing, and give that
    shape tails of hundreds of scales.
    """
    velocities = examples.velocities
    if not (is_repeat := velocities == 0).any():
        return examples
    noise = np.random.default_rng(seed).normal(0, DITHER * np.sqrt(np.nanmean(velocities**2, 0)), velocities.shape)
    return replace(examples, states=examples.states + is_repeat * noise)


def _ranked_motions(examples: Examples, on_trial: Callable[[str], object]) -> dict[int, LearnedMotion]:
    """One motion for each number of lags, best first."""
    size = examples.space.size
    motions: dict[int, LearnedMotion] = {}

    def loss(lags: int) -> float:
        return math.log(lags) * 0.005 + 2 * lags * size**2 / len(examples.arrivals) - motions[lags].score

    for tried, lags in enumerate(LAGS):
        lagged = with_lags(examples, lags)
        if tried and (lags * size > MOST_INPUTS or len(lagged.arrivals) < max(10 * lags, len(examples.arrivals) / 4)):
            break
        on_trial(f"series, {lags} lags")
        motions[lags] = LearnedMotion.fit(lagged, RANK)
        if tried - LAGS.index(min(motions, key=loss)) > PATIENCE:
            break
    return {lags: motions[lags] for lags in sorted(motions, key=loss)}


def _committee(motions: dict[int, LearnedMotion], examples: Examples) -> tuple[list[int], LearnedMotion]:
    """Add the runners-up to the best motion wherever their average pays for its extra time."""

    def average(chosen: list[int]) -> LearnedMotion:
        trends = {lags * examples.space.size: cast(Trend, motions[lags].trend) for lags in chosen}
        return LearnedMotion.averaging(trends, with_lags(examples, max(chosen)))

    chosen, runners_up = list(motions)[:1], list(motions)[1:MOST_AVERAGED]
    best = motions[chosen[0]]
    for lags in runners_up:
        if (wider := average([*chosen, lags])).score > best.score + WORTHWHILE:
            chosen, best = [*chosen, lags], wider
    return chosen, best
