"""The joint embedding on Gaussian atoms that each cover a patch of states.

Atom k is a Gaussian in state and observation together, so the mixture can be conditioned in closed form:

    p(y | x) = Σ_k g_k(x) N(y; a_k + B_k (x − c_k), Σ_k),    g_k(x) ∝ w_k N(x; c_k, X_k).

Several atoms may share a patch, which gives several modes. Each has its own Σ_k, so the state may show in
the spread or the correlation alone. One more atom, the background, has the same gate height everywhere and
ignores the state: it takes over away from the data, and for readings that fit nothing.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from kbfilter.core.arrays import Array, blocks
from kbfilter.core.memo import Memo
from kbfilter.core.tags import stored
from kbfilter.embeddings.space import wrap
from kbfilter.models.joint.layout import LOG_TURN, Layout, Window

NEGLIGIBLE = 11.0  # nats by which an atom must trail the best, given the observation alone, to be skipped
FLOOR = -80.0  # keeps single precision clear of denormal numbers, which are slow


@cache
def upper(size: int) -> tuple[Array, ...]:
    return np.triu_indices(size)


def monomials(values: Array) -> Array:
    """(1, v, v_i v_j for i ≤ j) of `values` (point, size). A Gaussian's log density is linear in these."""
    first, second = upper(values.shape[1])
    return np.hstack([np.ones((len(values), 1)), values, values[:, first] * values[:, second]])


def quadratic_terms(precisions: Array) -> Array:
    """The coefficients of −½ vᵀ P v on the products among the `monomials`."""
    first, second = upper(precisions.shape[1])
    return np.asarray(precisions[:, first, second] * np.where(first == second, -0.5, -1))


def gaussian_terms(log_weights: Array, means: Array, covariances: Array) -> Array:
    """The coefficients (atom, monomial) of log w + log N(v; mean, covariance)."""
    precisions = np.linalg.inv(covariances)
    pulls = np.einsum("kab,kb->ka", precisions, means)
    depth = (pulls * means).sum(1) + np.linalg.slogdet(covariances)[1] + means.shape[1] * LOG_TURN
    return np.hstack([(log_weights - depth / 2)[:, None], pulls, quadratic_terms(precisions)])


def count_terms(rates: Array, is_binary: Array) -> Array:
    """Poisson and Bernoulli log masses are linear in (count, 1). These are the coefficients (2 · channel, atom)."""
    zero = np.where(is_binary, np.log1p(-rates.clip(max=0.999)), -rates)
    return np.hstack([np.log(rates) - is_binary * zero, zero]).T


class _Conditioner(NamedTuple):
    """What one pattern of missing cells needs."""

    window: Window
    whiteners: Array  # (atom, shown, shown)
    heights: Array  # (atom,)
    means: Array  # (atom, shown)
    slopes: Array  # (atom, shown, input), whitened
    offsets: Array  # (atom, shown) the whitened slopes times the centre
    terms: Array  # (atom, monomial) the part of the log joint density that the observation leaves alone
    spreads: Array  # (atom, input, input) of the state, given the observation
    volumes: Array  # (atom,) the log weight, less what the slopes add to the observation's volume


