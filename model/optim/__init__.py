"""What turns gradients into new weights: the optimizers, their schedule, and the guard that clips and skips."""

from model.optim.config import OptimConfig
from model.optim.optimizer import DecoderOptimizer
from model.optim.targets import check_targets
from model.optim.weights import muon_weights

__all__ = ["DecoderOptimizer", "OptimConfig", "check_targets", "muon_weights"]
