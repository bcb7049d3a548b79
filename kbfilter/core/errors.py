"""The one kind of error that the library raises for bad input."""


class InputError(ValueError):
    """Something that the caller passed cannot be used. The message says what, and how to fix it."""


class NotFittedError(InputError, AttributeError):
    """As in scikit-learn, so that `hasattr` tells whether a model is fitted."""
