"""The kernel Bayes filters as published, with signed weights on the training states."""
