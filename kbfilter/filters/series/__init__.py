"""Filters for a series with no true states."""
