"""Pictures. Each takes `ax`, returns it, and never calls `show`. See also `posterior.plot` and `model.plot`."""

from kbfilter.plots.insight import check, importance, learning_curve
from kbfilter.plots.misses import errors, stretch
from kbfilter.plots.scores import calibration, pit
from kbfilter.plots.series import backtest, components

__all__ = ["backtest", "calibration", "check", "components", "errors", "importance", "learning_curve", "pit", "stretch"]
