"""Pictures. Each takes `ax`, returns it, and never calls `show`. See also `posterior.plot` and `model.plot`."""

from kbfilter.plots.scores import calibration, pit
from kbfilter.plots.series import backtest, components

__all__ = ["backtest", "calibration", "components", "pit"]
