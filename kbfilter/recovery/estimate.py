"""A stretch of posterior, either still as the filters' embeddings or in the form that is stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from kbfilter.core.arrays import Array, blocks, pad_to, scattered
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import RESTART, USUAL_KERNEL
from kbfilter.embeddings.kernels import Kernel
from kbfilter.embeddings.mixture import Mixture, blend, chain
from kbfilter.embeddings.space import Space, lift
from kbfilter.recovery import moments
from kbfilter.recovery.cloud import Cloud, compact_mean, on_one_turn, thin
from kbfilter.recovery.density import Density

WIDTHS = np.array([0.5, 0.75, 1.0, 1.4, 2.0, 4.0])
AS_IS = np.r_[WIDTHS == 1, 0.0]
"""Shares of each width, and last of a density as broad as the training states."""

MEMBER_COMPONENTS = 10
MIXTURE_BYTES = 5000
ATOM_BYTES = 2500
HEDGE = 0.02  # the most that the broad component adds to a variance while nothing is amiss
FEW_ROWS = 50


def unseen_breadth(rows: float) -> float:
    """How many times the variance of so many training rows the state's own may be, as few rows show only a part."""
    return 1 + (FEW_ROWS / rows) ** 2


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
        breadth = unseen_breadth(len(states))
        kept = scattered(len(states), 2000)
        states, folds = states[kept], folds[kept]
        reach = max(float(np.quantile(gaps_between_folds(lift(states.T, angles).T, folds), 0.99)), 0.25)
        covariance = breadth * np.atleast_2d(np.cov(states.T)) + 1e-10 * np.eye(len(angles))
        return cls(states, angles, covariance, min(1.5 * reach, np.sqrt(len(angles))))

    def mass_outside(self, mixture: Mixture) -> Array:
        used = mixture.weights > 1e-4
        # Any training state within reach will do, and the nearest is far dearer to find among many coordinates.
        places = lift(mixture.means[used].T, self.angles).T
        distances = self._tree.query(places, eps=100)[0]
        is_far = distances > self.reach
        distances[is_far] = self._tree.query(places[is_far], distance_upper_bound=self.reach)[0]
        return np.bincount(np.nonzero(used)[0], mixture.weights[used] * (distances > self.reach), len(mixture))

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(lift(self.states.T, self.angles).T)


def gaps_between_folds(points: Array, folds: Array) -> Array:
    """The distance from each of `points` (point, coordinate) to the nearest of another fold; one 0 if there is none."""
    gaps = [KDTree(points[folds != k]).query(points[folds == k])[0] for k in np.unique(folds) if (folds != k).any()]
    return np.concatenate(gaps or [np.zeros(1)])


