"""Attention: the layer, the masks and score mods that define it, and the backends that compute it."""
