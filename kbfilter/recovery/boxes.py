"""Marginal CDFs and quantiles, the mass of a box, and boxes that hold a given mass."""

import numpy as np
from scipy.special import ndtr, ndtri

from kbfilter.core.arrays import Array, blocks
from kbfilter.embeddings.mixture import Mixture, sobol
from kbfilter.embeddings.space import TURN, Space, wrap
from kbfilter.recovery.density import Chart, Density

GENZ_POINTS = 64
PEELED_POINTS = 2048
PEELS = 16


def cdf(chart: Chart, values: Array) -> tuple[Array, Array]:
    """Each coordinate's CDF and density at `values` (step, coordinate, value)."""
    images = chart.images
    means, spreads = images.means[..., None], images.spreads[..., None]
    z = (values.clip(chart.low[..., None], chart.high[..., None])[:, None] - means) / spreads
    below = ndtr(z)
    if np.isfinite(chart.low).any():
        below -= ndtr((chart.low[:, None, :, None] - means) / spreads)
    heights = np.exp(-0.5 * z.clip(-30, 30) ** 2) / (spreads * np.sqrt(2 * np.pi))
    return np.einsum("tk,tkdv->tdv", images.weights, below), np.einsum("tk,tkdv->tdv", images.weights, heights)


def marginal_charts(density: Density) -> list[Chart]:
    """Charts that together cover the coordinates, on each of which `cdf` holds.

    One coordinate's images would count again in another's marginal, so folded coordinates go one by one.
    """
    if density.space.is_flat:
        return [density.chart]
    return [density.marginal(np.array([j])).chart for j in range(density.space.size)]


def quantiles(charts: list[Chart], levels: Array) -> Array:
    """(step, coordinate, level) for `levels` of that shape."""
    pieces = np.split(levels, len(charts), 1)
    return np.concatenate([_quantiles(chart, piece) for chart, piece in zip(charts, pieces, strict=True)], 1)


def _quantiles(chart: Chart, levels: Array) -> Array:
    """Newton's method on the normal scores, where a Gaussian is a straight line, inside a shrinking bracket."""
    images, scores = chart.images, ndtri(levels.clip(1e-12, 1 - 1e-12))
    low = np.maximum((images.means - 8 * images.spreads).min(1), chart.low)[..., None] + 0 * levels
    high = np.minimum((images.means + 8 * images.spreads).max(1), chart.high)[..., None] + 0 * levels
    values = (images.means[:, 0, :, None] + images.spreads[:, 0, :, None] * scores).clip(low, high)
    rows = np.arange(len(values))
    for attempt in range(100):
        at = values[rows]
        below, height = cdf(chart[rows], at)
        reached = ndtri(below.clip(1e-14, 1 - 1e-14))
        error = reached - scores[rows]
        low[rows], high[rows] = np.where(error < 0, at, low[rows]), np.where(error > 0, at, high[rows])
        newton = at - error * np.exp(-0.5 * reached**2) / (np.sqrt(2 * np.pi) * height + 1e-250)
        is_safe = (newton > low[rows]) & (newton < high[rows]) & (attempt < 8 or attempt % 2)
        is_done = (abs(error) < 1e-7) | (high[rows] - low[rows] < 1e-13)
        values[rows] = np.where(is_done, at, np.where(is_safe > 0, newton, (low[rows] + high[rows]) / 2))
        if not len(rows := rows[~is_done.all((1, 2))]):
            break
    return np.asarray(values)


def probability(density: Density, lower: Array, upper: Array) -> Array:
    """The mass (step,) between corners (step, coordinate). An angle runs upwards from lower to upper."""
    angles = density.space.angles
    if angles.any():
        is_whole = angles & ~(upper - lower < TURN)
        lower, upper = np.where(is_whole, -np.pi, lower), np.where(is_whole, np.pi, upper)
        middle = np.where(angles, lower, 0) / 2 + np.where(angles, upper, 0) / 2
    chart = density.chart_around(middle) if angles.any() else density.chart
    lower = np.maximum(lower, chart.low)
    return _mass(chart.images, lower, np.maximum(np.minimum(upper, chart.high), lower), 16 * GENZ_POINTS).clip(0, 1)