def stored_sizes(size: int) -> tuple[int, int]:
    """The most components and atoms that a step stores, for a state of this size."""
    return min(max(MIXTURE_BYTES // (8 * (1 + size + size**2)), 8), 64), max(ATOM_BYTES // (4 * (size + 1)), 2 * size)


def broadened(mixture: Mixture, covariance: Array) -> Mixture:
    """One broad component about the same mean."""
    steps = len(mixture)
    return Mixture(np.ones((steps, 1)), mixture.mean()[:, None], np.tile(2 * covariance, (steps, 1, 1, 1)))


class Mix(NamedTuple):
    """How the members' beliefs are put together at each step. It keeps their mean, averaged by the shares."""

    shares: Array  # (step, member)
    widths: Array  # (step, member) what the standard deviations of a member's components are multiplied by
    shifts: Array | None = None  # (step, member, coordinate)

    def at(self, steps: Array | slice) -> "Mix":
        return Mix(self.shares[steps], self.widths[steps], None if self.shifts is None else self.shifts[steps])

    def shift(self, member: int) -> Array:
        """(step, coordinate or 1)."""
        return np.zeros((len(self.shares), 1)) if self.shifts is None else self.shifts[:, member]


@stored("widening")
@dataclass(frozen=True)
class Widening:
    """How each member's density is stretched into variants: one for each width, then a broad one."""

    widths: Array
    shares: Array  # (member, variant), each row summing to 1
    ceiling: float = math.inf  # a variance, in standard units, that no component is stretched past

    @classmethod
    def none(cls, members: int) -> "Widening":
        return cls(np.ones(1), np.tile([1.0, 0.0], (members, 1)))

    def factors(self, variances: Array, width: float | Array) -> Array:
        """What a `width` multiplies the standard deviation by, along axes that have these `variances`.

        Where a belief is as wide as the ceiling it knows nothing, so it has nothing to be wrong about. With r the ratio
        of the variance to the ceiling, the width acts on the rest of the precision: 1 / f² = r + (1 − r) / width².
        """
        return np.asarray(width / np.sqrt(1 + (variances / self.ceiling).clip(0, 1) * (width**2 - 1)))

    def stretched(self, mixture: Mixture, width: float | Array) -> Mixture:
        """Each component about its own mean, along its own axes. `width` is a number or (step,)."""
        width = np.reshape(width, (-1, 1, 1))
        if self.ceiling == math.inf or (width == 1).all():
            return mixture.widened(width[..., None])
        variances, axes = mixture.spectrum
        gains = variances.clip(0) * (self.factors(variances, width) ** 2 - 1)
        return replace(mixture, covariances=mixture.covariances + (axes * gains[..., None, :]) @ axes.mT)

    def variants(self, member: int, mixture: Mixture, covariance: Array) -> Iterator[Mixture]:
        """Those with a share, one at a time as each may be large. None of them moves the mean."""
        wanted = self.shares[member] > 0
        yield from (self.stretched(mixture, width) for width in self.widths[wanted[:-1]])
        if wanted[-1]:
            yield broadened(mixture, covariance)

    def body(self, mixtures: Sequence[Mixture], mix: Mix) -> Mixture:
        """The blend of the members' densities, without the broad variant."""
        shares = self.shares[:, :-1] + 1e-9 * ~self.shares[:, :-1].any(1, keepdims=True)
        variants = [
            self.stretched(mixtures[k], mix.widths[:, k] * self.widths[variant]).shifted(mix.shift(k))
            for k, variant in np.argwhere(shares)
        ]
        weights = (mix.shares[:, :, None] * shares)[:, shares > 0]
        return blend(variants, weights / weights.sum(1, keepdims=True))

    def draw(self, member: int, count: int, rng: np.random.Generator) -> Array:
        """So many widths, as often as their shares say."""
        shares = self.shares[member, :-1] + 1e-12
        return rng.choice(self.widths, count, p=shares / shares.sum())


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

    def embeddings(self) -> tuple[Array, Array]:
        return self.atoms, self.atom_weights

    def stored(self) -> "Stored":
        return self


@dataclass(frozen=True)
class Pending:
    """The members' embeddings. A density is recovered from them only when one is asked for."""

    clouds: tuple[Cloud, ...]
    mix: Mix
    widening: Widening
    lost: Array  # (step,) the share given to a broad density, as the observations stop fitting
    space: Space
    region: Region | None  # None for embeddings from elsewhere
    recorded: dict[str, Array]  # diagnostics taken while filtering
    is_known: Array | None = None  # (step,) where the state was given, so that nothing broad belongs

    @classmethod
    def plain(cls, cloud: Cloud, space: Space) -> "Pending":
        """One cloud, recovered as it is."""
        steps = len(cloud)
        mix = Mix(np.ones((steps, 1)), np.ones((steps, 1)))
        return cls((cloud,), mix, Widening.none(1), np.zeros(steps), space, None, {})

    @property
    def shares(self) -> Array:
        return self.mix.shares

    def __len__(self) -> int:
        return len(self.shares)

    def __getitem__(self, steps: Array) -> "Pending":
        recorded = {name: values[steps] for name, values in self.recorded.items()}
        clouds = tuple(cloud[steps] for cloud in self.clouds)
        part = replace(self, clouds=clouds, mix=self.mix.at(steps), lost=self.lost[steps], recorded=recorded)
        if self.is_known is not None:
            part = replace(part, is_known=self.is_known[steps])
        if "mixture" in self.__dict__ or len(steps) > len(self):
            part.__dict__["mixture"] = self.mixture[steps]
        return part

    def mixed_with(self, other: "Pending", weights: Array) -> "Pending":
        """The mixture that gives the `other` estimate of the same members these `weights` (step,)."""
        shares = np.c_[(1 - weights[:, None]) * self.shares, weights[:, None] * other.shares]
        shifts = None if self.mix.shifts is None else np.concatenate([self.mix.shifts, other.mix.shifts], 1)
        return replace(
            self,
            clouds=self.clouds + other.clouds,
            mix=Mix(shares, np.c_[self.mix.widths, other.mix.widths], shifts),
            widening=replace(self.widening, shares=np.r_[self.widening.shares, other.widening.shares]),
            lost=(1 - weights) * self.lost + weights * other.lost,
        )

    @property
    def bytes(self) -> int:
        return sum(cloud.bytes for cloud in self.clouds)

    @property
    def kernel(self) -> Kernel:
        return self.clouds[0].kernel

    def mean(self) -> Array:
        """The mean of the density, which needs recovering only at steps whose atoms come near a fold."""
        if self.space.is_flat:
            return self._blended(self.shares)
        mean = self._promised_mean.copy()
        if len(steps := np.flatnonzero(np.isnan(mean).any(1))):
            is_whole = len(steps) == len(self) or "mixture" in vars(self)
            mean[steps] = moments.mean(Density(self.mixture[steps] if is_whole else self[steps].mixture, self.space))
        return mean

    @cached_property
    def mixture(self) -> Mixture:
        room = stored_sizes(self.space.size)[0]
        parts = list(blocks(len(self), 4 * MEMBER_COMPONENTS * self.space.size**2))
        if len(parts) > 1:
            return chain([self[np.arange(rows.start, rows.stop)].mixture for rows in parts])
        if self.region is None:
            return self._keeping_mean(self.clouds[0].recover(self.space, min(room, 32)), 0)
        mixtures = [cloud.recover(self.space, min(room - 1, MEMBER_COMPONENTS)) for cloud in self.clouds]
        body = on_one_turn(self.widening.body(mixtures, self.mix), self.space).reduced(room - 1)
        broad = self._broad(body.mean(), self.region)
        # With no sign of being lost, the broad share only keeps log densities bounded, so it must not show in the sd.
        least = np.minimum(HEDGE * (body.variance() / broad.spreads[:, 0] ** 2).min(1), RESTART)
        share = np.maximum(broad.weights, least[:, None])
        whole = Mixture(
            np.concatenate([body.weights * (1 - share), share], 1),
            np.concatenate([body.means, broad.means], 1),
            np.concatenate([body.covariances, broad.covariances], 1),
        )
        return self._keeping_mean(whole, 1).trimmed()

    def _blended(self, shares: Array) -> Array:
        """The members' means as if nothing were folded, averaged by `shares` (step, member)."""
        if len(self.clouds) == 1:
            return self._member_means[0].copy()
        return np.asarray(sum(shares[:, k, None] * mean for k, mean in enumerate(self._member_means)))

    @cached_property
    def _member_means(self) -> list[Array]:
        return [cloud.mean() for cloud in self.clouds]

    def _broad(self, centre: Array, region: Region) -> Mixture:
        """One component for all the members' broad shares and for being lost. Only its angles come from `centre`."""
        lost = self.lost[:, None]
        shares = self.shares * (lost + (1 - lost) * self.widening.shares[:, -1])
        if self.is_known is not None:
            shares = shares * ~self.is_known[:, None]
        weights = shares.sum(1, keepdims=True)
        own = self._blended(np.where(weights > 0, shares / weights.clip(1e-300), self.shares))
        covariances = np.broadcast_to(2 * region.covariance, (len(self), 1, *region.covariance.shape))
        return Mixture(weights, np.where(self.space.angles, centre, own)[:, None], covariances)

    @cached_property
    def _promised_mean(self) -> Array:
        """The atoms' mean, which recovery is made to keep. It is NaN at a step where folding would move it."""
        mean, (folded, space) = self._blended(self.shares), self.space.folded_part
        mean[:, folded] = compact_mean(self.clouds, self.shares, folded, space)
        if space.is_bounded and self.region is not None and (self.lost.any() or self.widening.shares[:, -1].any()):
            broad = self._broad(mean, self.region).marginal(folded)
            alone = moments.mean(Density(replace(broad, weights=np.ones((len(self), 1))), space))
            mean[:, folded] += broad.weights * space.difference(alone, broad.means[:, 0])
        return self.space.wrapped(mean)

    def _keeping_mean(self, mixture: Mixture, fixed: int) -> Mixture:
        """Undo the slight shift that smoothing gives the mean. The last `fixed` components are too wide to help."""
        if self.space.is_flat:
            return replace(mixture, means=mixture.means + (self.mean() - mixture.mean())[:, None])
        is_moved = (np.arange(mixture.components) < mixture.components - fixed)[:, None] | ~np.isfinite(
            self.space.folds[1]
        )
        leverage = (mixture.weights @ is_moved).clip(0.05)
        for _ in range(3 if self.space.is_bounded else 1):
            gaps = self.space.difference(self._promised_mean, moments.mean(Density(mixture, self.space)))
            gaps = np.where(np.isnan(gaps) | (abs(gaps) < 1e-12), 0, gaps / leverage)
            if not gaps.any():
                break
            mixture = replace(mixture, means=mixture.means + gaps[:, None] * is_moved)
        return mixture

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
            parts = blocks(len(self), (count + self.space.size) * self.mixture.components * self.space.size)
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
