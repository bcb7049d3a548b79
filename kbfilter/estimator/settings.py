"""A model's settings as the JSON that every file records."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from inspect import signature
from typing import Any

import numpy as np

from kbfilter.selection.settings import PublishedRule

CODE = ("transition", "sensor", "kernel", "state_kernel")
KEYED = ("periodic", "periodic_observations", "periodic_controls", "bounds")


def names_of(estimator: type) -> list[str]:
    """The settings that a class's constructor takes. With `**settings`, it takes its parent's too."""
    parameters = signature(estimator).parameters.values()
    names = [own.name for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    if any(own.kind == own.VAR_KEYWORD for own in parameters):
        parent = next(base for base in estimator.__mro__[1:] if "__init__" in vars(base))
        names += names_of(parent) if parent is not object else []
    return list(dict.fromkeys(names))


def as_json(settings: Mapping[str, Any], seed: int) -> str:
    """Mappings become pairs, as their keys may be numbers, and code becomes its name."""
    rule = settings["rule"]
    plain = {name: value for name, value in settings.items() if name != "rng"} | {"seed": seed}
    plain |= {name: settings[name] and list(settings[name].items()) for name in KEYED}
    plain |= {role: settings[role] and type(settings[role]).__name__ for role in CODE}
    plain["rule"] = asdict(rule) if isinstance(rule, PublishedRule) else getattr(rule, "__name__", rule)
    return json.dumps(plain, default=lambda value: np.asarray(value).tolist())


def from_json(text: str, names: Iterable[str]) -> dict[str, Any]:
    """The settings of these `names`, with None for code."""
    plain = json.loads(text)
    settings: dict[str, Any] = {name: None if name in CODE else plain.get(name) for name in names} | {
        "rng": plain["seed"]
    }
    settings |= {name: settings[name] and dict(settings[name]) for name in KEYED}
    return settings | ({"rule": PublishedRule(**plain["rule"])} if isinstance(plain["rule"], dict) else {})