def _mass(mixture: Mixture, lower: Array, upper: Array, points: int) -> Array:
    weights, spreads = mixture.weights, mixture.spreads
    below, above = lower[:, None] - mixture.means, upper[:, None] - mixture.means
    marginals = ndtr(above / spreads) - ndtr(below / spreads)
    masses = marginals.prod(2)
    # Whatever the correlation, a component's mass lies in this range. Most components need nothing more.
    slack = marginals.min(2) - np.maximum(1 - (1 - marginals).sum(2), 0)
    stakes = weights * slack
    counts = np.where(stakes > 0.003, points, GENZ_POINTS) * (stakes > 2e-3 / points)
    for count in np.unique(counts[counts > 0]).tolist():
        step, component = np.nonzero(counts == count)
        for some in blocks(len(step), count * mixture.size**2, cells=200_000):
            at = step[some], component[some]
            masses[at] = _genz(np.linalg.cholesky(mixture.covariances[at]), below[at], above[at], count)
    return np.asarray((weights * masses).sum(1))


def _genz(roots: Array, below: Array, above: Array, points: int) -> Array:
    """A Gaussian's mass in a box, one coordinate at a time given the ones before (Genz 1992)."""
    count, size = below.shape
    uniforms = sobol(points * min(size - 1, 4), size - 1) if size > 2 else (np.arange(points)[:, None] + 0.5) / points
    normals, mass = np.empty((count, size - 1, len(uniforms))), np.ones((count, 1))
    for j in range(size):
        shift = (roots[:, j : j + 1, :j] @ normals[:, :j])[:, 0] if j else 0.0
        start, stop = (ndtr((end[:, [j]] - shift) / roots[:, j, [j]]) for end in (below, above))
        mass = mass * (stop - start)
        if j < size - 1:
            normals[:, j] = ndtri((start + uniforms[:, j] * (stop - start)).clip(1e-15, 1 - 1e-15))
    return np.asarray(mass.mean(1))


def marginal_quantiles(density: Density, levels: Array) -> Array:
    """(step, coordinate, level)."""
    shape = (density.space.size, len(levels))

    def found(part: Density, _: Array) -> Array:
        return quantiles(marginal_charts(part), np.broadcast_to(levels, (len(part), *shape)))

    return _reported(density, density.each(found, lambda count: 4 * count * shape[0] * shape[1]))


def marginal_cdf(density: Density, values: Array) -> Array:
    """(step, coordinate) at `values` (step or 1, coordinate)."""
    charts = marginal_charts(density)
    values = np.broadcast_to(values, (len(density), density.space.size))
    values = density.space.above(np.hstack([chart.low for chart in charts]), values)
    pieces = np.split(values[..., None], len(charts), 1)
    return np.hstack([cdf(chart, piece)[0][..., 0] for chart, piece in zip(charts, pieces, strict=True)]).clip(0, 1)


def span(density: Density) -> tuple[Array, Array]:
    """Corners that take in nearly all of every step."""
    space, ends = density.space, marginal_quantiles(density, np.array([0.002, 0.998]))
    low, high = ends[..., 0].min(0), ends[..., 1].max(0)
    return space.within(low - 0.05 * (high - low), high + 0.05 * (high - low))


def box(density: Density, mass: float, smallest: bool = False) -> tuple[Array, Array]:
    """Boxes (step, coordinate, 2) that hold `mass` jointly, and the mass that each was measured to hold."""
    size = density.space.size

    def boxed(part: Density, _: Array) -> Array:
        found, held = _scaled_box(part, mass, np.full((len(part), size, 2), 0.5 / size))
        if smallest:
            peeled, peeled_held = _scaled_box(part, mass, _peeled_tails(part, mass))
            is_smaller = np.diff(peeled).prod((1, 2)) < np.diff(found).prod((1, 2))
            found[is_smaller], held[is_smaller] = peeled[is_smaller], peeled_held[is_smaller]
        return np.column_stack([held, found.reshape(len(part), 2 * size)])

    found = density.each(boxed, lambda count: (PEELED_POINTS if smallest else 8 * count) * size)
    return _reported(density, found[:, 1:].reshape(-1, size, 2)), found[:, 0]


