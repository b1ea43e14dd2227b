# @package _global_
# `small` with every switch that shortens the time to a given loss. docs/results.md has what each is worth.
defaults:
  - small
  - _self_

model:
  fp8: true
  attention:
    backend: triton
    value_residual: true

optim:
  name: muon
  lr: 2.0e-3
  embedding_lr: 6.0e-3
  embedding_weight_decay: 0.0
  momentum: 0.9
  warmup: 0.05
  decay: 0.6
