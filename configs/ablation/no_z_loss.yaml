# @package _global_
# Plain cross-entropy.
loss:
  z_loss_coefficient: 0.0
