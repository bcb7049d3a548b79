"""The families that `fit` searches. Adding a filter takes its module and one line here."""

from typing import Any

from kbfilter.selection.families import analogue, chain, decoder, gaussian, joint, points, published
from kbfilter.selection.family import Family

FAMILIES: list[type[Family[Any]]] = [
    chain.ChainFamily,
    gaussian.GaussianFamily,
    points.PointFamily,
    analogue.AnalogueFamily,
    joint.JointFamily,
    decoder.DecoderFamily,
    published.PublishedFamily,
]
