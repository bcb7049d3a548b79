"""Candidates that regress the state on the history of the readings."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kbfilter.core.errors import InputError
from kbfilter.filters.decoder.filter import Decoder
from kbfilter.filters.decoder.training import fit_decoder
from kbfilter.models.decoder.training import RegressionTraining
from kbfilter.selection.family import Family

LEAST_ROWS = 100  # with a state; fewer cannot both fit the learners and tell them apart


@dataclass(frozen=True)
class DecoderSpec:
    has_network: bool = False

    def __str__(self) -> str:
        return "decoder" + ", with a recurrent network" * self.has_network


class DecoderFamily(Family[DecoderSpec]):
    """A decoder averages over its own settings. The network doubles the fit's time, so it comes second."""

    rules = ("auto", "decoder")

    def starts(self) -> list[DecoderSpec]:
        examples = self.examples
        is_free = self.parts.is_learned and self.settings.memory is None
        is_enough = len(examples.known) >= LEAST_ROWS and np.ptp(examples.folds[examples.known]) > 0
        is_enough = is_enough and len(examples.arrivals) > 0
        if self.settings.rule != "decoder":
            return [DecoderSpec()] if is_free and is_enough and self.parts.tests.any else []
        if not is_enough:
            raise InputError(f"a decoder needs {LEAST_ROWS} rows with a state, some of them consecutive")
        return [DecoderSpec()]

    def build(self, spec: DecoderSpec) -> Decoder:
        return fit_decoder(self._training, spec.has_network, self.settings.kernel, self.settings.state_kernel)

    def finished(self, spec: DecoderSpec) -> DecoderSpec:
        return DecoderSpec(has_network=True)

    @cached_property
    def _training(self) -> RegressionTraining:
        return RegressionTraining(self.examples)
