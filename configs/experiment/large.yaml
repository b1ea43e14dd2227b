# @package _global_
# About 1B parameters with grouped queries, on one GPU or many.
defaults:
  - small
  - _self_

total_tokens: 20_000_000_000

model:
  layers: 20
  width: 2048
  heads: 16
  kv_heads: 4
  mlp:
    width: 5632

data:
  global_batch_size: 512
  batch_size: 8

optim:
  lr: 5.0e-4
