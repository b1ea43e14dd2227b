# @package _global_
# About 350M parameters with grouped queries, on one GPU or many.
defaults:
  - small
  - _self_

total_tokens: 7_000_000_000

model:
  layers: 26
  width: 1024
  heads: 8
  kv_heads: 4
  mlp:
    width: 2816

data:
  global_batch_size: 256

optim:
  lr: 8.0e-4
