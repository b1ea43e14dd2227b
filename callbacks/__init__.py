"""What happens around the training step: metrics, checkpoints, stops and health."""
