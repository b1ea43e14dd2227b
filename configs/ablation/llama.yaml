# @package _global_
# The model of experiment=llama.
model:
  attention:
    softcap: null
    alibi: false
    rope_theta: 10000.0
    document_mask: false
  mlp:
    gate_cap: null
    up_cap: null
