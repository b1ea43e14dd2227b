# @package _global_
# Learns visibly from the built-in corpus in about two minutes on two CPU cores. Needs no network and no account.
total_tokens: 1_024_000

model:
  layers: 2
  width: 128
  heads: 4
  init_std: 0.06
  compile: false
  mlp:
    width: 384

optim:
  lr: 3.0e-3

trainer:
  accelerator: cpu
  precision: 32-true
  log_every_n_steps: 25
