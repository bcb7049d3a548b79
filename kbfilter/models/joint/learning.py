"""Choose each group's atoms, and the coordinates that they depend on, by the likelihood of held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, scattered
from kbfilter.embeddings.space import Space, lift
from kbfilter.models.examples import Examples
from kbfilter.models.joint.branch_fit import MOST_BRANCHES, BranchShape, refitted
from kbfilter.models.joint.branches import Branches
from kbfilter.models.joint.groups import MOST_GROUPS, detection_sets, independent_groups, sorted_sets
from kbfilter.models.joint.layout import MOST_DIRECTIONS, Layout
from kbfilter.models.joint.patch_fit import PatchShape, pooled
from kbfilter.models.joint.patches import Patches
from kbfilter.models.joint.sensor import JointSensor
from kbfilter.models.sensor import LEAST_READINGS, SensorBank, useful_channels
from kbfilter.regression.ridge import FOLDS

MOST_ROWS = 6000
SCORED_ROWS = 500  # in each scored fold
BAG, FINAL_BAG = 2, 6  # mixtures without each fold, and with every row
GLANCED = 0  # the one fold that scores the first small models
WHOLE = FOLDS  # stands for no fold left out
SPARSE_COUNT = 4.0  # with a greater mean, a count is as good as a rounded reading
MOST_DROPS = 8  # coordinates, beyond which trying to drop each would cost too much
# Nats a row, in the density of the observation.
DOUBLING_PRICE = 0.01  # of a step's cost
IN_REACH = 0.3

Shape = PatchShape | BranchShape
Coordinates = tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """The training rows that the search uses."""

    examples: Examples
    seed: int

    @cached_property
    def rows(self) -> Array:
        return np.asarray(self.examples.known[scattered(len(self.examples.known), MOST_ROWS)])

    @cached_property
    def states(self) -> Array:
        return np.asarray(self.examples.states[self.rows, : self.examples.space.size].T)

    @cached_property
    def observations(self) -> Array:
        return self.examples.rows.observations[self.rows].astype(float)

    @cached_property
    def folds(self) -> Array:
        return np.asarray(self.examples.folds[self.rows])

    @cached_property
    def sparse(self) -> Array:
        totals, readings = np.nansum(self.observations, 0), np.isfinite(self.observations).sum(0)
        return np.asarray(self.examples.counts & (totals < SPARSE_COUNT * readings))

    @property
    def scored_folds(self) -> range:
        """Every other fold, where that gives enough rows."""
        return range(0, FOLDS, 1 + (len(self.rows) > 2 * SCORED_ROWS))

    @property
    def space(self) -> Space:
        return self.examples.observation_space

    @property
    def every_coordinate(self) -> Coordinates:
        return tuple(range(len(self.states)))

    def inputs(self, coordinates: Coordinates) -> Array:
        return lift(self.states[list(coordinates)], self.examples.space.angles[list(coordinates)]).T

    def score(self, bank: SensorBank, channels: Array, fold: int) -> float:
        """The mean log density of these `channels` in a fold's rows, each at its own state."""
        rows = np.flatnonzero(self.folds == fold)
        rows = rows[scattered(len(rows), SCORED_ROWS)]
        observations = np.where(np.isin(np.arange(bank.size), channels), self.observations[rows], np.nan)
        states = self.states[:, rows].astype(np.float32)
        return float(bank.paired_log_likelihood(states, observations).mean()) if len(rows) else 0.0