def holds(space: Space, ends: Array, points: Array) -> Array:
    """Whether each of the boxes (..., coordinate, 2) holds its point (..., coordinate)."""
    above = points - ends[..., 0]
    above = np.where(space.angles, above % TURN, above)
    return np.asarray(((above >= 0) & (above <= ends[..., 1] - ends[..., 0])).all(-1))


def _reported(density: Density, ends: Array) -> Array:
    """An angle's lower end goes in the usual turn, and its upper end follows."""
    turns = np.where(density.space.angles, wrap(ends[..., 0]) - ends[..., 0], 0)
    return np.asarray(ends + turns[..., None])


def _scaled_box(density: Density, mass: float, tails: Array) -> tuple[Array, Array]:
    """Scale each face's share of the tails (step, coordinate, 2) until the box holds `mass`."""
    charts, images = marginal_charts(density), density.chart.images
    # The faces together cut off at most the sum of their tails, and at least the largest pair.
    least, most = np.full(len(tails), 1 - mass), (1 - mass) / tails.sum(2).max(1)
    scale = most * (1 - mass ** (1 / density.space.size)) / (1 - mass) if density.space.size > 1 else least.copy()
    scale = scale.clip(least, most)
    ends, masses, rows = np.empty(tails.shape), np.empty(len(tails)), np.arange(len(tails))
    for attempt in range(30):
        levels = tails[rows] * scale[rows, None, None]
        levels[..., 1] = 1 - levels[..., 1]
        ends[rows] = quantiles([chart[rows] for chart in charts], levels)
        masses[rows] = held = _mass(images[rows], ends[rows, :, 0], ends[rows, :, 1], GENZ_POINTS).clip(
            1e-12, 1 - 1e-12
        )
        tried, widest = scale[rows], tails[rows].sum(2).max(1)
        least[rows], most[rows] = np.where(held > mass, tried, least[rows]), np.where(held > mass, most[rows], tried)
        # The joint mass is close to a power of the marginal mass.
        guess = (1 - (1 - tried * widest) ** (np.log(mass) / np.log(held))) / widest
        scale[rows] = guess.clip(least[rows], most[rows]) if attempt < 4 else (least[rows] + most[rows]) / 2
        if not len(rows := rows[abs(held - mass) > 3e-3 * mass * (1 - mass)]):
            break
    return ends, masses


def _peeled_tails(density: Density, mass: float) -> Array:
    """Each face's share of the tails in a small box, found on samples.

    Starting from everything, peel off whichever face sheds the most log volume for the mass it loses.
    """
    chart, size = density.chart, density.space.size
    points = density.space.above(chart.low[:, None], density.quadrature(PEELED_POINTS)).mT
    faces = np.stack([points, -points], 2).reshape(len(points), 2 * size, -1)
    spare = (1 - mass) * PEELED_POINTS
    order = faces.argsort(2)[..., : int(spare) + 2]  # no face can get further in
    ranked, steps = np.take_along_axis(faces, order, 2), np.arange(len(points))
    inside, depth = np.ones((len(points), PEELED_POINTS), bool), np.zeros((len(points), 2 * size), int)
    for _ in range(PEELS * size):
        edges = np.take_along_axis(ranked, depth[..., None], 2)
        widths = np.repeat(-edges.reshape(-1, size, 2).sum(2), 2, 1)[..., None]
        counted = np.take_along_axis(inside[:, None], order, 2)
        lost = counted.cumsum(2) - counted
        budget = (spare - (~inside).sum(1))[:, None, None]
        is_allowed = counted & (lost <= budget) & (lost >= np.minimum(spare / PEELS / size, budget - 1).clip(1))
        shed = -np.log1p(-((ranked - edges) / (widths + 1e-300)).clip(0, 1 - 1e-12))
        worth = np.where(is_allowed, shed / np.maximum(lost, 1), 0).reshape(len(points), -1)
        face, reach = np.divmod(worth.argmax(1), order.shape[2])
        depth[steps, face] = np.where(worth.max(1) > 0, reach, depth[steps, face])
        inside &= faces[steps, face] >= ranked[steps, face, depth[steps, face], None]
    tails = (depth + 0.05).reshape(-1, size, 2)
    return np.asarray(tails / tails.sum((1, 2), keepdims=True))
