"""Conditional means, spreads and noise, each tuned on held-out blocks of time."""
