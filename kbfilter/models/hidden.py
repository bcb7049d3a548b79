"""Errors of motion and of sensors as hidden linear states, which a Gaussian atom carries cheaply.

In units of the local spread, a row's error is `loadings` @ h plus fresh noise. Each hidden state has unit variance and
follows h_t = ρ h_{t−1} + noise. With ρ near 1 it is a slowly wandering bias. With ρ = 0 and many channels loading
on it, it is a common factor, which makes the noise low-rank.
"""

from dataclasses import dataclass, replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored
from kbfilter.embeddings.mixture import chain
from kbfilter.regression.noise import fit_noise
from kbfilter.regression.persistence import Parts, split_errors

MOST_HIDDEN = 40  # for the channels' own errors; the rest are treated as more white noise
MOST_REPEATS = 10.0  # how many rows such an error is taken to last, at most
MOST_FACTORS = 10
WILD = 4.0  # spreads
LAGS = 3


@stored("motion-errors")
@dataclass(frozen=True)
class MotionErrors:
    loadings: Array  # (coordinate, hidden)
    persistence: Array  # (hidden,)
    mean: Array  # (coordinate,)
    covariance: Array  # of the fresh noise
    jitter: Array  # the covariance, in standard units, of noise in the recorded states that no later state feels

    @classmethod
    def white(cls, mean: Array, covariance: Array) -> "MotionErrors":
        return cls(np.zeros((len(mean), 0)), np.zeros(0), mean, covariance, 0 * covariance)

    def scaled(self, factor: float) -> "MotionErrors":
        """With `factor` times the variance."""
        return replace(self, loadings=self.loadings * factor**0.5, covariance=self.covariance * factor)

    @classmethod
    def fit(cls, residuals: Array, spreads: Array) -> "MotionErrors":
        """From `residuals` (coordinate, row) in time order, along each of their principal axes."""
        residuals = _tamed(residuals, 3 * WILD)
        mean = np.nanmean(residuals, 1)
        centred = residuals - mean[:, None]
        axes = np.linalg.eigh(np.nan_to_num(centred) @ np.nan_to_num(centred).T)[1]
        parts = [split_errors(series, with_jitter=True) for series in axes.T @ centred]
        jitter, white = ((axes * [getattr(part, name) for part in parts]) @ axes.T for name in ("jitter", "white"))
        loadings, persistence = _hidden_states(axes, parts)
        return cls(loadings, persistence, mean, white + 1e-4 * np.eye(len(mean)), jitter * np.outer(spreads, spreads))


@stored("sensor-errors")
@dataclass(frozen=True)
class SensorErrors:
    loadings: Array  # (channel, hidden)
    persistence: Array  # (hidden,)
    shapes: Array  # (channel, component, 3): the weights, means and variances of each channel's fresh noise
    patience: int = 1  # the most wild rows in a row that training saw

    @classmethod
    def gaussian(cls, covariance: Array) -> "SensorErrors":
        loadings, shapes = factored(covariance)
        return cls(loadings, np.zeros(loadings.shape[1]), shapes)

    @classmethod
    def fit(cls, residuals: Array, persists: bool, is_count: Array) -> "SensorErrors":
        """From `residuals` (channel, row) in time order, NaN where missing.

        A rare count is news and no outlier, so counts get Gaussian noise.
        """
        tamed = np.where(is_count[:, None], residuals, _tamed(residuals, WILD))
        factors, scores, own = _factors(tamed)
        parts, common = ([_split(series, persists) for series in table] for table in (own, scores))
        common = [Parts(0, 0, np.r_[part.wandering, part.white], np.r_[part.persistence, 0]) for part in common]
        parts = _affordable(parts)
        loadings, persistence = _hidden_states(np.c_[factors, np.eye(len(own))], common + parts)
        shapes = _fresh_shapes(own + residuals - tamed, parts)
        shapes[is_count, :, 1:] = np.array([[[0, part.white]] for part in parts])[is_count]
        is_wild = ((residuals != tamed) & np.isfinite(residuals)).any(0)[np.isfinite(residuals).any(0)]
        ends = np.flatnonzero(np.diff(np.r_[False, is_wild, False]))
        return cls(loadings, persistence, shapes, int(np.diff(ends)[::2].max(initial=1)))


def factored(covariance: Array) -> tuple[Array, Array]:
    """The loadings and shapes of Gaussian noise. All but its least variance in any direction goes to common factors."""
    spreads = np.sqrt(covariance.diagonal().clip(1e-12))
    variances, axes = np.linalg.eigh(covariance / np.outer(spreads, spreads))
    least = max(variances[0], 1e-9)
    loadings = (spreads[:, None] * axes * np.sqrt((variances - least).clip(0)))[:, variances > least + 1e-9]
    shapes = np.c_[np.ones(len(spreads)), np.zeros(len(spreads)), least * spreads**2][:, None]
    return np.ascontiguousarray(loadings), shapes


