"""What every layer leans on: array helpers, errors, limits, caches and threads."""
