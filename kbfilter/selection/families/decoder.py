"""Candidates that regress the state on the history of the readings."""

from dataclasses import dataclass

from kbfilter.filters.decoder import Decoder
from kbfilter.selection.family import Family

HISTORIES = ((0.999, 0.6, 0.35, 0.1), (0.999, 0.25, 0.06, 0.015), (0.999, 0.2, 0.04, 0.008))
MOST_CHANNELS = 64


@dataclass(frozen=True)
class DecoderSpec:
    rates: tuple[float, ...]

    def __str__(self) -> str:
        return f"history, about {round(1 / min(self.rates))} rows"


class DecoderFamily(Family[DecoderSpec]):
    rules = ("auto",)

    def starts(self) -> list[DecoderSpec]:
        is_free = self.parts.is_learned and self.settings.memory is None
        is_wanted = is_free and self.parts.tests.any and len(self.examples.counts) <= MOST_CHANNELS
        return [DecoderSpec(rates) for rates in HISTORIES[:2] if is_wanted]

    def build(self, spec: DecoderSpec) -> Decoder:
        return Decoder.fit(self.examples, spec.rates)

    def neighbours(self, spec: DecoderSpec) -> list[DecoderSpec | None]:
        return [DecoderSpec(HISTORIES[2]) if spec.rates == HISTORIES[1] else None]
