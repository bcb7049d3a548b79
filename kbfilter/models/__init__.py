"""Motion and sensors, learned from examples or given by the user."""
