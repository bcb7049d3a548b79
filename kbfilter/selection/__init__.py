"""Build candidate filters, score them on held-out blocks of the training runs, and mix the best."""
