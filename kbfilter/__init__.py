"""Bayesian filtering with kernel mean embeddings, learned from examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kbfilter import plots, simulators
    from kbfilter.core.conditional import ConditionalEmbedding, KernelBayesRule, sum_rule
    from kbfilter.core.embedding import Embedding
    from kbfilter.core.errors import InputError
    from kbfilter.core.features import LowRankFeatures
    from kbfilter.core.kernels import GaussianKernel, LaplaceKernel, MaternKernel
    from kbfilter.estimator import KernelBayesFilter
    from kbfilter.learning.given import GaussianModel, Likelihood, Simulator
    from kbfilter.loading import load
    from kbfilter.posterior import Posterior
    from kbfilter.recovering import recover
    from kbfilter.tables.reading import read_table
    from kbfilter.tracker import Tracker
    from kbfilter.tuning.settings import PublishedRule

__version__ = "0.1.0"

# Each name loads on first use, so that `import kbfilter` and `kbfilter --help` stay quick.
_HOMES = {
    "core.conditional": "ConditionalEmbedding KernelBayesRule sum_rule",
    "core.embedding": "Embedding",
    "core.errors": "InputError",
    "core.features": "LowRankFeatures",
    "core.kernels": "GaussianKernel LaplaceKernel MaternKernel",
    "estimator": "KernelBayesFilter",
    "learning.given": "GaussianModel Likelihood Simulator",
    "loading": "load",
    "posterior": "Posterior",
    "recovering": "recover",
    "tables.reading": "read_table",
    "tracker": "Tracker",
    "tuning.settings": "PublishedRule",
}

__all__ = [
    "ConditionalEmbedding", "Embedding", "GaussianKernel", "GaussianModel", "InputError", "KernelBayesFilter",
    "KernelBayesRule", "LaplaceKernel", "Likelihood", "LowRankFeatures", "MaternKernel", "Posterior",
    "PublishedRule", "Simulator", "Tracker", "load", "plots", "read_table", "recover", "simulators", "sum_rule",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kbfilter' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names.split()), None)
    globals()[name] = getattr(import_module(f"kbfilter.{home}"), name) if home else import_module(f"kbfilter.{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
