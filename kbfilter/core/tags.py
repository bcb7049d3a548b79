"""Stable names for the classes that files hold, so that renaming or moving a class never touches the format."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)

CLASSES: dict[str, type] = {}
TAGS: dict[type, str] = {}


def stored(tag: str) -> Callable[[Class], Class]:
    """Let a dataclass be saved under `tag`. Its fields are what is saved; cached properties are rebuilt on load."""

    def register(kind: Class) -> Class:
        CLASSES[tag], TAGS[kind] = kind, tag
        return kind

    return register