def _tamed(residuals: Array, most: float) -> Array:
    """Clipped at `most` times each row's usual size."""
    limits = most * np.array([[np.quantile(abs(row[np.isfinite(row)]), 0.9) / 1.645] for row in residuals])
    return np.asarray(residuals.clip(-limits, limits))


def _split(errors: Array, persists: bool) -> Parts:
    return split_errors(errors) if persists else Parts(0.0, float(np.nanmean(errors**2)), np.zeros(0), np.zeros(0))


def _hidden_states(axes: Array, parts: list[Parts]) -> tuple[Array, Array]:
    """The loadings and persistence of the wandering parts along each of the `axes` (output, axis)."""
    loadings = [np.outer(axis, np.sqrt(part.wandering)) for axis, part in zip(axes.T, parts, strict=True)]
    return np.ascontiguousarray(np.hstack(loadings)), np.concatenate([part.persistence for part in parts])


def _affordable(parts: list[Parts]) -> list[Parts]:
    """Keep the wandering parts that would mislead most. Another counts as white noise that repeats."""
    repeats = [(1 + part.persistence) / (1 - part.persistence) for part in parts]
    stakes = [
        part.wandering * times / (part.white + part.wandering.sum()) for part, times in zip(parts, repeats, strict=True)
    ]
    least = np.sort(np.r_[np.zeros(MOST_HIDDEN + 1), *stakes])[-MOST_HIDDEN - 1]
    kept = []
    for part, times, stake in zip(parts, repeats, stakes, strict=True):
        white = part.white + (part.wandering * times.clip(max=MOST_REPEATS))[stake <= least].sum()
        kept.append(Parts(0.0, white, part.wandering[stake > least], part.persistence[stake > least]))
    return kept


def _factors(residuals: Array) -> tuple[Array, Array, Array]:
    """Factor analysis: loadings (channel, factor), scores (factor, row) and each channel's own rest (channel, row).

    A factor is kept if its eigenvalue is beyond what chance gives (the Marchenko-Pastur edge).
    """
    present, sizes = np.isfinite(residuals), np.sqrt(np.nanmean(residuals**2, 1, keepdims=True)) + 1e-9
    unit, counts = np.nan_to_num(residuals / sizes), present.sum(1)
    together = present.astype(np.float32) @ present.T.astype(np.float32)
    correlation = unit @ unit.T / (together + 0.05 * counts.max() * (together < 0.5 * counts.max()))
    np.fill_diagonal(correlation, 1)
    variances, axes = np.linalg.eigh(correlation)
    rank = min(int((variances > (1 + 1.5 * np.sqrt(len(unit) / counts.mean())) ** 2).sum()), MOST_FACTORS)
    if not rank:
        return np.zeros((len(unit), 0)), unit[:0], residuals
    loadings = axes[:, -rank:] * np.sqrt(variances[-rank:] - variances[:-rank].mean())
    for _ in range(30):  # EM
        own = (1 - (loadings**2).sum(1, keepdims=True)).clip(0.003)
        gain = np.linalg.solve(np.eye(rank) + loadings.T @ (loadings / own), (loadings / own).T)
        cross = gain @ correlation
        loadings = np.linalg.solve(np.eye(rank) - gain @ loadings + cross @ gain.T, cross).T
    precisions = np.eye(rank) + np.tensordot(present.T, loadings[:, :, None] * (loadings / own)[:, None], 1)
    scores = np.linalg.solve(precisions, (unit.T @ (loadings / own))[..., None])[..., 0].T
    rest = np.where(present, unit - loadings @ scores, np.nan)
    scores[:, ~present.any(0)] = np.nan
    # Estimated scores and rests are narrower than the true ones.
    scores, rest = (part / np.sqrt(np.nanmean(part**2, 1, keepdims=True) + 1e-18) for part in (scores, rest))
    return loadings * sizes, scores, rest * np.sqrt(own) * sizes


def _fresh_shapes(errors: Array, parts: list[Parts]) -> Array:
    """The shape of what the last few errors do not predict, less the share that the hidden states' noise has in it."""
    shapes = []
    for series, part in zip(errors, parts, strict=True):
        fresh = series[np.isfinite(series)]
        if len(part.wandering):
            past = np.lib.stride_tricks.sliding_window_view(fresh[:-1], LAGS)
            fresh = fresh[LAGS:] - past @ np.linalg.lstsq(past, fresh[LAGS:])[0]
        size = np.sqrt(np.mean(_tamed(fresh[None], WILD) ** 2)) + 1e-6
        shapes.append((fit_noise(fresh[None] / size, 0.1), size**2, part.white))
    mixture = chain([shape for shape, *_ in shapes])
    usual, white = (np.array([shape[k] for shape in shapes])[:, None] for k in (1, 2))
    variances = mixture.covariances[..., 0, 0]
    variances = variances * white + (variances - 1).clip(0) * (usual - white).clip(0)
    return np.stack([mixture.weights, mixture.means[..., 0] * np.sqrt(np.minimum(white, usual)), variances + 1e-6], 2)
