# @package _global_
# `small` on scaled_dot_product_attention, which has no softcap.
defaults:
  - small
  - _self_

model:
  attention:
    backend: sdpa
    softcap: null

data:
  batch_size: 8 # the math kernel holds every score of a micro-batch
