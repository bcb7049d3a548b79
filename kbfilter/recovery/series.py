"""A whole result's steps, kept as the stretches that they were computed in."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.mixture import chain
from kbfilter.embeddings.space import Space
from kbfilter.embeddings.units import on_some
from kbfilter.recovery import moments
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import Estimate, Pending, Stored, joined, stored_sizes


class Series:
    def __init__(self, parts: Sequence[Estimate], space: Space) -> None:
        self.parts, self.space = tuple(parts), space

    @cached_property
    def density(self) -> Density:
        return Density(chain([part.mixture for part in self.parts]), self.space)

    @cached_property
    def diagnostics(self) -> dict[str, Array]:
        return {
            name: np.concatenate([part.diagnostics[name] for part in self.parts]) for name in self.parts[0].diagnostics
        }

    @cached_property
    def covariance(self) -> Array:
        return moments.covariance(self.density)

    def mean(self) -> Array:
        return np.concatenate([self._mean(part) for part in self.parts])

    def _mean(self, part: Estimate) -> Array:
        if isinstance(part, Pending) and not self.space.classes:
            return part.mean()
        return moments.mean(Density(part.mixture, self.space))

    def take(self, steps: Array) -> "Series":
        ends = np.cumsum([len(part) for part in self.parts])
        owners = ends.searchsorted(steps, side="right")
        runs = [run for run in np.split(np.arange(len(steps)), np.flatnonzero(np.diff(owners)) + 1) if len(run)]
        parts = [self.parts[k][steps[run] - ends[k] + len(self.parts[k])] for run in runs for k in [owners[run[0]]]]
        return Series(parts or [self.parts[0][steps]], self.space)

    def stored(self) -> Stored:
        return joined(self.parts)

    def marginal(self, coordinates: Array) -> "Series":
        whole = self.stored()
        part = Stored(
            whole.mixture.marginal(coordinates),
            whole.atoms[:, coordinates],
            whole.atom_weights,
            whole.diagnostics,
            on_some(whole.kernel, coordinates),
        )
        return Series([part], self.space.select(coordinates))


def at_steps(parts: Sequence[Pending], steps: Array, start: int) -> Iterator[Pending]:
    """What consecutive `parts`, the first of which begins at `start`, hold of some sorted `steps`."""
    for part in parts:
        if len(own := steps[slice(*steps.searchsorted([start, start + len(part)]))]):
            yield part[own - start]
        start += len(part)


def lightened(part: Pending, held_bytes: int) -> Estimate:
    """Once a result is large, its embeddings give way to the stored form wherever that is smaller."""
    stored_bytes = max(6000, 8 * stored_sizes(part.space.size)[0] * part.space.size**2) * len(part)
    return part.stored() if held_bytes > 400e6 and part.bytes > stored_bytes else part
