# @package _global_
# About 3B parameters, sharded over the GPUs. docs/scaling.md gives its memory and traffic.
defaults:
  - large
  - _self_

total_tokens: 60_000_000_000

model:
  layers: 30
  width: 3072
  heads: 24
  kv_heads: 8
  mlp:
    width: 7680

data:
  global_batch_size: 1024
  batch_size: 4

optim:
  lr: 3.0e-4

trainer:
  strategy: fsdp2
