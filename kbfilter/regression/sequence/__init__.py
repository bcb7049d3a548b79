"""Regressions of a target on the whole history of some inputs, each fitted once per fold."""
