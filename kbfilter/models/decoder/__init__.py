"""The decoder's learned features: estimates of the state from the history of the readings, and their errors."""
