"""Filters on point atoms, made of any transition and any update.

The backward pass only reweights the atoms that the forward pass left, so a path is a choice of one atom at each row.
Sampling paths and finding the likeliest are then the algorithms of a hidden Markov model, linear in the length.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, cast, runtime_checkable

import numpy as np

from kbfilter.core.arrays import Array, effective_count
from kbfilter.core.compiled import compiled, plain
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief, Rows
from kbfilter.embeddings.pooling import Resolution
from kbfilter.embeddings.space import Space
from kbfilter.filters.known import pinned
from kbfilter.filters.recursive import B, Latest, Reversible, Step
from kbfilter.recovery.cloud import Points
from kbfilter.recovery.density import Density

VITERBI_ATOMS = (16, 96)  # the least and the most


class Transition(Protocol[B]):
    """The kernel sum rule: from the belief at one row to the belief at the next."""

    @property
    def resolution(self) -> Resolution: ...

    @property
    def cost(self) -> float: ...

    @property
    def extrapolates(self) -> bool:
        """Whether its atoms can leave the training states."""

    def start(self, prior: Belief | None = None) -> B:
        """The training prior, or else the points of `prior` on this transition's own atoms."""

    def predict(self, belief: B, control: Array, elapsed: float, row: int) -> B: ...

    def backward(self, before: B, predicted: B, later: Array, control: Array, elapsed: float) -> Array:
        """Turn weights (..., atom) on the atoms that were `predicted` into weights on the atoms `before`."""

    def without(self, fold: int) -> Self: ...


@runtime_checkable
class Flexible(Protocol):
    """A transition that may also take part of a step, and go on from atoms that were moved onto a known state."""

    @property
    def is_flexible(self) -> bool: ...


@runtime_checkable
class Tabulated(Protocol):
    """A transition with a table of the moves between some evenly spaced atoms, which paths can read directly."""

    @property
    def atoms(self) -> Array: ...

    def moves_into(self, chosen: Array, control: Array, elapsed: float) -> Array:
        """(chosen, atom) the chance of reaching each of the `chosen` atoms from every one."""


class Update(Protocol[B]):
    """Bayes' rule: reweight a belief's atoms by an observation."""

    @property
    def has_density(self) -> bool: ...

    @property
    def extrapolates(self) -> bool: ...

    @property
    def cost(self) -> float:
        """For each atom."""

    def prepare(self, observations: Array) -> Sequence[Any]:
        """The work that does not depend on the belief, for many rows at once; one entry per row."""

    def apply(self, belief: B, evidence: Any) -> tuple[B, float]:
        """The new belief, and the log likelihood of the observation."""

    def observe(self, belief: B, rng: np.random.Generator) -> Belief:
        """The embedding of the observation that the belief expects; NaN in channels that are not modelled."""

    def without(self, fold: int) -> Self: ...


@runtime_checkable
class NoisyUpdate(Protocol):
    """An update that can trust some readings less."""

    def prepare_noisy(self, observations: Array, extra_noise: Array) -> Sequence[Any]:
        """As `prepare`, for readings that have gained this much variance (row, channel)."""