@stored("joint-patches")
@dataclass(frozen=True)
class Patches:
    """Atom 0 is the background. Its weight is the height of its gate, and its centre and extent mean nothing."""

    layout: Layout
    weights: Array  # (atom,)
    centres: Array  # (atom, input)
    extents: Array  # (atom, input, input)
    means: Array  # (atom, direction)
    slopes: Array  # (atom, direction, input)
    covariances: Array  # (atom, direction, direction)
    rates: Array  # (atom, count)

    def respond(self, inputs: Array) -> tuple[Array, Array]:
        """The monomials (monomial, point) of `inputs` (point, input), and 1 over the sum of the gates (point,)."""
        features = np.ascontiguousarray(monomials(inputs).T)
        single, gates = features.astype(np.float32), self._gates.astype(np.float32)
        totals = [_sum_exp(gates @ single[:, part]) for part in blocks(len(inputs), len(gates), 50_000)]
        return features, 1 / np.concatenate(totals).astype(float)

    def log_density(self, response: tuple[Array, Array], cells: Array) -> Array:
        """(row, point), for `cells` (row, detection, cell). Detections are independent, given the state.

        A detection costs O(atom · direction²), and then O(point · input²) for each atom that could explain it.
        """
        features, normaliser = response
        logs = np.zeros((len(cells), len(normaliser)), np.float32)
        for detection in cells.transpose(1, 0, 2):
            for rows, present in self.layout.patterns(detection, 1 + self.means.size):
                terms, evidence, constant = self._condition(detection[rows], present)
                peaks = evidence.max(1, keepdims=True)
                terms[:, :, 0] -= peaks
                wanted = evidence > peaks - NEGLIGIBLE
                wanted[:, 0] = True
                sums = np.array([_sum_exp(row[kept] @ features) for row, kept in zip(terms, wanted, strict=True)])
                logs[rows] += np.log(sums * normaliser) + peaks + constant[:, None]
        return logs

    def moments(self, inputs: Array) -> tuple[Array, Array]:
        """The mean and variance (point, cell) of a detection. An angle's mean is its circular one."""
        layout, gates = self.layout, self._shares(inputs)
        axes, size = layout.directions, len(layout.angles)
        lines = axes @ np.dstack([self.means - np.einsum("kri,ki->kr", self.slopes, self.centres), self.slopes])
        ones = np.c_[np.ones(len(inputs)), inputs]
        mean = np.einsum("nci,ni->nc", np.tensordot(gates, lines, 1), ones)
        squares = np.tensordot(gates, lines[..., None] * lines[:, :, None], 1)
        noise = ((axes @ self.covariances) * axes).sum(2) + 1 - (axes**2).sum(1)
        variance = gates @ noise + (np.einsum("ncij,ni,nj->nc", squares, ones, ones) - mean**2).clip(0)
        for cell in np.flatnonzero(layout.angles):
            resultant = (gates * np.exp(1j * (ones @ lines[:, cell].T) - noise[:, cell] / 2)).sum(1)
            mean[:, cell], variance[:, cell] = np.angle(resultant), -2 * np.log(abs(resultant).clip(0.1))
        rates = gates @ self.rates
        scatter = gates @ (self.rates + ~self.layout.is_binary * self.rates**2) - rates**2
        return np.hstack([mean[:, :size], rates]), np.hstack([variance, scatter])

    def sample(self, inputs: Array, rng: np.random.Generator) -> Array:
        """Cells (point, detection, cell)."""
        edges, drawn = self._shares(inputs).cumsum(1)[:, :-1], []
        for _ in self.layout.channels:
            atom = (edges < rng.random((len(inputs), 1))).sum(1)
            noise = np.linalg.cholesky(self.covariances)[atom] @ rng.standard_normal((*self.means[atom].shape, 1))
            offsets = (self.slopes[atom] @ (inputs - self.centres[atom])[..., None] + noise)[..., 0]
            rates = self.rates[atom]
            counts = np.where(self.layout.is_binary, rng.random(rates.shape) < rates, rng.poisson(rates))
            drawn.append(np.hstack([self.layout.expand(self.means[atom] + offsets, rng), counts]))
        return np.stack(drawn, 1)

    @cached_property
    def _gates(self) -> Array:
        terms = gaussian_terms(np.log(self.weights), self.centres, self.extents)
        terms[0] = 0
        terms[0, 0] = np.log(self.weights[0])
        return terms

    def _shares(self, inputs: Array) -> Array:
        gates = np.exp((monomials(inputs) @ self._gates.T).clip(FLOOR))
        return np.asarray(gates / gates.sum(1, keepdims=True))

    def _condition(self, cells: Array, present: Array) -> tuple[Array, Array, Array]:
        """Each atom's log joint density as a polynomial in the state (row, atom, monomial), and its integral.

        Both leave out a constant (row,), which comes third.
        """
        size = len(self.layout.angles)
        known = self._conditioners.get(present[:size].tobytes(), self._conditioner)
        shown, constant = known.window.split(cells[:, :size][:, present[:size]])
        gaps = shown - known.means[:, None]
        if self.layout.angles.any():
            turning = self.layout.angles[present[:size]]
            gaps[..., turning] = wrap(gaps[..., turning])
        white = gaps @ known.whiteners.mT
        heights = np.broadcast_to(known.heights[:, None], white.shape[:2])
        if len(self.layout.is_binary):
            counts = np.nan_to_num(cells[:, size:]).clip(0, np.where(self.layout.is_binary, 1, np.inf))
            heights = heights + (np.hstack([counts, np.broadcast_to(present[size:], counts.shape)]) @ self._counts).T
            constant = constant - gammaln(counts + 1).sum(1)
        pulls = white @ known.slopes
        misfit = np.einsum("kns,kns->kn", white, white) - np.einsum("kni,kni->kn", pulls @ known.spreads, pulls)
        white += known.offsets[:, None]
        terms = np.tile(known.terms, (len(cells), 1, 1))
        terms[:, :, 0] += (heights - 0.5 * np.einsum("kns,kns->kn", white, white)).T
        terms[:, :, 1 : 1 + pulls.shape[2]] += (white @ known.slopes).transpose(1, 0, 2)
        return terms, (heights + known.volumes[:, None] - misfit / 2).T, constant

    def _conditioner(self, packed: bytes) -> _Conditioner:
        window = self.layout.window(np.frombuffer(packed, bool))
        whiteners, heights = window.whiten(self.covariances)
        slopes = whiteners @ window.mixing @ self.slopes
        information, terms = slopes.mT @ slopes, self._gates.copy()
        terms[:, 1 + slopes.shape[2] :] += quadratic_terms(information)
        widening = np.eye(slopes.shape[2]) + self.extents @ information
        volumes = np.log(self.weights) - np.linalg.slogdet(widening)[1] / 2
        offsets, spreads = np.einsum("ksi,ki->ks", slopes, self.centres), np.linalg.solve(widening, self.extents)
        means = self.means @ window.mixing.T
        return _Conditioner(window, whiteners, heights, means, slopes, offsets, terms, spreads, volumes)

    @cached_property
    def _conditioners(self) -> Memo[bytes, _Conditioner]:
        return Memo(int(np.clip(4_000_000 // (1 + self.covariances.size), 2, 64)))

    @cached_property
    def _counts(self) -> Array:
        return count_terms(self.rates, self.layout.is_binary)


def _sum_exp(logs: Array) -> Array:
    """Σ exp over the first axis, in single precision."""
    single = np.maximum(logs, FLOOR, dtype=np.float32)
    return np.asarray(np.exp(single, out=single).sum(0))
