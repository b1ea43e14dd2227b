"""Continuing prompts: generator.py is the loop, step.py one token's step, and backends.py its kernels."""
