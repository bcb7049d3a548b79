"""Decoders: filters that regress the state on the readings so far, with no model of motion or sensor."""
