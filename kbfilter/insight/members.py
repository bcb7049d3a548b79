"""What each member of the mix is for, what it tracks besides the state, and how noisy it takes the channels to be."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array, evenly
from kbfilter.data.fitted import Fitted
from kbfilter.data.schema import Schema
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.chain import Chain
from kbfilter.filters.decoder.filter import Decoder
from kbfilter.filters.gaussian.filter import GaussianFilter
from kbfilter.filters.known import expected_readings, given_only
from kbfilter.filters.points.analogue import Analogues
from kbfilter.filters.points.lattice import Lattice
from kbfilter.filters.points.particles import Particles
from kbfilter.filters.protocol import Filter
from kbfilter.filters.series.blend import follows_series
from kbfilter.insight.explanation import amount, rows

PROBED = 24  # training states, at which the sensor's noise is read
NOTABLE = 0.1  # of an error's variance, for a part that lasts to be mentioned
PURPOSES = {
    Decoder: "Regresses the state on the history of the readings. It suits inputs that cause the state, and sensors "
    "with a slow life of their own.",
    GaussianFilter: "Carries a few Gaussians through the motion and the sensor, as Kalman filters do. It suits smooth "
    "laws, and follows them beyond the training states.",
    Chain: "Counts how often each class follows each, and weighs the classes by the readings.",
    Analogues: "Follows the training states whose neighbours moved alike. It suits routes and routines that repeat.",
    Lattice: "Keeps a weight at every point of a grid of states, so it can hold several modes.",
    Particles: "Moves many sampled states through the motion, so it can hold several modes and skewed noise.",
}


def member_sections(fitted: Fitted) -> dict[str, list[str]]:
    ensemble, schema = fitted.ensemble, fitted.schema
    chosen = [candidate for candidate in fitted.candidates if candidate.share]
    members = []
    for member, share in zip(ensemble.members, ensemble.calibrator.shares, strict=True):
        candidate = min(chosen or fitted.candidates, key=lambda candidate: abs(candidate.share - share))
        chosen = [other for other in chosen if other is not candidate]
        members.append(f"{share:.0%}: {candidate.name}. {_purpose(member)}".rstrip())
    settings = json.loads(fitted.settings)
    members += [f"The {role} is the one that you gave." for role in ("transition", "sensor") if settings.get(role)]
    hidden: dict[str, str] = {}
    for member in ensemble.members:
        hidden = dict(_hidden_states(member, schema)) | hidden
    return {"Noise": _noise_levels(fitted), "Hidden states": list(hidden.values()), "Members of the mix": members}


def _purpose(member: Filter[Any]) -> str:
    if follows_series(member):
        return "Forecasts the series from its own past; `components` gives its level, trend and seasons."
    carrier = getattr(member, "transition", member)
    purpose = next((text for kind, text in PURPOSES.items() if isinstance(carrier, kind)), "")
    if (power := getattr(getattr(member, "rule", member), "power", 1)) < 1:
        purpose += f" It counts each reading as {power:g} of one, as their errors repeat."
    return purpose


def _hidden_states(member: Filter[Any], schema: Schema) -> Iterator[tuple[str, str]]:
    """What each is about, and a sentence on it."""
    carrier = getattr(member, "transition", member)
    if isinstance(member, Decoder):
        yield "history", "Running summaries of the readings, which stand in for whatever was not logged."
    if rates := getattr(getattr(carrier, "motion", None), "memory", ()):
        spans = " and ".join(f"{1 / rate:.3g}" for rate in rates)
        yield "memory", f"The velocity of each state, averaged over about {spans} row{'s' * (spans != '1')}."
    elif isinstance(carrier, Analogues) and len(carrier.atoms) > schema.states.space.size:
        yield "memory", "The velocity of each state."
    if isinstance(member, GaussianFilter):
        motion, sensor = member.motion_errors, member.sensor_errors
        moves = [f"the motion of {name}" for name in schema.states.columns.names]
        yield from _lasting_errors(moves, motion.loadings, motion.persistence, motion.covariance.diagonal())
        channels = [schema.observations.columns.names[channel] for channel in member.sensor.channels]
        weights, means, variances = np.moveaxis(sensor.shapes, 2, 0)
        fresh = (weights * (variances + means**2)).sum(1)
        yield from _lasting_errors(channels, sensor.loadings, sensor.persistence, fresh)


def _lasting_errors(
    names: Sequence[str], loadings: Array, persistence: Array, fresh: Array
) -> Iterator[tuple[str, str]]:
    """A hidden process h_t = ρ h_{t−1} + noise lasts −1 / log ρ rows, and adds its loading squared to the variance."""
    is_lasting = persistence > np.exp(-1)
    for name, own, white in zip(names, loadings**2, fresh, strict=True):
        if (share := own[is_lasting].sum() / (own.sum() + white)) > NOTABLE:
            lifetime = -1 / np.log(min(persistence[(own * is_lasting).argmax()], 1 - 1e-9))
            yield name, f"A drift in {name}, which is {share:.0%} of its noise and lasts about {rows(lifetime)}."


def _noise_levels(fitted: Fitted) -> list[str]:
    """By the model's own sensor, which may be a curve that no short law describes."""
    if not fitted.expects_readings or follows_series(fitted.ensemble.lead):
        return []
    ensemble, role = fitted.ensemble, fitted.schema.observations
    states = ensemble.region.states
    controls = np.full((len(states), fitted.schema.controls.space.size), np.nan)
    if kept := fitted.training:
        is_known = np.isfinite(kept.states).all(1)
        states, controls = kept.states[is_known].astype(float), kept.controls[is_known].astype(float)
    empty = Rows.empty(1, role.space.size, controls.shape[1])
    variances = []
    for row in evenly(len(states), PROBED):
        belief = given_only(states[row], states, ensemble.space)
        steered = replace(empty, controls=controls[[row]])
        variances.append(expected_readings(fitted.sensing, belief, steered, role.space.angles)[1])
    if not variances:
        return []
    deviations = np.sqrt(np.median(variances, 0)) * role.space.scale
    return [
        f"{name} has a standard deviation of {amount(deviation, unit)} about what the state calls for."
        if deviation > 0
        else f"{name} is not used by the model of the sensor."
        for name, unit, deviation in zip(role.columns.names, role.columns.units, deviations, strict=True)
    ]
