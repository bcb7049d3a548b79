"""The one kind of error that the library raises for bad input."""


class InputError(ValueError):
    """Something that the caller passed cannot be used. The message says what, and how to fix it."""


class OneClassError(InputError):
    """The training states are discrete and never change. Cross-validation goes on without such a fold."""


class NotFittedError(InputError, AttributeError):
    """As in scikit-learn, so that `hasattr` tells whether a model is fitted."""
