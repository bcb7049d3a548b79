"""Open whatever was saved."""

from typing import Any

from kbfilter.estimator.model import KernelBayesFilter
from kbfilter.io import files, models
from kbfilter.posterior.eager import Posterior
from kbfilter.tracker import Tracker


def load(
    path: files.PathLike, *, transition: Any = None, sensor: Any = None, kernel: Any = None, state_kernel: Any = None
) -> Any:
    """A `KernelBayesFilter`, a `Tracker` or a `Posterior`. No code is ever read from the file.

    A model that was given a transition, a sensor density or a kernel of your own needs it passed again.
    """
    code = {"transition": transition, "sensor": sensor, "kernel": kernel, "state_kernel": state_kernel}
    with files.reading(path, "a kbfilter file"):
        dataset = files.open_dataset(path)
        kind = files.kind_of(dataset, path)
        if kind == "posterior":
            return Posterior.from_dataset(dataset)
        stored = models.decode(dataset, code)
        return KernelBayesFilter.restored(stored, **code) if kind == "model" else Tracker(stored[0], stored[1], code)
