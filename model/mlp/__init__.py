"""The MLP. layer.py defines it; the other files are faster ways to compute it."""

from model.mlp.layer import MLP, FusedMLP, cap, situ_glu

__all__ = ["MLP", "FusedMLP", "cap", "situ_glu"]
