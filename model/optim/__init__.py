"""What turns gradients into new weights: the optimizers, their schedule, and the guard that clips and skips."""

from model.optim.config import OptimConfig
from model.optim.optimizer import DecoderOptimizer, check_targets

__all__ = ["DecoderOptimizer", "OptimConfig", "check_targets"]
