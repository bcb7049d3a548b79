"""What a model has learned, in the user's own terms, and whether a new run is like those that it learned from."""
