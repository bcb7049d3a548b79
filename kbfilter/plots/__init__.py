"""Pictures. Each takes `ax`, returns it, and never calls `show`. See also `posterior.plot` and `model.plot`."""

from kbfilter.plots.scores import calibration, pit

__all__ = ["calibration", "pit"]
