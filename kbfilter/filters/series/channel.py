"""One channel's pass over some rows, and all that can be read from it: beliefs, paths and components."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from kbfilter.core.arrays import Array, blocks
from kbfilter.filters.series.kalman import (
    CYCLE,
    FREEDOM,
    INNOVATION,
    JUMP,
    LEVEL,
    LOG_LIKELIHOOD,
    PRECISION,
    PREDICTED,
    SCALE,
    SLOPE,
    VARIANCE,
    Inputs,
    backward,
    roll_out,
)
from kbfilter.filters.series.structure import OUTLIER, Moments, Structure


class Draws(NamedTuple):
    """The random numbers of one channel's paths that are tied to those of the other channels.

    With the surprises alone, a shock that lasts in one channel could be noise in the next, and paths would drift apart.
    """

    surprises: Array  # (path, 1 + row) standard normal: the error at the start, and then each row's
    shocks: Array  # (path, 1 + row, 4) likewise, of the level, slope, cycle and noise; at the start, the drift is last
    turns: Array  # (path, row) likewise, of the drift
    ranks: Array  # (path, 2) uniform: for the member, in order of their last variances, and for the scale

    @classmethod
    def correlated(cls, root: Array, count: int, rows: int, rng: np.random.Generator) -> list["Draws"]:
        """For each channel, where `root` (channel, channel) is the Cholesky factor of their correlation."""
        normals = np.tensordot(root, rng.normal(size=(len(root), count, 1 + rows, 6)), 1)
        ranks = rng.random((count, 2))
        return [cls(own[..., 0], own[..., 1:5], own[:, 1:, 5], ranks) for own in normals]


@dataclass(frozen=True)
class Pass:
    """A belief is a mean and a variance (2, member, row) of the transformed series, the latter in units of the scale.

    At a row with a reading it is about the series without its noise. At any other, it is about the missing reading.
    """

    structure: Structure
    before: Moments
    images: Array  # (member, row) the transformed readings
    inputs: Inputs
    outlier: float = OUTLIER

    @cached_property
    def outcome(self) -> tuple[Array, Moments]:
        return self.structure.filter(self.before, self.images, self.inputs, outlier=self.outlier)

    @property
    def records(self) -> Array:
        return self.outcome[0]

    @property
    def log_likelihoods(self) -> Array:
        """(member, row) of the transformed readings; 0 for the first of a run."""
        return self.records[..., LOG_LIKELIHOOD]

    @property
    def surprises(self) -> Array:
        """(row,) the innovations in standard deviations; NaN where there is no reading."""
        records = self.records
        scaled = records[..., INNOVATION] * np.sqrt(records[..., PRECISION] / records[..., SCALE])
        return np.where(np.isnan(self.images[0]), np.nan, scaled.mean(0))

    def predicted(self) -> Array:
        """The belief about each reading, from the rows before it."""
        return np.array([self.records[..., PREDICTED], self.records[..., VARIANCE] + self._noise])

    def filtered(self) -> Array:
        mean, variance, innovation, precision = np.moveaxis(self.records[..., : PRECISION + 1], 2, 0)
        gain = variance * precision
        return np.array([mean + gain * innovation, variance * (1 - gain) + self._noise * np.isnan(self.images)])

    def smoothed(self, lag: int | None = None) -> Array:
        """The rows must be of one run."""
        rows, links = self.images.shape[1], self._links
        whole = 0 if lag is None else max(rows - 1 - lag, 0)
        windows = [*(slice(t, t + (lag or 0) + 1) for t in range(whole)), slice(whole, rows)]
        parts = [self._backward(links, window)[..., : 1 if window.start < whole else None] for window in windows]
        return np.asarray(self.filtered() + np.concatenate(parts, 2) * [[[1]], [[-1]]])

    def components(self) -> dict[str, Array]:
        """(row,) each, for one run. The level is in the series' own units, and the trend is its growth in a row.

        The others are what each adds to those before it, so they follow the level where they multiply.
        """
        own, undo = self.structure, self.structure.transform.undo
        pulls = np.empty((len(own), 1 + self.images.shape[1], own.size))
        self._backward(self._links, slice(None), pulls)
        states = pulls * own.system.wander[:, None] * np.r_[0, self.inputs.elapsed][:, None]
        states[:, 1:, LEVEL] += pulls[:, 1:, LEVEL] * self.records[..., JUMP]
        times = self.inputs.design[:, own.drift]
        turns = (pulls[:, 1:, own.drift] - times * pulls[:, 1:, LEVEL]) * self._turning
        states[:, 1:, own.drift] += turns
        states[:, 1:, LEVEL] -= times * turns
        states[:, 0] = np.matvec(self.before.gaussians, np.c_[pulls[:, 0], np.ones(len(own))])
        roll_out(states, self._known, own.system.blocks)
        terms = states[:, 1:] * self._known.design
        total = terms[..., LEVEL] + terms[..., own.drift]
        growth = states[:, 1:, SLOPE] + states[:, 1:, own.drift]
        found = {"level": undo(total).mean(0), "trend": (undo(total + growth) - undo(total)).mean(0)}
        harmonics = own.first_harmonic + np.arange(2 * len(own.periods))
        places = {f"season {p:g}": harmonics[own.periods.repeat(2) == p] for p in np.unique(own.periods)}
        places |= {"controls": np.arange(own.drift + 1, own.first_harmonic), "cycle": np.array([CYCLE])}
        for name, coordinates in places.items():
            wider = total + terms[..., coordinates].sum(2)
            found[name], total = (undo(wider) - undo(total)).mean(0), wider
        return found

    def paths(self, draws: Draws, rng: np.random.Generator) -> Array:
        """Paths (path, row) given all the rows of one run.

        The error of the smoother on a simulated series is a draw of its error on this one (Durbin and Koopman).
        """
        order = np.argsort(self.records[:, -1, VARIANCE] * self.records[:, -1, SCALE])
        members = order[(draws.ranks[:, 0] * len(order)).astype(int)]
        size = self.structure.size
        errors = [
            self._errors(members[some], Draws(*(part[some] for part in draws)), rng)
            for some in blocks(len(members), size * (size + draws.surprises.shape[1]))
        ]
        records = self.records[members]
        freedom = records[:, -1:, FREEDOM].clip(4)
        spreads = np.sqrt(records[..., SCALE] * freedom / chdtri(freedom, draws.ranks[:, 1:]))
        return self.structure[members].transform.undo(self._means[members] + spreads * np.concatenate(errors))

    def _errors(self, members: Array, draws: Draws, rng: np.random.Generator) -> Array:
        own, gaussians, inputs = self.structure[members], self.before.gaussians[members], self._known
        spreads = np.sqrt(np.c_[own.system.wander, own.system.noise])[:, None]  # the last shock is the noise
        shocks = rng.normal(size=(len(members), len(inputs.design), own.size + 1))
        shocks[..., [LEVEL, SLOPE, CYCLE, -1]] = draws.shocks[:, 1:]
        shocks = _set_along(shocks, spreads * np.c_[inputs.design, np.ones(len(inputs.design))], draws.surprises[:, 1:])
        roots = self._roots[members]
        moved = np.concatenate([own.system.blocks @ roots[:, : own.drift], roots[:, own.drift :]], 1)
        starts = rng.normal(size=(len(members), own.size))
        starts[:, [LEVEL, SLOPE, CYCLE, own.drift]] = draws.shocks[:, 0]
        starts = np.matvec(roots, _set_along(starts, inputs.design[0] @ moved, draws.surprises[:, 0]))[:, None]
        states = np.concatenate([starts, (shocks * spreads)[..., :-1] * np.sqrt(inputs.elapsed[:, None])], 1)
        turns = draws.turns * np.sqrt(self._turning[members])
        states[:, 1:, own.drift] += turns
        states[:, 1:, LEVEL] -= inputs.design[:, own.drift] * turns
        # An unknown control has variance 1, so it adds the square of its coefficient.
        effects = gaussians[..., -1] ** 2 / own.scales[:, None]
        states[:, 1:, CYCLE] += np.sqrt(effects @ np.isnan(self.inputs.drives).T) * rng.normal(size=shocks.shape[:2])
        roll_out(states, inputs, own.system.blocks)
        signals = np.vecdot(states[:, 1:], inputs.design)
        noises = own.system.noise[:, None] + effects @ np.isnan(self.inputs.design).T
        readings, is_missing = signals + np.sqrt(noises) * shocks[..., -1], np.isnan(self.images[0])
        if is_missing.all():
            return np.asarray(readings)
        gaussians[..., -1] = 0
        before = Moments(gaussians, self.before.scales[members])
        simulated = replace(self, structure=own, before=before, images=np.where(is_missing, np.nan, readings))
        smoothed = replace(simulated, inputs=inputs, outlier=np.inf).smoothed()[0]
        return np.asarray(np.where(is_missing, readings, signals) - smoothed)

    @property
    def _noise(self) -> Array:
        return self.structure.system.noise[:, None]

    @cached_property
    def _means(self) -> Array:
        return np.asarray(self.smoothed()[0])

    @cached_property
    def _roots(self) -> Array:
        """(member, state, state) of the covariances at the start. They are symmetric, so a column keeps its meaning."""
        values, vectors = np.linalg.eigh(self.before.gaussians[..., :-1])
        return np.asarray(vectors * np.sqrt(values.clip(0))[:, None] @ vectors.mT)

    @cached_property
    def _turning(self) -> Array:
        """(member, row) the variance of the drift's shock, for one run."""
        is_unseen = np.isnan(self.images) & (self.records[..., FREEDOM] > 0)
        return np.asarray(self.structure.system.turning[:, None] * np.where(is_unseen, self.inputs.elapsed, 0))

    @cached_property
    def _known(self) -> Inputs:
        return Inputs(np.nan_to_num(self.inputs.design), np.nan_to_num(self.inputs.drives), self.inputs.elapsed)

    @property
    def _links(self) -> Array:
        links = np.empty((*self.images.shape, self.structure.size))
        vars(self)["outcome"] = self.structure.filter(self.before, self.images, self.inputs, links, self.outlier)
        return links

    def _backward(self, links: Array, rows: slice, pulls: Array | None = None) -> Array:
        pulls = np.empty((len(links), 0, links.shape[2])) if pulls is None else pulls
        records, links = (np.ascontiguousarray(part[:, rows]) for part in (self.records, links))
        return backward(records, links, self._known.cut(rows), self.structure.system.blocks, pulls)


def _set_along(normals: Array, directions: Array, parts: Array) -> Array:
    """The standard normal vectors, with other `parts` along the `directions`."""
    units = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    return np.asarray(normals + units * (parts - np.vecdot(units, normals))[..., None])
