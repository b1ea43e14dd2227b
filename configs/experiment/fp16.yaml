# @package _global_
# `small` for a card without bf16 or Triton, such as a V100 or a T4: fp16 with loss scaling, and PyTorch's own kernels.
defaults:
  - sdpa
  - _self_

model:
  compile: false
  attention:
    sdpa_backends: [efficient]
  mlp:
    backend: torch
  norm:
    backend: torch

loss:
  backend: torch
  chunk_rows: 1024

data:
  batch_size: 2

trainer:
  precision: 16-mixed
