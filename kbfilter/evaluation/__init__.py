"""Scores of a fitted filter on rows that it has not learned from."""
