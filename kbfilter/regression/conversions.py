"""Is a measured slope just a change of unit? A spike-and-slab prior decides (Mitchell and Beauchamp 1988).

Within each power of ten, the prior has a spike on 1, smaller ones on the factors between common units and on their
inverses, and a slab that is even in the logarithm.
"""

import math

import numpy as np
from scipy import constants as unit

FACTORS = np.array(
    [
        *(unit.inch, unit.foot, unit.yard, unit.mile, unit.nautical_mile, unit.foot / unit.inch),
        *(unit.minute, unit.hour, unit.day, unit.mph, unit.knot, unit.degree, 2 * unit.pi, 2 * unit.pi / unit.minute),
        *(unit.pound, unit.g, unit.lbf, unit.psi, unit.atm, unit.mmHg, unit.gallon, unit.degree_Fahrenheit),
    ]
)
DECIMAL, OTHER_UNIT, ANY_SLOPE = 0.5, 0.2, 0.3  # prior probabilities

_LOGS = np.r_[0, np.log(FACTORS), -np.log(FACTORS)]
_CHANCES = np.r_[DECIMAL, np.full(2 * len(FACTORS), OTHER_UNIT / (2 * len(FACTORS)))]
_DECADE = math.log(10)


def likeliest_conversion(slope: float, relative_error: float) -> float:
    """The factor that a positive `slope` more probably is than not, or else NaN."""
    logs = _LOGS + _DECADE * np.round((np.log(slope) - _LOGS) / _DECADE)
    scores = (logs - np.log(slope)) / relative_error
    masses = _CHANCES * np.exp(-(scores**2) / 2) / (math.sqrt(2 * math.pi) * relative_error)
    is_likely = 2 * masses.max() > masses.sum() + ANY_SLOPE / _DECADE
    return float(np.exp(logs[masses.argmax()])) if is_likely else math.nan
