"""Other learned filters. Fitting one gives a function from a track to its means and log densities."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from kbfilter.simulators import Track

Rival = Callable[[Track], tuple[np.ndarray, np.ndarray]]


def arrays(track: Track) -> list[np.ndarray]:
    return [np.zeros((len(track.states), 0)) if part is None else part.to_numpy(float) for part in track]


def gaussian_process(inputs: np.ndarray, targets: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """The posterior mean on up to 2,000 rows, with length scales from 500, and the residual spread."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    order = np.random.default_rng(0).permutation(len(inputs))
    centre, scale, level, spread = inputs.mean(0), inputs.std(0) + 1e-9, targets.mean(0), targets.std(0) + 1e-9
    a, b = ((inputs - centre) / scale)[order], ((targets - level) / spread)[order]
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(a.shape[1])) + kernels.WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):
        kernel = GaussianProcessRegressor(kernel).fit(a[:500], b[:500]).kernel_
    weights = GaussianProcessRegressor(kernel, optimizer=None).fit(a[:2000], b[:2000]).alpha_.reshape(-1, b.shape[1])
    lengths, height = kernel.k1.k2.length_scale, kernel.k1.k1.constant_value

    def mean(points: np.ndarray) -> np.ndarray:
        squares = cdist((points - centre) / scale / lengths, a[:2000] / lengths, "sqeuclidean")
        return level + spread * height * (np.exp(-0.5 * squares.clip(0, 120)) @ weights)

    return mean, np.maximum((targets - mean(inputs)).std(0), 1e-3 * spread)


def gp_particles(train: list[Track], count: int = 1000) -> Rival:
    """A particle filter on Gaussian-process models (Ko and Fox 2009), for readings with no missing cells."""
    runs, rng = [arrays(track) for track in train], np.random.default_rng(0)
    states, readings, _ = (np.concatenate(part) for part in zip(*runs, strict=True))
    before, moves = (
        np.concatenate([np.c_[x[:-1], u[1:]] for x, _, u in runs]),
        np.concatenate([np.diff(x, axis=0) for x, _, _ in runs]),
    )
    (motion, motion_spread), (sensor, sensor_spread) = (
        gaussian_process(before, moves),
        gaussian_process(states, readings),
    )

    def run(track: Track) -> tuple[np.ndarray, np.ndarray]:
        cloud, means, logs = rng.choice(states, count), [], []
        for t, (truth, reading, control) in enumerate(zip(*arrays(track), strict=True)):
            if t:
                cloud = rng.normal(cloud + motion(np.c_[cloud, np.tile(control, (count, 1))]), motion_spread)
            fits = -0.5 * (((reading - sensor(cloud)) / sensor_spread) ** 2).sum(1)
            weights = np.exp(fits - logsumexp(fits))
            means.append(weights @ cloud)
            spread = ((cloud - means[-1]).T * weights) @ (cloud - means[-1]) + np.diag(motion_spread**2) * (
                weights @ weights
            )
            logs.append(
                logsumexp(stats.multivariate_normal.logpdf(cloud, truth, 0.09 * spread, allow_singular=True), b=weights)
            )
            cloud = cloud[weights.cumsum()[:-1].searchsorted((np.arange(count) + rng.random()) / count)]
        return np.array(means), np.array(logs)

    return run


def recurrent(train: list[Track], members: int = 3, width: int = 64, components: int = 5, window: int = 40) -> Rival:
    """An ensemble of GRUs with Gaussian-mixture outputs, each stopped early on its own held-out seventh."""
    import torch
    from torch import nn

    states, readings, _ = (np.concatenate(part) for part in zip(*map(arrays, train), strict=True))
    states = pd.DataFrame(states).ffill().bfill().to_numpy()
    size, usual, gappy = states.shape[1], np.nanmean(readings, 0), np.isnan(readings).any(0)

    def inputs(track: Track) -> np.ndarray:
        filled = track.observations.ffill().to_numpy()
        return np.hstack(
            [
                np.where(np.isnan(filled), usual, filled),
                arrays(track)[2],
                track.observations.isna().to_numpy()[:, gappy],
            ]
        )

    def tensors(features: np.ndarray, truth: np.ndarray) -> tuple[Any, Any]:
        pairs = ((features, known), (truth, states))
        return tuple(torch.tensor((part - like.mean(0)) / (like.std(0) + 1e-9)).float() for part, like in pairs)

    def predict(net: Any, features: Any, truth: Any) -> tuple[Any, Any]:
        out = net[2](net[1](net[0](features))[0]).unflatten(-1, (components, -1))
        logits, means, log_diagonal, rest = out.split([1, size, size, size * size], -1)
        whitener = rest.unflatten(-1, (size, size)).tril(-1) + torch.diag_embed(log_diagonal.exp())
        white = (whitener * (truth[..., None, :] - means)[..., None, :]).sum(-1)
        log_weights = logits.log_softmax(-2)
        logs = log_weights[..., 0] + log_diagonal.sum(-1) - 0.5 * (white**2 + np.log(2 * np.pi)).sum(-1)
        return (log_weights.exp() * means).sum(-2), logs.logsumexp(-1)

    known = np.concatenate([inputs(track) for track in train])
    features, truth = tensors(known, states)
    owner = np.repeat(np.arange(len(train)), [len(track.states) for track in train])
    starts, nets = np.flatnonzero(owner[:-window] == owner[window:]), []
    for seed in range(members):
        torch.manual_seed(seed)
        rng, held = np.random.default_rng(seed), (np.arange(len(states)) * 21 // len(states)) % 7 == 2 * seed + 1
        check, free = (starts[side[starts] & side[starts + window - 1]] for side in (held, ~held))
        check = check[:: max(1, len(check) // 48), None] + np.arange(window)
        head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, components * (1 + size) ** 2))
        net = nn.ModuleList(
            [nn.Sequential(nn.Linear(known.shape[1], width), nn.GELU()), nn.GRU(width, width, batch_first=True), head]
        )
        optimiser, best = torch.optim.AdamW(net.parameters(), 2e-3, weight_decay=0.05), (-np.inf, 0, None)
        for step in range(4000):
            rows = rng.choice(free, 16)[:, None] + np.arange(window)
            optimiser.zero_grad()
            (-predict(net, features[rows], truth[rows])[1].mean()).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1)
            optimiser.step()
            if step % 20 == 19:
                with torch.no_grad():
                    score = predict(net, features[check], truth[check])[1].mean().item()
                if score > best[0]:
                    best = (score, step, {name: value.clone() for name, value in net.state_dict().items()})
                if step - best[1] > 300:
                    break
        net.load_state_dict(best[2])
        nets.append(net.requires_grad_(False))

    def run(track: Track) -> tuple[np.ndarray, np.ndarray]:
        outputs = [predict(net, *tensors(inputs(track), arrays(track)[0])) for net in nets]
        means, logs = (torch.stack(part).double().numpy() for part in zip(*outputs, strict=True))
        return states.mean(0) + states.std(0) * means.mean(0), logsumexp(logs, 0) - np.log(
            members * states.std(0).prod()
        )

    return run
