# @package _global_
# The usual baseline at the size of `small`: RoPE and SwiGLU, causal over the whole row, no caps and no ALiBi.
defaults:
  - small
  - _self_

model:
  attention:
    softcap: null
    alibi: false
    rope_theta: 10000.0
    document_mask: false
  mlp:
    gate_cap: null
    up_cap: null
