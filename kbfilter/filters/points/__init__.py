"""Filters whose atoms are points, reweighted by a sensor density."""
