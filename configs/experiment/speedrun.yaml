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
    key_shift: true

optim:
  name: muon
  lr: 2.0e-3
  embedding_lr: 4.0e-3
  weight_decay: 0.3
  embedding_weight_decay: 0.0
  betas: [0.8, 0.99]
  momentum: 0.9
  warmup: 0.05
  decay: 0.6
