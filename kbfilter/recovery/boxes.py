"""Boxes that hold a given mass jointly."""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.space import TURN, Space
from kbfilter.recovery.density import Density
from kbfilter.recovery.marginals import intervals, reported
from kbfilter.recovery.masses import mass_by_conditioning, mass_by_tails

POINTS = 512
MOST_ATTEMPTS = 12
PEELED_POINTS = 2048
PEELS, MOST_PEELS = 16, 128  # for each coordinate, and in all


def box(density: Density, mass: float, smallest: bool = False) -> tuple[Array, Array]:
    """Boxes (step, coordinate, 2) that hold `mass` jointly, and the mass that each is reckoned to hold."""
    size = density.space.size

    def boxed(part: Density, _: slice) -> Array:
        found, held = _scaled_box(part, mass, np.full((len(part), size, 2), 0.5 / size))
        if smallest:
            peeled, peeled_held = _scaled_box(part, mass, _peeled_tails(part, mass))
            is_smaller = np.log(np.diff(peeled) / np.diff(found)).sum((1, 2)) < 0
            found[is_smaller], held[is_smaller] = peeled[is_smaller], peeled_held[is_smaller]
        return np.column_stack([held, reported(part, found).reshape(len(part), 2 * size)])

    found = density.each(boxed, size * (POINTS * density.unfolded.components // 2 + 4 * PEELED_POINTS * smallest))
    return found[:, 1:].reshape(-1, size, 2), found[:, 0]


def holds(space: Space, ends: Array, points: Array) -> Array:
    """Whether each of the boxes (..., coordinate, 2) holds its point (..., coordinate)."""
    above = points - ends[..., 0]
    above = np.where(space.angles, above % TURN, above)
    return np.asarray(((above >= 0) & (above <= ends[..., 1] - ends[..., 0])).all(-1))


def _scaled_box(density: Density, mass: float, tails: Array) -> tuple[Array, Array]:
    """Scale each face's share of the tails (step, coordinate, 2) until the box holds `mass`."""
    size, widest = density.space.size, tails.sum(2).max(1)
    if size == 1:
        return intervals(density, (1 - mass) * tails), np.full(len(tails), mass)
    # With two coordinates, conditioning leaves an integral over just one, which is soon done.
    measure, points = (
        mass_by_tails if mass >= 0.8 and size > 2 else mass_by_conditioning,
        POINTS if size > 2 else POINTS // 4,
    )
    # The faces together cut off at most the sum of their tails, and at least the largest pair.
    least, most = np.full(len(tails), 1 - mass), (1 - mass) / widest
    scale = ((1 - mass ** (1 / size)) / widest).clip(least, most)
    part, rows, masses = density, np.arange(len(tails)), np.empty(len(tails))
    for attempt in range(MOST_ATTEMPTS):  # the first is rough
        tried, found = scale[rows], intervals(part, tails[rows] * scale[rows, None, None], 1e-3)
        held = measure(part, found[..., 0], found[..., 1], points if attempt else points // 4).clip(1e-12, 1 - 1e-12)
        # The joint mass is close to a power of the marginal mass, so a small last correction needs no check.
        guess = (1 - (1 - tried * widest[rows]) ** (np.log(mass) / np.log(held))) / widest[rows]
        scale[rows] = guess.clip(least[rows], most[rows])
        is_off = (abs(held - mass) > 0.07 * mass * (1 - mass)) | (attempt == 0)
        masses[rows] = np.where(is_off, held, mass)
        if not is_off.any():
            break
        if not is_off.all():
            rows, part = rows[is_off], part[is_off]
    return intervals(density, tails * scale[:, None, None], 1e-5), masses


def _peeled_tails(density: Density, mass: float) -> Array:
    """Each face's share of the tails in a small box, found on samples.

    Starting from everything, peel off whichever face sheds the most log volume for the mass it loses.
    """
    size, peels = density.space.size, min(PEELS * density.space.size, MOST_PEELS)
    points = density.space.above(density.ends[0][:, None], density.quadrature(PEELED_POINTS)).mT
    faces = np.stack([points, -points], 2).reshape(len(points), 2 * size, PEELED_POINTS)
    spare = (1 - mass) * PEELED_POINTS
    order = faces.argsort(2)[..., : int(spare) + 2]  # no face can get further in
    ranked, steps = np.take_along_axis(faces, order, 2), np.arange(len(points))
    inside, depth = np.ones((len(points), PEELED_POINTS), bool), np.zeros((len(points), 2 * size), int)
    for _ in range(peels):
        edges = np.take_along_axis(ranked, depth[..., None], 2)
        widths = np.repeat(-edges.reshape(-1, size, 2).sum(2), 2, 1)[..., None]
        counted = np.take_along_axis(inside[:, None], order, 2)
        lost = counted.cumsum(2) - counted
        budget = (spare - (~inside).sum(1))[:, None, None]
        is_allowed = counted & (lost <= budget) & (lost >= np.minimum(spare / peels, budget - 1).clip(1))
        shed = -np.log1p(-((ranked - edges) / (widths + 1e-300)).clip(0, 1 - 1e-12))
        worth = np.where(is_allowed, shed / np.maximum(lost, 1), 0).reshape(len(points), -1)
        face, reach = np.divmod(worth.argmax(1), order.shape[2])
        depth[steps, face] = np.where(worth.max(1) > 0, reach, depth[steps, face])
        inside &= faces[steps, face] >= ranked[steps, face, depth[steps, face], None]
    tails = (depth + 0.05).reshape(-1, size, 2)
    return np.asarray(tails / tails.sum((1, 2), keepdims=True))
