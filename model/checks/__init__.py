"""What a run finds out about its model: the fingerprint, causality, FLOPs, memory and health."""
