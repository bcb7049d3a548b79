"""What a fit without each channel loses (leave one covariate out; Lei, G'Sell, Rinaldo, Tibshirani and Wasserman 2018).

Blanking a channel in a fitted model overstates its worth, as the model has learned to lean on it and not on its twin.
So the model is learned again without it. The search runs only once: each later fit builds the leading spec, and all
are scored on the same held-out rows.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from kbfilter.core.arrays import Array, standard_error
from kbfilter.core.errors import InputError
from kbfilter.core.threads import one_thread
from kbfilter.data.columns import find_name, some_of
from kbfilter.estimator.fitting import contenders
from kbfilter.estimator.running import progress_bar
from kbfilter.estimator.studies import Study
from kbfilter.selection.ablation import Ablation
from kbfilter.selection.losses import Losses
from kbfilter.selection.parts import Parts

Groups = Sequence[str] | Mapping[str, Sequence[str]] | None


def importance(study: Study, channels: Groups) -> xr.Dataset:
    """See `KernelBayesFilter.importance`."""
    groups = _groups(channels, study.schema.observations.columns.names + study.schema.controls.columns.names)
    with one_thread(), progress_bar("fitting", " candidates") as bar:
        trials = study.trials(study.examples, bar.update)
        ablation = Ablation.chosen(contenders(study.recipe, Parts(study.examples, study.settings), trials), trials)
        whole = Losses.of([ablation.trial])
        found = [_compared(ablation.without(columns), whole) for columns in groups.values()]
    names = ("rmse_ratio", "rmse_ratio_sd", "nll_gain", "nll_gain_sd")
    variables = {name: ("channel", values) for name, values in zip(names, np.transpose(found), strict=True)}
    return xr.Dataset(variables, {"channel": list(groups)})


def _groups(channels: Groups, names: tuple[str, ...]) -> dict[str, Array]:
    """The places of each group's columns, among the observations and then the controls."""
    if channels is None:
        return {name: np.flatnonzero(np.array(names) == name) for name in names}
    if not isinstance(channels, Mapping):
        channels = {name: [name] for name in ([channels] if isinstance(channels, str) else channels)}
    groups = {}
    for label, members in channels.items():
        wanted = [members] if isinstance(members, str) else list(members)
        places = [find_name(str(name), names) for name in wanted]
        if None in places:
            raise InputError(f"there is no channel {wanted[places.index(None)]!r}; there are {some_of(names)}")
        groups[str(label)] = np.array(places, int)
    if not groups:
        raise InputError("channels must name at least one")
    return groups


def _compared(reduced: Losses, whole: Losses) -> tuple[float, float, float, float]:
    """The ratio of the RMSEs and the gain in log density, each with its standard error."""
    gains = reduced.nll - whole.nll
    return *reduced.ratio_to(whole), float(gains.mean()), standard_error(gains)