@dataclass
class Group:
    """Fits and scores for one group of channels."""

    sample: Sample
    channels: Array  # (detection, cell)
    _layouts: dict[tuple[Coordinates, int], Layout] = field(default_factory=dict)
    _branches: dict[tuple[Shape, Coordinates], Branches] = field(default_factory=dict)
    _scores: dict[tuple[Shape, Coordinates], float] = field(default_factory=dict)

    @cached_property
    def starts(self) -> list[Shape]:
        """One or two small models of each kind."""
        layout = self._layout(self.sample.every_coordinate, GLANCED)
        size, rows = layout.directions.shape[1], int(self._has_readings.sum())
        atoms, detections = 2 ** int(np.log2(np.clip(rows / 40, 1, 16))), len(self.channels)
        shapes: list[Shape] = [PatchShape(atoms, False, 2 if size > 3 else None)] * (detections == 1)
        shapes += [PatchShape(atoms, True, None if size <= 8 else 2)] * (size > 0)
        complete = np.count_nonzero(np.isfinite(layout.project(layout.read(self.sample.observations))).all(2), 1) > 0
        if not len(layout.is_binary) and min(complete[own].sum() for own in self._subsets) >= LEAST_READINGS:
            shapes.append(BranchShape(min(max(detections, 2), MOST_BRANCHES // 2), 4.0))
        return shapes

    @cached_property
    def glance(self) -> float:
        """A quick score: the best of the starts on one fold, with no bag."""
        everything, fold = self.sample.every_coordinate, GLANCED
        return max(self._fold_score(shape, everything, fold, 1) for shape in self.starts)

    @cached_property
    def choice(self) -> tuple[Shape, Coordinates]:
        """Climb from the best start of each kind."""
        coordinates = self.sample.every_coordinate
        starts = sorted(self.starts, key=lambda shape: -self.score(shape, coordinates))
        coordinates = self._relevant(starts[0], coordinates)
        layout, rows = self._layout(coordinates, GLANCED), int(self._has_readings.sum()) * len(self.channels)

        def score(shape: Shape) -> float:
            return self.score(shape, coordinates) - DOUBLING_PRICE * float(np.log2(shape.cost))

        hopeful = [start for start in starts if score(start) >= score(starts[0]) - IN_REACH * self._width]
        ends = [_climb(start, lambda shape: shape.neighbours(rows, layout), score) for start in hopeful]
        best = max(ends, key=score)
        return best, self._relevant(best, coordinates)

    def score(self, shape: Shape, coordinates: Coordinates) -> float:
        if (key := (shape, coordinates)) not in self._scores:
            self._scores[key] = float(np.mean([self._fold_score(*key, fold, BAG) for fold in self.sample.scored_folds]))
        return self._scores[key]

    def sensor(self) -> JointSensor:
        shape, coordinates = self.choice
        fits = [self._atoms(shape, coordinates, fold, FINAL_BAG if fold == WHOLE else BAG) for fold in range(WHOLE + 1)]
        fits = [fit.tiled(self.sample.inputs(coordinates)) if isinstance(fit, Branches) else fit for fit in fits]
        return self._sensor(coordinates, fits[WHOLE], tuple(fits[:WHOLE]))

    @property
    def _width(self) -> int:
        return int(self.channels.size)

    def _relevant(self, shape: Shape, everything: Coordinates) -> Coordinates:
        """Drop each coordinate that does not pay. One alone is tried too, as many idle ones can hide it."""
        kept = everything
        for coordinate in everything[::-1] if len(everything) <= MOST_DROPS else ():
            fewer = tuple(other for other in kept if other != coordinate)
            if fewer and self.score(shape, fewer) > self.score(shape, kept) - DOUBLING_PRICE:
                kept = fewer
        singles = [(coordinate,) for coordinate in everything] if len(kept) > 2 else []
        return max([kept, *singles], key=lambda coordinates: self.score(shape, coordinates))

    @cached_property
    def _has_readings(self) -> Array:
        return np.asarray(np.isfinite(self.sample.observations[:, self.channels]).any((1, 2)))

    @cached_property
    def _subsets(self) -> list[Array]:
        """The rows to learn from without each fold, and then all. A fold that has nearly all the readings stays in."""
        usable = self._has_readings
        others = [usable & (self.sample.folds != fold) for fold in range(FOLDS)]
        return [rows if rows.sum() >= LEAST_READINGS else usable for rows in others] + [usable]

    def _layout(self, coordinates: Coordinates, fold: int = WHOLE) -> Layout:
        """Directions that had been picked with a fold's help would flatter its score."""
        if self._width <= MOST_DIRECTIONS:
            coordinates, fold = self.sample.every_coordinate, WHOLE
        if (coordinates, fold) not in self._layouts:
            sample, rows = self.sample, self._subsets[fold]
            self._layouts[coordinates, fold] = Layout.fit(
                sample.inputs(coordinates)[rows], sample.observations[rows], self.channels, sample.space, sample.sparse
            )
        return self._layouts[coordinates, fold]

    def _atoms(self, shape: Shape, coordinates: Coordinates, fold: int, bag: int) -> Patches | Branches:
        layout, rows = self._layout(coordinates, fold), self._subsets[fold]
        inputs, observations = self.sample.inputs(coordinates), self.sample.observations
        rng = np.random.default_rng([self.sample.seed, fold])
        if isinstance(shape, PatchShape):
            return pooled([shape.fit(layout, inputs[rows], layout.read(observations[rows]), rng) for _ in range(bag)])
        if bag == 1:
            return shape.fit(layout, inputs[rows], layout.read(observations[rows]), rng, tries=1)
        # Every fold starts from one fit, so that the scores are those of the very branches that are kept.
        if (shape, coordinates) not in self._branches:
            whole, usable = self._layout(coordinates), self._subsets[WHOLE]
            self._branches[shape, coordinates] = shape.fit(whole, inputs[usable], whole.read(observations[usable]), rng)
        return refitted(self._branches[shape, coordinates], layout, inputs[rows], observations[rows])

    def _sensor(
        self, coordinates: Coordinates, atoms: Patches | Branches, held_out: tuple[Patches | Branches, ...] = ()
    ) -> JointSensor:
        return JointSensor(np.array(coordinates), self.sample.examples.space.angles[list(coordinates)], atoms, held_out)

    def _fold_score(self, shape: Shape, coordinates: Coordinates, fold: int, bag: int) -> float:
        sensor = self._sensor(coordinates, self._atoms(shape, coordinates, fold, bag))
        return self.sample.score(SensorBank((sensor,), len(self.sample.sparse)), self.channels, fold)


def learn_joint(
    examples: Examples, seed: int, ordinary: SensorBank | None = None, margin: float = 0.0
) -> list[JointSensor]:
    """Sensors for every useful channel or, given the `ordinary` sensor, for just those that they explain better
    by a `margin` in nats a row.

    Small models are tried first, so finding that no channel needs one costs a few fits.
    """
    sample = Sample(examples, seed)
    rivals = [ordinary.without(fold) for fold in sample.scored_folds] if ordinary else []

    def is_hopeful(group: Group) -> bool:
        return not rivals or group.glance > sample.score(rivals[0], group.channels, GLANCED) + margin

    def is_needed(group: Group) -> bool:
        scores = [
            sample.score(rival, group.channels, fold) for rival, fold in zip(rivals, sample.scored_folds, strict=False)
        ]
        return not rivals or group.score(*group.choice) > np.mean(scores) + margin

    groups = [part for group in _groups(sample) if is_hopeful(group) for part in _split(group) if is_hopeful(part)]
    return [group.sensor() for group in groups if is_needed(group)]


def _split(group: Group) -> list[Group]:
    """A few channels one by one, if that is better. Sharp curves can pass for a tie between their channels."""
    if len(group.channels) > 1 or not 1 < group.channels.size <= MOST_GROUPS:
        return [group]
    singles = [Group(group.sample, channel.reshape(1, 1)) for channel in group.channels[0]]
    return singles if sum(single.glance for single in singles) > group.glance else [group]


def _groups(sample: Sample) -> list[Group]:
    inputs, useful = sample.inputs(sample.every_coordinate), useful_channels(sample.observations.T)
    counts, readings = useful[sample.sparse[useful]], useful[~sample.sparse[useful]]

    def apart(channels: Array) -> list[Group]:
        groups = independent_groups(inputs, sample.observations[:, channels])
        return [Group(sample, channels[group][None]) for group in groups]

    groups = [Group(sample, counts[None])] if len(counts) else []
    values = sample.space.restore(sample.observations)
    proposals = [*detection_sets(inputs, values[:, readings]), *sorted_sets(values[:, readings])]
    for tables in [[readings[table] for table in own] for own in proposals]:
        if not np.isin(tables[0], readings).all():
            continue
        unordered = max((Group(sample, table) for table in tables), key=lambda group: group.glance)
        if unordered.glance > sum(group.glance for group in apart(np.sort(tables[0].ravel()))):
            groups.append(unordered)
            readings = np.setdiff1d(readings, tables[0])
    return groups + apart(readings)


def _climb(at: Shape, neighbours: Callable[[Shape], Sequence[Shape]], score: Callable[[Shape], float]) -> Shape:
    while better := next((shape for shape in neighbours(at) if score(shape) > score(at)), None):
        at = better
    return at
