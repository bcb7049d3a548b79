"""Bayesian filtering with kernel mean embeddings, learned from examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kbfilter import plots, simulators
    from kbfilter.core.errors import InputError
    from kbfilter.core.tags import stored
    from kbfilter.embeddings.belief import Belief, Rows
    from kbfilter.embeddings.conditional import ConditionalEmbedding, KernelBayesRule, sum_rule
    from kbfilter.embeddings.embedding import Embedding
    from kbfilter.embeddings.features import LowRankFeatures
    from kbfilter.embeddings.kernels import GaussianKernel, LaplaceKernel, MaternKernel
    from kbfilter.estimator.loading import load
    from kbfilter.estimator.model import KernelBayesFilter
    from kbfilter.filters.protocol import Filter, Trace
    from kbfilter.filters.recursive import Recursive, Reversible
    from kbfilter.io.tables.reading import read_table
    from kbfilter.models.given import GaussianModel, Likelihood, Simulator
    from kbfilter.posterior.eager import Posterior
    from kbfilter.posterior.recover import recover
    from kbfilter.selection.family import Family
    from kbfilter.selection.settings import PublishedRule
    from kbfilter.tracker import Tracker

__version__ = "0.1.0"

# Each name loads on first use, so that `import kbfilter` and `kbfilter --help` stay quick.
_HOMES = {
    "embeddings.conditional": "ConditionalEmbedding KernelBayesRule sum_rule",
    "embeddings.embedding": "Embedding",
    "core.errors": "InputError",
    "core.tags": "stored",
    "embeddings.belief": "Belief Rows",
    "filters.protocol": "Filter Trace",
    "filters.recursive": "Recursive Reversible",
    "selection.family": "Family",
    "embeddings.features": "LowRankFeatures",
    "embeddings.kernels": "GaussianKernel LaplaceKernel MaternKernel",
    "estimator.model": "KernelBayesFilter",
    "models.given": "GaussianModel Likelihood Simulator",
    "estimator.loading": "load",
    "posterior.eager": "Posterior",
    "posterior.recover": "recover",
    "io.tables.reading": "read_table",
    "tracker": "Tracker",
    "selection.settings": "PublishedRule",
}

__all__ = [
    "Belief",
    "ConditionalEmbedding",
    "Embedding",
    "Family",
    "Filter",
    "GaussianKernel",
    "GaussianModel",
    "InputError",
    "KernelBayesFilter",
    "KernelBayesRule",
    "LaplaceKernel",
    "Likelihood",
    "LowRankFeatures",
    "MaternKernel",
    "Posterior",
    "PublishedRule",
    "Recursive",
    "Reversible",
    "Rows",
    "Simulator",
    "Trace",
    "Tracker",
    "load",
    "plots",
    "read_table",
    "recover",
    "simulators",
    "stored",
    "sum_rule",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kbfilter' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names.split()), None)
    globals()[name] = getattr(import_module(f"kbfilter.{home}"), name) if home else import_module(f"kbfilter.{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
