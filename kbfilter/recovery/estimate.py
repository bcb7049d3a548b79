"""A stretch of posterior, either still as the filters' embeddings or in the form that is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, blocks, pad_to, scattered
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, USUAL_KERNEL
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.mixture import Mixture, blend, chain
from kbfilter.embeddings.space import Space, lift
from kbfilter.recovery.cloud import Cloud, thin
from kbfilter.recovery.density import Density

WIDTHS = np.array([0.5, 0.75, 1.0, 1.4, 2.0, 4.0])
AS_IS = np.r_[WIDTHS == 1, 0.0]
"""Shares of each width, and last of a density as broad as the training states."""

MEMBER_COMPONENTS = 10
MIXTURE_BYTES = 5000
ATOM_BYTES = 2500


@stored("region")
@dataclass(frozen=True)
class Region:
    """Where the training states lie."""

    states: Array  # (example, coordinate)
    angles: Array
    covariance: Array
    reach: float  # no part of the training runs lay much further than this from the rest

    @classmethod
    def around(cls, states: Array, angles: Array, folds: Array) -> "Region":
        kept = scattered(len(states), 2000)
        states, folds = states[kept], folds[kept]
        lifted = lift(states.T, angles).T
        gaps = [KDTree(lifted[folds != k]).query(lifted[folds == k])[0] for k in np.unique(folds) if (folds != k).any()]
        reach = max(float(np.quantile(np.concatenate(gaps), 0.99)) if gaps else 0.0, 0.25)
        covariance = np.atleast_2d(np.cov(states.T)) + 1e-10 * np.eye(len(angles))
        return cls(states, angles, covariance, min(1.5 * reach, np.sqrt(len(angles))))

    def mass_outside(self, mixture: Mixture) -> Array:
        used = mixture.weights > 1e-4
        distances = self._tree.query(lift(mixture.means[used].T, self.angles).T)[0]
        return np.bincount(np.nonzero(used)[0], mixture.weights[used] * (distances > self.reach), len(mixture))

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(lift(self.states.T, self.angles).T)


def stored_sizes(size: int) -> tuple[int, int]:
    """The most components and atoms that a step stores, for a state of this size."""
    return min(max(MIXTURE_BYTES // (8 * (1 + size + size**2)), 4), 64), ATOM_BYTES // (4 * (size + 1))


def broadened(mixture: Mixture, covariance: Array) -> Mixture:
    """One broad component about the same mean."""
    steps = len(mixture)
    return Mixture(np.ones((steps, 1)), mixture.mean()[:, None], np.tile(2 * covariance, (steps, 1, 1, 1)))


@stored("widening")
@dataclass(frozen=True)
class Widening:
    """How each member's density is stretched into variants: one for each width, then a broad one."""

    widths: Array
    shares: Array  # (member, variant), each row summing to 1

    def variants(self, member: int, mixture: Mixture, covariance: Array) -> list[Mixture]:
        """Those with a share. None of them moves the mean."""
        wanted = self.shares[member] > 0
        variants = [mixture.widened(width) for width in self.widths[wanted[:-1]]]
        return [*variants, broadened(mixture, covariance)] if wanted[-1] else variants

    def apply(self, mixtures: Sequence[Mixture], member_shares: Array, covariance: Array) -> Mixture:
        """Blend the members' densities, whose shares are (step or 1, member)."""
        variants = [one for k, mixture in enumerate(mixtures) for one in self.variants(k, mixture, covariance)]
        return blend(variants, (member_shares[:, :, None] * self.shares)[:, self.shares > 0])


@dataclass(frozen=True)
class Stored:
    mixture: Mixture
    atoms: Array  # (step, coordinate, atom)
    atom_weights: Array  # (step, atom)
    diagnostics: dict[str, Array]
    kernel: Kernel = USUAL_KERNEL

    def __len__(self) -> int:
        return len(self.mixture)

    def __getitem__(self, steps: Array) -> "Stored":
        diagnostics = {name: values[steps] for name, values in self.diagnostics.items()}
        return Stored(self.mixture[steps], self.atoms[steps], self.atom_weights[steps], diagnostics, self.kernel)

    def mean(self) -> Array:
        return self.mixture.mean()

    def embeddings(self) -> tuple[Array, Array]:
        return self.atoms, self.atom_weights

    def stored(self) -> "Stored":
        return self


