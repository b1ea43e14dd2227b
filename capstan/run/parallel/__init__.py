"""A run on several devices: who starts the ranks, and how they share the model."""
