"""A run's files: checkpoints and logs, written so that a kill loses none."""
