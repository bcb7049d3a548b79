"""The decoder: a kernel Bayes filter on learned features of the history, with no model of motion or sensor."""
