"""Kernel Bayes' rule on any atoms: a sensor learned as the joint embedding of state and observation."""
