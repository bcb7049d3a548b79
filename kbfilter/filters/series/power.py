"""Box-Cox transforms, under which growth and seasons that multiply become ones that add."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import boxcox, inv_boxcox

from kbfilter.core.arrays import Array
from kbfilter.core.tags import stored

STEADY = 5.0  # the least ratio of a growth rate to its own spread
STRETCHES = 6  # over which that rate is measured
MOST_ZEROS = 0.05  # with more, the likelihood would reward a transform for the spike that it makes of them


@stored("power-transform")
@dataclass(frozen=True)
class Power:
    """One transform for each member, of slope 1 at a typical value. The members are on the first axis.

    It goes on straight below `low` and above `high`, so every reading has an image and no tail explodes.
    """

    exponents: Array  # (member,) from 0, the logarithm, to 1, no transform
    zero: float  # the user's 0, in standard units
    typical: float  # above zero
    low: float  # as multiples of the typical value
    high: float

    @classmethod
    def straight(cls) -> "Power":
        """One that only moves the values, whatever its exponents."""
        return cls(np.ones(1), -1.0, 1.0, 1.0, 1.0)

    @classmethod
    def around(cls, values: Array, zero: float, periods: Iterable[float] = ()) -> "Power":
        """With the exponent 1. It is straight whatever the exponent, unless the values are sizes.

        Sizes have few zeros, or zeros that come with a season of one of the `periods`, as a solar panel's do at night.
        """
        sizes = values[np.isfinite(values)] - zero
        is_positive = sizes > 1e-6
        if len(sizes) < 3 or sizes.min() < -1e-6:
            return cls.straight()
        has_many_zeros = is_positive.mean() < 1 - MOST_ZEROS
        if has_many_zeros and not any(_foretells_zeros(values - zero, period) for period in periods):
            return cls.straight()
        logs = np.log(sizes[is_positive])
        typical = float(np.exp(logs.mean()))
        low = sizes.min() / typical / 2 if is_positive.all() else 0.1
        return cls(np.ones(1), zero, typical, float(low), float(sizes.max() / typical))

    def compounding(self, levels: Array) -> "Power":
        """Bent well past the largest value if the `levels` grew steadily. Any other growth seldom keeps its rate."""
        if self.low == self.high:
            return self
        logs = np.log(((levels[np.isfinite(levels)] - self.zero) / self.typical).clip(self.low))
        rates = np.diff([part.mean() for part in np.array_split(logs, min(STRETCHES, len(logs)))])
        return replace(
            self, high=self.high * float(np.exp(np.clip(rates.mean() / (rates.std() + 1e-9) - STEADY, 0, 8)))
        )

    def raised(self, exponents: Array) -> "Power":
        return replace(self, exponents=exponents)

    def apply(self, values: Array) -> tuple[Array, Array]:
        """The images (member, row) of `values` (row,), and the log of the slope at each."""
        sizes, exponents = (values - self.zero) / self.typical, self.exponents[:, None]
        inside = sizes.clip(self.low, self.high)
        log_slopes = (exponents - 1) * np.log(inside)
        return self.typical * (boxcox(inside, exponents) + np.exp(log_slopes) * (sizes - inside)), log_slopes

    def undo(self, images: Array) -> Array:
        """The values whose images are these (member, ...)."""
        images, exponents = images / self.typical, self.exponents.reshape(-1, *[1] * (images.ndim - 1))
        within = images.clip(boxcox(self.low, exponents), boxcox(self.high, exponents))
        inside = inv_boxcox(within, exponents)
        return np.asarray(self.zero + self.typical * (inside + (images - within) * inside ** (1 - exponents)))


def _foretells_zeros(sizes: Array, period: float) -> bool:
    """Whether the row a `period` earlier tells which rows are 0 with under half the mistakes of the row just before."""
    is_zero = np.where(np.isfinite(sizes), sizes <= 1e-6, np.nan)
    rows = np.arange(round(period), len(sizes))
    mistakes = abs(is_zero[rows] - is_zero[[rows - round(period), rows - 1]])
    by_season, by_last_row = mistakes[:, np.isfinite(mistakes).all(0)].sum(1)
    return bool(by_season < by_last_row / 2)
