# @package _global_
# The MLP without its caps.
model:
  mlp:
    gate_cap: null
    up_cap: null
