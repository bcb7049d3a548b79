"""How well densities match the truth, row by row, in the user's units."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.recovery import boxes, marginals, moments
from kbfilter.recovery.density import Density

ENERGY_POINTS = 256


def row_scores(density: Density, truth: Array, levels: Array) -> dict[str, Array]:
    """`truth` is (step, coordinate) in standard units. `covered` and `volume` are (step, level)."""
    space = density.space
    ends = np.stack([boxes.box(density, level)[0] for level in levels], 1)
    with np.errstate(over="ignore"):  # many wide coordinates can have a volume beyond any float
        volumes = (np.diff(ends)[..., 0] * space.scale).prod(2)
    return {
        "error": np.linalg.norm(space.difference(moments.mean(density), truth) * space.scale, axis=1),
        "nll": space.log_volume - density.log_density(truth[:, None])[:, 0],
        "energy_score": _energy_score(density, truth),
        "covered": boxes.holds(space, ends, truth[:, None]),
        "volume": volumes,
        "pit": marginals.marginal_cdf(density, truth),
    }


def _energy_score(density: Density, truth: Array) -> Array:
    """E|X − x| − E|X − X'| / 2, which in one dimension is the CRPS."""
    space, partners = density.space, np.random.default_rng(0).permutation(ENERGY_POINTS)
    pairings = [np.roll(partners, k)[np.argsort(partners)] for k in (1, 2, 3, 4)]

    def scored(part: Density, steps: slice) -> Array:
        points = part.quadrature(ENERGY_POINTS)
        miss, *spreads = (
            np.linalg.norm(space.difference(points, other) * space.scale, axis=2).mean(1)
            for other in (truth[steps, None], *(points[:, pairing] for pairing in pairings))
        )
        return np.asarray(miss - np.mean(spreads, 0) / 2)

    return density.each(scored, 4 * ENERGY_POINTS * space.size)
