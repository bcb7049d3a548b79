"""Drop the binary digits of a stored density that change nothing, so that a file compresses well.

Numbers stay double precision, and are rounded to multiples of a power of two, which leaves their last bytes zero
(compare Zender 2016, "Bit Grooming"). The multiple follows each component's own width, so a narrow density far from
the origin keeps all the digits that it needs.
"""

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.mixture import Mixture

PRECISION = 2.0**-23  # of a step's moments, in its standard deviations
COARSEST = 2.0**-17  # of any one component, however light, as it may be all that there is in a tail
DRAW_PRECISION = 2.0**-7  # of a point drawn from the density, in its standard deviations


def rounded_mixture(mixture: Mixture) -> Mixture:
    """The same mixtures, to within `PRECISION`.

    With s a component's standard deviations, λ the least eigenvalue of its correlation matrix and ε its tolerance,
    its mean moves by at most ε √λ s_i / 2 and its covariance by ε λ s_i s_j / 2. So it stays positive definite.
    """
    deviations = mixture.spreads
    scales = deviations[..., :, None] * deviations[..., None, :]
    least = np.linalg.eigvalsh(mixture.covariances / scales)[..., 0].clip(np.finfo(float).eps)
    tolerances = np.minimum(PRECISION / mixture.weights.clip(PRECISION), COARSEST)
    weights = _to_multiple(mixture.weights, PRECISION * mixture.weights)
    means = _to_multiple(mixture.means, (tolerances * np.sqrt(least))[..., None] * deviations)
    covariances = _to_multiple(mixture.covariances, (tolerances * least)[..., None, None] * scales)
    is_padding = weights == 0
    means[is_padding] = 0
    covariances[is_padding] = np.eye(mixture.size)
    return Mixture(weights, means, covariances)


def rounded_draws(draws: Array) -> Array:
    """Points (step, coordinate, draw), to within `DRAW_PRECISION`."""
    return _to_multiple(draws, DRAW_PRECISION * draws.std(2, keepdims=True)).astype(draws.dtype)


def _to_multiple(values: Array, steps: Array) -> Array:
    """To the nearest multiple of the greatest power of two that is no more than `steps`. A step of 0 keeps a value."""
    exponents = np.frexp(steps)[1] - 1
    return np.where(steps > 0, np.ldexp(np.rint(np.ldexp(values, -exponents)), exponents), values)