@stored("weighted-filter")
@dataclass(frozen=True)
class WeightedFilter(Reversible[B]):
    transition: Transition[B]
    rule: Update[B]
    space: Space

    @property
    def cost(self) -> float:
        return self.transition.cost + self.rule.cost * len(self.first(None).weights)

    @property
    def has_density(self) -> bool:
        return self.rule.has_density

    @property
    def extrapolates(self) -> bool:
        return self.transition.extrapolates and self.rule.extrapolates

    @property
    def assumes_steering(self) -> bool:
        return getattr(self.transition, "assumes_steering", False)

    @property
    def heeds_extra_noise(self) -> bool:
        return isinstance(self.rule, NoisyUpdate)

    @property
    def heeds_known_states(self) -> bool:
        return isinstance(self.transition, Flexible) and self.transition.is_flexible

    @property
    def splits_steps(self) -> bool:
        return self.heeds_known_states

    def without(self, fold: int) -> Self:
        return replace(self, transition=self.transition.without(fold), rule=self.rule.without(fold))

    def first(self, prior: Belief | None) -> B:
        return self.transition.start(prior and prior.as_points())

    def predict(self, belief: B, control: Array, elapsed: float, row: int) -> B:
        return self.transition.predict(belief, control, elapsed, row)

    def prepare(self, rows: Rows) -> Sequence[Any]:
        if rows.extra_noise is not None and isinstance(self.rule, NoisyUpdate):
            return self.rule.prepare_noisy(rows.observations, rows.extra_noise)
        return self.rule.prepare(rows.observations)

    def update(self, belief: B, evidence: Any) -> tuple[B, float]:
        return self.rule.apply(belief, evidence)

    def condition(self, belief: B, known: Array) -> B:
        return cast(B, pinned(belief, known, self.space)) if self.heeds_known_states else belief

    def expect(self, belief: B, control: Array, rng: np.random.Generator) -> Belief:
        return self.rule.observe(belief, rng)

    def gather(self, beliefs: Iterable[B], count: int) -> Points:
        return Points.gather(beliefs, count, self._resolution)

    def backward(self, before: B, predicted: B, later: B, control: Array, elapsed: float) -> B:
        weights = self.transition.backward(before, predicted, later.weights, control, elapsed)
        return replace(before, weights=np.asarray(weights / weights.sum(), before.weights.dtype))

    def sample_paths(self, state: Latest[B], rows: Rows, count: int, rng: np.random.Generator) -> Array:
        """Backward sampling (Godsill, Doucet and West 2004)."""
        steps = list(self.steps(state, rows))
        paths = np.empty((len(rows), count, self.space.size))
        origins, owners = steps[-1].filtered.weights[None], np.zeros(count, np.intp)
        for t, uniforms in zip(reversed(range(len(rows))), rng.random((len(rows), count)), strict=True):
            chosen, distinct, owners = _drawn(plain(origins, np.float32), owners, uniforms)
            paths[t] = steps[t].filtered.points[: self.space.size].take(chosen, 1).T
            if t:
                origins = self._origins(steps, rows, t, distinct)
        return paths

    def most_probable_path(self, state: Latest[B], rows: Rows) -> Array:
        """The Viterbi algorithm, over the atoms that smoothing finds likeliest at each row."""
        steps = list(self.steps(state, rows))
        smoothed = np.array([belief.weights for belief in self.smoothed(steps, rows, 0, len(rows) - 1)])
        count = int(np.clip(np.quantile(effective_count(smoothed), 0.9), *VITERBI_ATOMS))
        cloud = self.gather((step.filtered for step in steps), len(steps))
        kept = np.argsort(-smoothed, 1)[:, :count]
        places = np.take_along_axis(cloud.points, kept[:, None], 2).mT
        log_masses = np.log(np.take_along_axis(cloud.weights, kept, 1).clip(1e-30))
        # An atom's weight is a mass. Where atoms crowd together, the same mass means a higher density.
        crowding = np.zeros(kept.shape)
        if len(uneven := np.flatnonzero([not self._is_tabulated(step.filtered) for step in steps])):
            density = Density(cloud[uneven].recover(self.space, 8), self.space)
            crowding[uneven] = density.log_density(places[uneven]) - log_masses[uneven]
        scores, links = log_masses[-1] + crowding[-1], []
        for t in range(len(rows) - 1, 0, -1):
            scores, link = _best_links(scores, plain(self._origins(steps, rows, t, kept[t]), np.float32), kept[t - 1])
            scores += crowding[t - 1]
            links.append(link)
        path = [scores.argmax()]
        for link in reversed(links):
            path.append(link[path[-1]])
        return np.asarray(places[np.arange(len(rows)), path], float)

    def _origins(self, steps: Sequence[Step[B]], rows: Rows, t: int, chosen: Array) -> Array:
        """For each `chosen` atom of row t, weights on the atoms of the row before, in proportion only."""
        before, step, move = steps[t - 1].filtered, steps[t], (rows.controls[t], rows.elapsed[t])
        if step.is_fresh:
            return np.broadcast_to(before.weights, (len(chosen), len(before.weights)))
        if self._table and self._is_tabulated(before) and self._is_tabulated(step.predicted):
            return np.asarray(self._table.moves_into(chosen, *move) * before.weights)
        alone = np.zeros((len(chosen), len(before.weights)), np.float32)
        alone[np.arange(len(chosen)), chosen] = 1
        return self.transition.backward(before, step.predicted, alone, *move)

    def _is_tabulated(self, belief: B) -> bool:
        return self._table is not None and belief.points is self._table.atoms

    @cached_property
    def _table(self) -> Tabulated | None:
        return self.transition if isinstance(self.transition, Tabulated) else None

    @cached_property
    def _resolution(self) -> Resolution:
        whole, size = self.transition.resolution, self.space.size
        return whole._replace(blur=whole.blur[:size], fallback=whole.fallback[:size])


@compiled
def _best_links(scores: Array, origins: Array, kept: Array) -> tuple[Array, Array]:
    """For each `kept` atom of a row, the best log score of a path on from it, and which later atom that goes to."""
    best, links, peak = np.zeros(len(kept)), np.zeros(len(kept), np.intp), scores.max()
    for later in range(len(scores)):
        total = 1e-300
        for atom in range(origins.shape[1]):
            total += origins[later, atom]
        odds = math.exp(scores[later] - peak)
        for k in range(len(kept)):
            option = odds * max(origins[later, kept[k]] / total, 1e-30)
            if option > best[k]:
                best[k], links[k] = option, later
    for k in range(len(kept)):
        best[k] = math.log(best[k])
    return best, links


@compiled
def _drawn(weights: Array, owners: Array, uniforms: Array) -> tuple[Array, Array, Array]:
    """An atom for each path, from its owner's row of `weights`. Also the distinct atoms, and each path's among them."""
    atoms, chosen, later = weights.shape[1], np.empty_like(owners), np.empty_like(owners)
    edges, places, distinct, count = np.zeros((len(weights), atoms)), np.full(atoms, -1), np.empty_like(owners), 0
    for k in range(len(weights)):
        total = 0.0
        for atom in range(atoms):
            total += max(weights[k, atom], 0)
            edges[k, atom] = total
    for path in range(len(owners)):
        low, high, level = 0, atoms - 1, uniforms[path] * edges[owners[path], -1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if edges[owners[path], middle] < level else (low, middle)
        if places[low] < 0:
            places[low], distinct[count], count = count, low, count + 1
        chosen[path], later[path] = low, places[low]
    return chosen, distinct[:count], later
