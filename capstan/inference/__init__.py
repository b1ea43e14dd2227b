"""Opening a checkpoint or a published model, and scoring it."""
