"""From format 2's screen for faulty channels to a model of faults, whose odds are even where the screen had a limit."""

import numpy as np

from kbfilter.filters.faults import noisy, oversampled, stuck
from kbfilter.filters.faults.diagnosis import FaultModel, FaultState
from kbfilter.filters.faults.shifted import ShiftModel
from kbfilter.io.objects import Node

COARSE_LAG = 6
BLAME = 0.9  # of a channel that the screen could name as shifted


def fault_model(screen: Node | None, channels: int) -> FaultModel:
    """With no `screen`, no channel is watched."""
    if screen is None:
        nothing, unwatched = np.zeros((1, channels)), np.zeros(channels, bool)
        noise = noisy.NoiseModel.fit(nothing, np.ones(1), nothing, unwatched, unwatched)
        return FaultModel(stuck.StuckModel.fit(nothing, unwatched), noise, None, np.zeros(channels))
    held = stuck.StuckModel(-np.log(stuck.ONSET) / screen["frozen"]["limits"], screen["frozen"]["piles"])
    shift = None
    if (old := screen["shifted"]) is not None:
        kept = {name: value for name, value in old.fields.items() if name != "can_blame"}
        shift = ShiftModel(**kept, blames=BLAME * old["can_blame"])
    return FaultModel(held, _noise_model(screen["noisy"]), shift, np.zeros(channels))


def fault_state(screen: Node | None, channels: int) -> FaultState:
    """Grown noise is found afresh."""
    repeats = np.tile([np.nan, 0.0], (channels, 1))
    if screen is not None:
        repeats = screen["frozen"]
    averages = None if screen is None or screen["shifted"] is None else screen["shifted"][:-1]
    return FaultState(repeats, np.zeros((channels, noisy.WIDTH)), averages, np.zeros((channels, oversampled.WIDTH)))


def _noise_model(old: Node) -> noisy.NoiseModel:
    """As a random walk q plus white noise r, whose second difference at lag k has the variance 6 r + 2 k q."""
    fine, coarse = old["usual"].T
    walk = (3 * (coarse - fine) / (COARSE_LAG - 1)).clip(0, 2.7 * fine)
    covariances = np.multiply.outer(walk, np.eye(noisy.ORDER + 1))
    covariances += np.multiply.outer(fine - walk / 3, noisy.WHITE_STEPS)
    blames = 1.0 * (old["limits"][:, None] <= 1 + 2 * noisy.LEVELS)
    return noisy.NoiseModel(covariances, blames, old["gaps"], old["angles"])
