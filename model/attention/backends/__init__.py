"""Faster ways to compute the reference attention. support.py says what each can do."""
