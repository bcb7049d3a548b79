import matplotlib
import pytest
from matplotlib import pyplot

import kbfilter as kb
from kbfilter import simulators

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def linear():
    """A fitted model and a fresh track, on a problem whose exact answer is the Kalman filter's."""
    system = simulators.linear()
    return kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0)), system.simulate(600, 1)


@pytest.fixture(scope="session")
def growth():
    system = simulators.growth()
    return kb.KernelBayesFilter(rng=0).fit(*system.simulate(2000, 0)), system.simulate(400, 1)
