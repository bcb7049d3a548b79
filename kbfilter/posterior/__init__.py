"""Results: one valid distribution per step."""
