"""Files: models, trackers and results, written so that a failure never damages an earlier one."""
