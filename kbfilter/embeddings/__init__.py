"""Kernels, embeddings, mixtures and state spaces, on plain arrays."""
