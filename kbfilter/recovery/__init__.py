"""From weighted atoms to one valid distribution per step, and everything that can be read from it."""
