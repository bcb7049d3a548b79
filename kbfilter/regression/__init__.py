"""Conditional means, spreads and noise shapes, each tuned on held-out blocks of time."""
