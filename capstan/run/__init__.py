"""What keeps a run: the trainer, its folder, checkpoint files, metric rows and signals."""
