"""Ways to carry a belief from one row to the next."""
