"""A belief's kernel, carried between standard units and the user's."""

from dataclasses import replace

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import USUAL_KERNEL
from kbfilter.embeddings.kernels import Kernel, RadialKernel
from kbfilter.embeddings.space import TURN, Space


def in_user_units(kernel: Kernel, space: Space) -> Kernel:
    if not isinstance(kernel, RadialKernel):
        return lambda a, b: kernel(space.standardise(a), space.standardise(b))
    periods = np.where(space.angles, TURN * space.scale, np.nan) if space.has_angles else None
    return replace(kernel, bandwidth=np.asarray(kernel.bandwidth) * space.scale, period=periods)


def in_standard_units(kernel: Kernel, space: Space) -> Kernel:
    if not isinstance(kernel, RadialKernel):
        return lambda a, b: kernel(space.restore(a), space.restore(b))
    return replace(kernel, bandwidth=np.asarray(kernel.bandwidth) / space.scale, period=None)


def on_some(kernel: Kernel, coordinates: Array) -> Kernel:
    """The kernel on some of its coordinates. A plain function cannot be taken apart."""
    if not isinstance(kernel, RadialKernel):
        return USUAL_KERNEL
    widths = np.asarray(kernel.bandwidth, float)
    return replace(kernel, bandwidth=widths[coordinates] if widths.size > 1 else widths, period=None)
