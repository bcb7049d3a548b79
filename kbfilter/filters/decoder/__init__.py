"""Decoders: filters that regress the state on the readings so far, with no model of motion or sensor."""

from kbfilter.filters.decoder import averages as averages  # no fit builds it, but its tags must be known for loading