@dataclass(frozen=True)
class Pending:
    """The members' embeddings. A density is recovered from them only when one is asked for."""

    clouds: tuple[Cloud, ...]
    shares: Array  # (step, member)
    widening: Widening
    lost: Array  # (step,) the share given to a broad density, as the observations stop fitting
    space: Space
    region: Region | None  # None for embeddings from elsewhere
    recorded: dict[str, Array]  # diagnostics taken while filtering

    @classmethod
    def plain(cls, cloud: Cloud, space: Space) -> "Pending":
        """One cloud, recovered as it is."""
        steps = len(cloud)
        return cls((cloud,), np.ones((steps, 1)), Widening(WIDTHS, AS_IS[None]), np.zeros(steps), space, None, {})

    def __len__(self) -> int:
        return len(self.shares)

    def __getitem__(self, steps: Array) -> "Pending":
        recorded = {name: values[steps] for name, values in self.recorded.items()}
        clouds = tuple(cloud[steps] for cloud in self.clouds)
        part = replace(self, clouds=clouds, shares=self.shares[steps], lost=self.lost[steps], recorded=recorded)
        if "mixture" in self.__dict__ or len(steps) > len(self):
            part.__dict__["mixture"] = self.mixture[steps]
        return part

    @property
    def bytes(self) -> int:
        return sum(cloud.bytes for cloud in self.clouds)

    @property
    def kernel(self) -> Kernel:
        return self.clouds[0].kernel

    def mean(self) -> Array:
        if len(self.clouds) == 1:
            return self.clouds[0].mean()
        return np.asarray(sum(self.shares[:, [k]] * cloud.mean() for k, cloud in enumerate(self.clouds)))

    @cached_property
    def mixture(self) -> Mixture:
        room = stored_sizes(self.space.size)[0]
        if self.region is None:
            return self.clouds[0].recover(self.space, min(room, 32))
        mixtures = [cloud.recover(self.space, min(room - 1, MEMBER_COMPONENTS)) for cloud in self.clouds]
        body = self.widening.apply(mixtures, self.shares, self.region.covariance).reduced(room - 1)
        floor = np.maximum(self.lost, RESTART)
        return blend([body, broadened(body, self.region.covariance)], np.c_[1 - floor, floor])

    @cached_property
    def diagnostics(self) -> dict[str, Array]:
        effective, repaired = (self.shares * np.stack([cloud.diagnostics() for cloud in self.clouds], 2)).sum(2)
        found = {"effective_atoms": effective, "repaired_mass": repaired}
        if self.region is not None:
            is_outside = self.region.mass_outside(self.mixture) > 0.5
            found["outside_training"] = is_outside | self.recorded.get("outside_training", False)
        return found | self.recorded | found

    def embeddings(self) -> tuple[Array, Array]:
        """Every member's atoms (step, coordinate, atom) with their weights, signs and all."""
        each = [cloud.atoms() for cloud in self.clouds]
        points = [np.broadcast_to(own, (len(self), *own.shape[1:])) for own, _ in each]
        weights = [own * self.shares[:, [k]] for k, (_, own) in enumerate(each)]
        return np.concatenate(points, 2), np.concatenate(weights, 1)

    def stored(self) -> Stored:
        """A filter's atoms are often training states, which a result must not give away, so none is kept."""
        count = stored_sizes(self.space.size)[1]
        if self.region is None:
            atoms, weights = thin(*self.embeddings(), count)
        else:
            parts = blocks(len(self), count * (self.mixture.components + self.space.size**2))
            atoms = np.concatenate([Density(self.mixture[rows], self.space).quadrature(count).mT for rows in parts])
            weights = np.full((len(self), count), 1 / count)
        return Stored(self.mixture, atoms.astype(np.float32), weights.astype(np.float32), self.diagnostics, self.kernel)


Estimate = Pending | Stored


def joined(parts: Sequence[Estimate]) -> Stored:
    kept = [part.stored() for part in parts]
    count = max(part.atom_weights.shape[1] for part in kept)
    return Stored(
        chain([part.mixture for part in kept]),
        np.concatenate([pad_to(part.atoms, count, 2) for part in kept]),
        np.concatenate([pad_to(part.atom_weights, count, 1, 0.0) for part in kept]),
        {name: np.concatenate([part.diagnostics[name] for part in kept]) for name in kept[0].diagnostics},
        kept[0].kernel,
    )
