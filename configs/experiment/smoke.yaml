# @package _global_
# A few steps of a very small model, to see that everything runs.
defaults:
  - tiny
  - _self_

total_tokens: 10_240

model:
  width: 32
  heads: 2
  mlp:
    width: 64

data:
  seq_len: 64

trainer:
  val_check_interval: 10
  log_every_n_steps: 1
