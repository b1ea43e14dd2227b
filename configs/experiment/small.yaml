# @package _global_
# 124M parameters on one GPU, at about 20 tokens of FineWeb-Edu per parameter.
defaults:
  - override /data: fineweb_edu
  - _self_

total_tokens: 2_500_000_000

data:
  global_batch_size: 128
  batch_size: 16

optim:
  lr: 1.0e-3

trainer:
  accelerator: cuda
  precision: bf16-mixed
  log_every_n_steps: 10
