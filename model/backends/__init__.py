"""Choosing and trying a backend, and what all backends share: hardware, compiling, fp8 and sharding."""
