"""How well a density is recovered from weighted atoms, beside scipy.stats.gaussian_kde."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import kbfilter as kb

ATOMS, REPEATS = 1000, 8


class Target(NamedTuple):
    draw: Callable[[int, np.random.Generator], np.ndarray]
    log_density: Callable[[np.ndarray], np.ndarray]
    declared: dict[str, Any]


def frozen(distribution: Any, **declared: Any) -> Target:
    return Target(
        lambda n, rng: distribution.rvs(n, random_state=rng).reshape(n, -1),
        lambda x: distribution.logpdf(x).ravel(),
        declared,
    )


def mixed(first: Target, second: Target) -> Target:
    return Target(
        lambda n, rng: np.where(rng.random((n, 1)) < 0.5, first.draw(n, rng), second.draw(n, rng)),
        lambda x: np.logaddexp(first.log_density(x), second.log_density(x)) - np.log(2),
        {},
    )


def banana(size: int) -> Target:
    plain = frozen(stats.multivariate_normal(np.zeros(size), np.diag([1, 0.16, 1, 1][:size])))
    bend = np.eye(size)[1]
    return Target(
        lambda n, rng: (x := plain.draw(n, rng)) + bend * x[:, :1] ** 2,
        lambda x: plain.log_density(x - bend * x[:, :1] ** 2),
        {},
    )


TARGETS = {
    "Gaussian, 3-D": frozen(stats.multivariate_normal(np.zeros(3), 0.5 + 0.5 * np.eye(3))),
    "narrow and wide modes, 1-D": mixed(frozen(stats.norm(0, 0.1)), frozen(stats.norm(8, 2))),
    "narrow and wide modes, 3-D": mixed(
        frozen(stats.multivariate_normal(np.zeros(3), 0.05)), frozen(stats.multivariate_normal(np.full(3, 6), 2))
    ),
    "skewed, 1-D": frozen(stats.lognorm(0.7)),
    "heavy tails, 1-D": frozen(stats.t(3)),
    "heavy tails, 4-D": frozen(stats.multivariate_t(np.zeros(4), df=5)),
    "banana, 2-D": banana(2),
    "banana, 4-D": banana(4),
    "bounded, 1-D": frozen(stats.beta(1, 3), bounds={0: (0, 1)}),
    "circular, 1-D": frozen(stats.vonmises(2, np.pi), periodic={0: 2 * np.pi}),
}


def atoms(target: Target, kind: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Random weights of mean 1 leave the target as it is. One in six of the signed ones is negative."""
    weights = {"equal": np.ones(ATOMS), "weighted": rng.exponential(size=ATOMS), "signed": rng.normal(1, 1, ATOMS)}
    return target.draw(ATOMS, rng), weights[kind]


def divergences(target: Target, kind: str, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    (points, weights), checks = atoms(target, kind, rng), target.draw(4000, rng)
    posterior = kb.recover([kb.Embedding(points, weights)], **target.declared)
    ours = posterior.isel(time=np.zeros(len(checks), int)).log_density(checks).to_numpy()
    theirs = stats.gaussian_kde(points.T[:, weights > 0], weights=weights[weights > 0]).logpdf(checks.T)
    return {
        "kbfilter": (target.log_density(checks) - ours).mean(),
        "gaussian_kde": (target.log_density(checks) - theirs).mean(),
    }


def map_and_box(name: str) -> None:
    system = getattr(kb.simulators, name)()
    test = system.simulate(1000, 1)
    posterior = kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0)).filter(test.observations, test.controls)
    boxes, heights, masses = (
        posterior.credible_box(0.9).to_numpy(),
        np.exp(posterior.log_density(posterior.map())),
        [],
    )
    is_multimodal, found = (posterior.modes()["mass"][:, 1] > 0.02).to_numpy(), []
    for t in range(len(posterior)):
        step = posterior.isel(time=[t])
        if is_multimodal[t]:
            found.append(heights[t] >= 0.99 * step.density(step.sample(20_000, rng=t)[0]).max())
        if t % 10 == 0:
            samples = step.sample(400_000, rng=t).to_numpy()[0]
            masses.append(((boxes[t, :, 0] <= samples) & (samples <= boxes[t, :, 1])).all(1).mean())
    print(
        f"{name}: MAP within 1% on {np.mean(found):.1%} of {len(found)} multimodal steps; "
        f"90% boxes hold {min(masses):.4f} to {max(masses):.4f}"
    )


if __name__ == "__main__":
    cases = {
        (name, kind): pd.DataFrame([divergences(target, kind, seed) for seed in range(REPEATS)]).mean()
        for name, target in TARGETS.items()
        for kind in ("equal", "weighted", "signed")
    }
    table = pd.DataFrame(cases).T
    print(table.unstack(sort=False).to_string(float_format="{:.3f}".format))
    ratio, excess = (
        stats.gmean(table["kbfilter"] / table["gaussian_kde"]),
        (table["kbfilter"] - table["gaussian_kde"]).max(),
    )
    print(f"KL ratio, geometric mean: {ratio:.2f}. Worst difference: {excess:+.3f} nats.")
    for problem in ("growth", "terrain", "lorenz", "ranges"):
        map_and_box(problem)
