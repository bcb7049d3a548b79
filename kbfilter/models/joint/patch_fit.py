"""Fit patches by expectation-maximisation, with the shrinkage that lets each learn from few rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, log_sum_exp
from kbfilter.embeddings.space import wrap_where
from kbfilter.models.joint.layout import Layout, k_means
from kbfilter.models.joint.patches import Patches, count_terms, gaussian_terms, monomials, upper

PRIOR_ROWS = 6.0  # how many rows the average atom counts for in each atom's own estimates
BACKGROUND = 1e-3  # its share, where the states are as dense as usual
MOST_ATOMS = 128
FACTORS = (0, 1, 2, 4, 8)
SWEEPS = 5
NARROW = 0.5  # a gate's variance in use, as a share of that in training
SHRINK = 1.5  # times the strength that chance alone gives a mean or a slope
PER_ATOM = ("weights", "centres", "extents", "means", "slopes", "covariances", "rates")


@dataclass(frozen=True)
class PatchShape:
    atoms: int
    has_modes: bool = False  # whether atoms start out apart in the observation too, and not only in the state
    factors: int | None = None  # how many directions of its covariance are an atom's own; None for all

    def __str__(self) -> str:
        factors = "" if self.factors is None else f" of {self.factors} factors"
        return f"{self.atoms} {'modes' if self.has_modes else 'patches'}{factors}"

    @property
    def cost(self) -> float:
        """Of a step, in passes over the points."""
        return 2 + self.atoms

    def neighbours(self, rows: int, layout: Layout) -> list["PatchShape"]:
        counts = [count for count in (2 * self.atoms, self.atoms // 2) if 1 <= count <= min(MOST_ATOMS, rows / 15)]
        ladder = [count for count in FACTORS if count < layout.directions.shape[1] - 1 or not count] + [None]
        rung = ladder.index(self.factors) if self.factors in ladder else len(ladder) - 1
        beside = ladder[rung + 1 : rung + 2] + ladder[rung - 1 : rung] if layout.directions.size else []
        return [replace(self, atoms=count) for count in counts] + [replace(self, factors=count) for count in beside]

    def fit(self, layout: Layout, inputs: Array, cells: Array, rng: np.random.Generator) -> Patches:
        """One mixture for `inputs` (row, input) and `cells` (row, detection, cell).

        A sweep costs O(row · atom · (input + direction)²).
        """
        inputs, cells = inputs.repeat(cells.shape[1], 0), cells.reshape(-1, cells.shape[2])
        used = np.isfinite(cells).any(1)
        rows = _Rows.of(layout, inputs[used], cells[used], rng)
        points = np.hstack([rows.inputs, 2 * rows.readings]) if self.has_modes else rows.inputs
        shares, noise = k_means(points, self.atoms, rng), None
        # Modes take longer to sort themselves out, and so do the draws in the gaps.
        for _ in range(SWEEPS * (4 if self.has_modes or rows.missing.any() else 1)):
            atoms, noise = rows.maximise(shares, self.factors, noise)
            shares = rows.expect(atoms)
            rows = rows.redrawn(atoms, shares, rng)
        atoms = rows.with_background(rows.maximise(shares, self.factors, noise)[0])
        # Each patch learns from a wide window, and is truest in the middle. A bag's other patches fill the gaps.
        return atoms if self.has_modes else replace(atoms, extents=atoms.extents * NARROW)


def pooled(bag: list[Patches]) -> Patches:
    """The mean of some joint embeddings, with one background."""
    parts = {
        name: np.concatenate([getattr(bag[0], name)[:1], *(getattr(member, name)[1:] for member in bag)])
        for name in PER_ATOM
    }
    parts["weights"][1:] /= len(bag)
    return Patches(bag[0].layout, **parts)


@dataclass(frozen=True)
class _Rows:
    """The training rows. Their gaps hold draws, which every sweep renews (stochastic EM)."""

    layout: Layout
    inputs: Array  # (row, input)
    readings: Array  # (row, direction)
    missing: Array  # (row, direction)
    counts: Array  # (row, 2 · count) the counts, and then whether each is present

    @classmethod
    def of(cls, layout: Layout, inputs: Array, cells: Array, rng: np.random.Generator) -> "_Rows":
        readings, counts = layout.project(cells).copy(), cells[:, len(layout.angles) :]
        if layout.angles.any():
            # Each member of a bag cuts the circle somewhere else, so that no seam shows in the whole.
            cuts = rng.uniform(-np.pi, np.pi, len(layout.angles))
            readings = cuts + wrap_where(layout.angles, readings - cuts)
        missing = np.isnan(readings)
        for column, gaps in zip(readings.T, missing.T, strict=True):
            column[gaps] = rng.choice(column[~gaps], gaps.sum()) if not gaps.all() else rng.standard_normal(len(gaps))
        return cls(layout, inputs, readings, missing, np.hstack([np.nan_to_num(counts), np.isfinite(counts)]))

    @cached_property
    def features(self) -> Array:
        return monomials(np.hstack([self.inputs, self.readings]))

    def expect(self, atoms: Patches) -> Array:
        across = atoms.slopes @ atoms.extents
        joint = np.block([[atoms.extents, across.mT], [across, atoms.covariances + across @ atoms.slopes.mT]])
        logs = self.features @ gaussian_terms(np.log(atoms.weights), np.c_[atoms.centres, atoms.means], joint).T
        if len(self.layout.is_binary):
            logs += self.counts @ count_terms(atoms.rates, self.layout.is_binary)
        shares = np.exp((logs - logs.max(1, keepdims=True)).clip(-40))
        return np.asarray(shares / shares.sum(1, keepdims=True))

    def maximise(self, shares: Array, factors: int | None, noise: Array | None) -> tuple[Patches, Array]:
        """Also returns the noise (direction, direction) that the atoms share, to be passed to the next sweep."""
        totals = shares.sum(0)
        shares = shares[:, totals >= min(2, totals.max())]
        sums, inputs, size = shares.T @ self.features, self.inputs.shape[1], self.readings.shape[1]
        rows, middles = sums[:, :1, None], sums[:, 1 : 1 + inputs + size] / sums[:, :1]
        first, second = upper(inputs + size)
        scatter = np.empty((len(sums), inputs + size, inputs + size))
        scatter[:, first, second] = scatter[:, second, first] = sums[:, 1 + inputs + size :]
        scatter -= rows * middles[:, :, None] * middles[:, None]

        extents, across = scatter[:, :inputs, :inputs], scatter[:, :inputs, inputs:]
        usual_extent = extents.sum(0) / rows.sum() + 1e-6 * np.eye(inputs)
        slopes = np.linalg.solve(extents + 0.01 * usual_extent, across).mT
        errors, freedom = scatter[:, inputs:, inputs:] - slopes @ across, (rows - inputs - 1).clip(0.5)
        floor = np.diag(self.layout.least_variance)
        usual = errors.sum(0) / freedom.sum()
        noise = usual + floor if noise is None or factors is None else noise
        prior = PRIOR_ROWS if factors is None else 1
        covariances = (errors + prior * noise) / (freedom + prior) + floor
        if factors is not None:
            covariances, noise = _few_factors(covariances, freedom, factors, noise)

        # James–Stein: a mean or a slope that chance would explain goes to zero.
        precisions, means = np.linalg.inv(covariances), middles[:, inputs:]
        strength = np.einsum("kri,kri->k", precisions @ slopes, slopes @ extents)
        slopes = slopes * (1 - SHRINK * slopes[0].size / (strength + 1e-9)).clip(0)[:, None, None]
        strength = rows[:, 0, 0] * np.einsum("ka,kab,kb->k", means, precisions, means)
        means = means * (1 - SHRINK * size / (strength + 1e-9)).clip(0)[:, None]

        counts, present = np.split(shares.T @ self.counts, 2, 1)
        usual_rates = (counts.sum(0) + 0.5) / (present.sum(0) + 1)
        rates = (counts + PRIOR_ROWS * usual_rates) / (present + PRIOR_ROWS)
        extents = (extents + PRIOR_ROWS * usual_extent) / (rows + PRIOR_ROWS)
        parts = (middles[:, :inputs], extents, means, slopes, covariances, rates)
        return Patches(self.layout, rows[:, 0, 0] / rows.sum(), *parts), noise

    def redrawn(self, atoms: Patches, shares: Array, rng: np.random.Generator) -> "_Rows":
        """Draw an atom for each row with gaps, and then the gaps from that atom, given the rest of the row."""
        if not len(rows := np.flatnonzero(self.missing.any(1))):
            return self
        atom = (shares[rows].cumsum(1)[:, :-1] < rng.random((len(rows), 1))).sum(1)
        missing, readings = self.missing[rows], self.readings.copy()
        offsets = atoms.slopes[atom] @ (self.inputs[rows] - atoms.centres[atom])[..., None]
        noise = np.linalg.cholesky(atoms.covariances)[atom] @ rng.standard_normal(offsets.shape)
        draws = atoms.means[atom] + (offsets + noise)[..., 0]
        # Matheron's rule: move an unconditional draw by the regression on the cells that it got wrong.
        covariances = atoms.covariances[atom] * ~missing[:, None]
        seen = np.where(missing[..., None], np.eye(missing.shape[1]), covariances)
        shifts = covariances @ np.linalg.solve(seen, np.where(missing, 0, readings[rows] - draws)[..., None])
        readings[rows] = np.where(missing, draws + shifts[..., 0], readings[rows])
        return replace(self, readings=readings)

    def with_background(self, atoms: Patches) -> Patches:
        whole = self.maximise(np.ones((len(self.inputs), 1)), None, None)[0]
        gates = gaussian_terms(np.log(atoms.weights), atoms.centres, atoms.extents)
        usual = np.exp(np.median(log_sum_exp(monomials(self.inputs) @ gates.T, 1)))
        spread = 1.5 * (whole.covariances + whole.slopes @ whole.extents @ whole.slopes.mT)
        background = replace(whole, weights=np.array([BACKGROUND * usual]), slopes=0 * whole.slopes, covariances=spread)
        return replace(atoms, **{name: np.r_[getattr(background, name), getattr(atoms, name)] for name in PER_ATOM})


def _few_factors(covariances: Array, rows: Array, factors: int, noise: Array) -> tuple[Array, Array]:
    """Each covariance as a multiple of the shared `noise` plus a few factors, and the noise that this leaves.

    A patch blurs the covariances of the states in it. Cutting it back to its leading factors undoes most of that.
    """
    root = np.linalg.cholesky(noise)
    whitener = np.linalg.inv(root)
    variances, axes = np.linalg.eigh(whitener @ covariances @ whitener.T)
    rest, axes = len(noise) - factors, root @ axes
    level = variances[:, :rest].mean(1)[:, None, None]
    own = (axes[..., rest:] * (variances[:, None, rest:] - level)) @ axes[..., rest:].mT
    return level * noise + own, (rows * (covariances - own)).sum(0) / rows.sum()
